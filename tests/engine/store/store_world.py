"""What the tests of the page store share."""

import contextlib
import ctypes
import hashlib
import os
import threading
import time
from unittest import mock

from aginfer_sglang.store.page_file import file_bytes
from aginfer_sglang.store.store import Page

PAGE_BYTES = 6000
FILE_BYTES = file_bytes(PAGE_BYTES)
KINDS = [digit * 16 for digit in "12345678"]
KIND, OTHER_MODEL = KINDS[0], "f" * 16
BLANK = bytes(PAGE_BYTES)


def content(key):
    return hashlib.shake_128(str(key).encode()).digest(PAGE_BYTES)


def pieces(buffer):
    """Two parts, out of order and not aligned."""
    return [(ctypes.addressof(buffer) + 1001, PAGE_BYTES - 1001), (ctypes.addressof(buffer), 1001)]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def files(folder):
    return {path for path in folder.iterdir() if path.suffix != ".lock"}


def stored_pages(folder):
    return sum(path.stat().st_size for path in files(folder)) / FILE_BYTES


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


class Rank:
    """A store, whose pages go by short keys and hold what `content` says."""

    def __init__(self, store, kind):
        self.store, self.kind = store, kind

    def pages(self, keys):
        return [key if isinstance(key, Page) else Page(str(key), self.kind) for key in keys]

    def write(self, keys):
        pages = self.pages(keys)
        buffers = [ctypes.create_string_buffer(content(page.key), PAGE_BYTES) for page in pages]
        return self.store.write(pages, list(map(pieces, buffers)))

    def fill(self, keys):
        for key in keys:
            assert self.write([key]) == [True], self.store.fault

    def read(self, keys):
        """A hit must give the page's bytes, and a miss must leave the memory alone."""
        pages = self.pages(keys)
        self.buffers = [ctypes.create_string_buffer(PAGE_BYTES) for _ in pages]
        hits = self.store.read(pages, list(map(pieces, self.buffers)))
        for page, hit, buffer in zip(pages, hits, self.buffers, strict=True):
            assert buffer.raw == (content(page.key) if hit else BLANK)
        return hits

    def kept(self, keys):
        return [key for key, found in zip(keys, self.store.has(self.pages(keys)), strict=True) if found]

    def await_count(self):
        eventually(lambda: self.write([Page("none", "e" * 16)]) == [True])

    def await_health(self):
        eventually(lambda: self.store.fault is None)


class Gate:
    """Holds up the calls of a function until it is opened."""

    def __init__(self, function):
        self.function, self.reached, self.opened = function, threading.Event(), threading.Event()

    def __call__(self, *args):
        self.reached.set()
        assert self.opened.wait(30)
        return self.function(*args)

    @contextlib.contextmanager
    def outlasting(self, pool):
        """The pool runs out of patience soon after a job has come here, however late that is."""

        def start(jobs, stock=pool.start):
            batch = stock(jobs)
            assert self.reached.wait(30)
            return batch

        with mock.patch.multiple(pool, start=start, _patience_s=0.05):
            yield

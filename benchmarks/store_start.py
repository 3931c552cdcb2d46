"""How soon a disk tier that starts on a full folder serves a read, and takes a write.

python benchmarks/store_start.py [PAGES]

The files are sparse and in a temporary folder (set TMPDIR to choose the disk). They were made just before, so their
inodes are cached, as they are after a restart of the engine but not after one of the host.
"""

import ctypes
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click

from aginfer_sglang.store.folder import owner_id
from aginfer_sglang.store.lru import Share
from aginfer_sglang.store.page_file import file_bytes
from aginfer_sglang.store.store import Page, PageStore

KIND = "0123456789abcdef"
PAGE_BYTES = 1 << 20
LIMIT_S = 600.0


def fill(folder: Path, pages: int) -> None:
    for number in range(pages):
        file = os.open(f"{folder}/{owner_id(KIND, 0)}-{number:032x}.bin", os.O_WRONLY | os.O_CREAT, 0o600)
        os.ftruncate(file, file_bytes(PAGE_BYTES))
        os.close(file)


def seconds_until(attempt: Callable[[], list[bool]], started_at: float) -> float:
    while not all(attempt()):
        if time.monotonic() - started_at > LIMIT_S:
            raise click.ClickException(f"the store did not serve within {LIMIT_S:.0f} s")
        time.sleep(0.01)
    return time.monotonic() - started_at


@click.command(help=__doc__)
@click.argument("pages", type=click.IntRange(min=1), default=1_000_000)
def main(pages: int) -> None:
    buffer = ctypes.create_string_buffer(PAGE_BYTES)
    memory, share = [[(ctypes.addressof(buffer), PAGE_BYTES)]], Share((pages + 1) * file_bytes(PAGE_BYTES))
    old, new = [Page("old", KIND)], [Page("new", KIND)]
    with tempfile.TemporaryDirectory(prefix="aginfer-store-") as name:
        store = PageStore(Path(name), KIND, share)
        seconds_until(lambda: store.write(old, memory), time.monotonic())
        store.close()
        fill(Path(name), pages)

        started_at = time.monotonic()
        store = PageStore(Path(name), KIND, share)
        read_s = seconds_until(lambda: store.read(old, memory), started_at)
        write_s = seconds_until(lambda: store.write(new, memory), started_at)
        store.close()
        print(f"{pages:,} pages: first read after {read_s:.3f} s, first write after {write_s:.3f} s", flush=True)


if __name__ == "__main__":
    main()

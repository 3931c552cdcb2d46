"""Reads request bodies, within limits of size, time and memory."""

import asyncio
import io
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from aginfer.proxy.compression import unzstd
from aginfer.proxy.errors import RETRY_SOON

MAX_BODY_BYTES = 64 << 20


@dataclass(eq=False, slots=True)
class _Upload:
    deadline: asyncio.Timeout
    content: io.BytesIO = field(default_factory=io.BytesIO)


class Uploads:
    """The bodies that are still arriving. Past the cap the largest is dropped, so stalled ones lock nobody out."""

    def __init__(self, max_bytes: int, timeout_s: float) -> None:
        self._max_bytes = max_bytes
        self._timeout_s = timeout_s
        self._open: set[_Upload] = set()
        self._size_bytes = 0

    async def read(self, request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        max_bytes = min(max_bytes, self._max_bytes)
        _check_size(int(request.headers.get("content-length", "").lstrip("0") or 0), max_bytes)
        self._open.add(upload := _Upload(asyncio.timeout(self._timeout_s)))
        try:
            async with upload.deadline:
                # `request.stream()` would keep its latest chunk, uncounted, while it waits for the next.
                while self._add(upload, await request.receive(), max_bytes):
                    pass
            if upload in self._open:
                return upload.content.getvalue()
        except TimeoutError:
            if upload in self._open:
                detail = f"the request body did not arrive within {self._timeout_s:g} s"
                raise HTTPException(408, detail, {"connection": "close"}) from None
        finally:
            self._drop(upload)
        raise HTTPException(429, "too many large request bodies are arriving at once", RETRY_SOON)

    def _add(self, upload: _Upload, message: Message, max_bytes: int) -> bool:
        """Returns whether to read on."""
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        if upload not in self._open:
            return False
        chunk = message.get("body", b"")
        _check_size(upload.content.tell() + len(chunk), max_bytes)
        self._size_bytes += upload.content.write(chunk)
        while self._size_bytes > self._max_bytes:
            self._drop(largest := max(self._open, key=lambda each: each.content.tell()))
            if not largest.deadline.expired():
                largest.deadline.reschedule(0)
        return bool(message.get("more_body"))

    def _drop(self, upload: _Upload) -> None:
        if upload in self._open:
            self._open.remove(upload)
            self._size_bytes -= upload.content.tell()
            upload.content.close()


def plain_body(request: Request, body: bytes) -> bytes:
    """The body as the engine will read it. It can be far larger than what was sent, so keep it over no `await`."""
    if request.headers.get("x-body-compressed") == "zstd":
        body = unzstd(body, MAX_BODY_BYTES + 1)
        _check_size(len(body), MAX_BODY_BYTES)
    return body


def _check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise HTTPException(413, f"the request body is over the limit of {max_bytes >> 20} MiB")

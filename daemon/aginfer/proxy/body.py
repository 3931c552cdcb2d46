"""Reads request bodies, within limits."""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from aginfer.proxy.compression import unzstd

MAX_BODY_BYTES = 64 << 20


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    _check_size(int(request.headers.get("content-length", "").lstrip("0") or 0), max_bytes)
    size, chunks = 0, []
    async for chunk in request.stream():
        chunks.append(chunk)
        _check_size(size := size + len(chunk), max_bytes)
    return b"".join(chunks)


def plain_body(request: Request, body: bytes) -> bytes:
    """The body as the engine will read it. It can be far larger than what was sent, so keep it over no `await`."""
    if request.headers.get("x-body-compressed") == "zstd":
        body = unzstd(body, MAX_BODY_BYTES + 1)
        _check_size(len(body), MAX_BODY_BYTES)
    return body


def _check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise HTTPException(413, f"the request body is over the limit of {max_bytes >> 20} MiB")

"""Requests that no HTTP library would send, and what a refusal must look like."""

import asyncio
import contextlib
import json
import socket
import struct

import httpx


@contextlib.asynccontextmanager
async def connection(client):
    reader, writer = await asyncio.open_connection("127.0.0.1", client.base_url.port)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


def reset(writer):
    """Close with an RST."""
    with contextlib.suppress(OSError):
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    writer.transport.abort()


def head(target, *headers, method=b"POST"):
    return b"\r\n".join([b"%s %s HTTP/1.1" % (method, target), b"host: localhost", *headers, b"", b""])


def message(target, body, *headers, method=b"POST"):
    content = json.dumps(body).encode()
    sized = b"content-type: application/json", b"content-length: %d" % len(content)
    return head(target, *sized, *headers, method=method) + content


async def read_reply(reader):
    """The limit only catches hangs."""
    async with asyncio.timeout(60):
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).strip().split(b"\r\n")
        headers = httpx.Headers([tuple(line.split(b": ", 1)) for line in lines])
        content = await reader.readexactly(int(headers.get("content-length", 0)))
    return httpx.Response(int(first.split()[1]), headers=headers, content=content)


async def exchange(client, data):
    async with connection(client) as (reader, writer):
        writer.write(data)
        return await read_reply(reader)


def check_refusal(reply, route, status):
    assert reply.status_code == status, f"{route}: {reply.status_code} {reply.text}"
    body = reply.json()
    assert body["error"]["message"].startswith("aginfer: ") and body["error"]["type"]
    assert body["type"] == "error" if route.startswith("/v1/messages") else body["error"]["code"] == status
    assert ("retry-after" in reply.headers) == (status in (429, 502, 503))

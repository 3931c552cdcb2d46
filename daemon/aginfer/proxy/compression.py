"""Lets the daemon read what is compressed. What it relays stays as it was sent."""

import zlib
from collections.abc import Callable

import zstandard

Decoder = Callable[[bytes], bytes]


def unzstd(data: bytes, max_bytes: int) -> bytes:
    """No more than `max_bytes` are ever made. Data that is not zstd is returned as it is, for the engine to judge."""
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    try:
        return reader.read(max_bytes)
    except zstandard.ZstdError:
        return data


def reply_decoder(content_encoding: str) -> Decoder:
    """For a reply's chunks, in order. It gives nothing for what it cannot decode."""
    match content_encoding.lower():
        case "" | "identity":
            return bytes
        case "gzip" | "deflate":
            decompress: Decoder = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
        case "zstd":
            decompress = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True).decompress
        case _:
            return lambda _: b""

    def decode(chunk: bytes) -> bytes:
        try:
            return decompress(chunk)
        except (zlib.error, zstandard.ZstdError):
            return b""

    return decode

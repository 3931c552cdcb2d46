import asyncio
import contextlib
import socket
import struct

import aiohttp
import pytest
import uvloop

from aginfer.proxy.relay import Pacer
from aginfer.proxy.upstream import Upstream
from harness.tls import self_signed

OK, CHUNKED = b"HTTP/1.1 200 OK\r\n", b"transfer-encoding: chunked\r\n\r\n"
PIECE = bytes(range(256))
FRAMINGS = {
    "counted": lambda pieces: b"content-length: %d\r\n\r\n" % (256 * pieces) + PIECE * pieces,
    "chunked": lambda pieces: CHUNKED + b"100\r\n%s\r\n" % PIECE * pieces + b"0\r\n\r\n",
    "ends at close": lambda pieces: b"\r\n" + PIECE * pieces,
}


@pytest.fixture(scope="module")
def tls():
    context, certificate = self_signed()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SSL_CERT_FILE", str(certificate))
        yield context


def read_late(first, then, tls=None):
    """The engine sends `first`. Once the head is read it runs `then`, and closes. Only then is the body read."""

    def begin(listener):
        peer = listener.accept()[0]
        peer = tls.wrap_socket(peer, server_side=True) if tls else peer
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 20)
        peer.recv(4096)
        peer.sendall(first)
        return peer

    async def ask(listener):
        url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        async with asyncio.timeout(60), contextlib.aclosing(Upstream(url)) as upstream:
            peer, reply = await asyncio.gather(asyncio.to_thread(begin, listener), upstream.send("GET", "/", [], b""))
            with contextlib.closing(reply):
                with peer:
                    await asyncio.to_thread(then, peer)
                body = b""
                while True:
                    # Each round of the loop lets the connection take in more than its reader has.
                    for _ in range(20):
                        await asyncio.sleep(0)
                    if not (chunk := await reply.content.readany()):
                        return body
                    body += chunk

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        return uvloop.run(ask(listener))


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("pieces", [260, 600, 1500])
@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_reply_over_tls_is_whole_though_the_engine_closed_before_it_was_read(tls, framing, pieces, says_goodbye):
    head, gap, body = (OK + FRAMINGS[framing](pieces)).partition(b"\r\n\r\n")

    def finish(peer):
        peer.sendall(body)
        if says_goodbye:
            peer.setblocking(False)
            with contextlib.suppress(OSError):
                peer.unwrap()

    assert read_late(head + gap, finish, tls) == PIECE * pieces


def test_a_reply_over_tls_that_nobody_reads_holds_the_engine_back(tls):
    def flood(peer):
        peer.settimeout(0.5)
        with pytest.raises(TimeoutError):
            for _ in range(64):
                peer.sendall(bytes(1 << 20))

    with pytest.raises(aiohttp.ClientPayloadError):
        read_late(OK + b"content-length: %d\r\n\r\n" % (64 << 20), flood, tls)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (CHUNKED, lambda peer: peer.sendall(b"2\r\nhe\r\nnot a size\r\n")),
        (CHUNKED, lambda peer: peer.sendall(b"2\r\nhe\r\n")),
        (b"\r\nhe", lambda peer: peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))),
    ],
    ids=["bad framing", "no last chunk", "a reset"],
)
def test_a_broken_reply_raises(first, then):
    with pytest.raises(aiohttp.ClientPayloadError):
        read_late(OK + first, then)


def test_the_pacer_serves_streams_in_order_and_a_few_in_each_round():
    async def run():
        pacer, served, seen = Pacer(), [], [0]

        async def stream(number):
            if delay := pacer.delay():
                await delay
            served.append(number)

        streams = asyncio.gather(*map(stream, range(100)))
        while not streams.done():
            await asyncio.sleep(0)
            assert len(served) - seen[-1] <= 32
            seen.append(len(served))
        assert served == list(range(100))

    asyncio.run(run())

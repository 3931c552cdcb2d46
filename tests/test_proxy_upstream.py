import asyncio
import socket

import pytest
import uvloop

from aginfer.proxy.upstream import Upstream
from harness.tls import self_signed

BODY = bytes(range(256)) * 1200


@pytest.mark.parametrize("framing", [b"content-length: %d\r\n" % len(BODY), b""], ids=["counted", "ends at close"])
def test_a_reply_over_tls_is_whole_though_the_engine_closed_before_it_was_read(monkeypatch, framing):
    tls, certificate = self_signed()
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))

    def answer(listener):
        with tls.wrap_socket(listener.accept()[0], server_side=True) as peer:
            peer.recv(4096)
            peer.sendall(b"HTTP/1.1 200 OK\r\n" + framing + b"\r\n" + BODY)

    async def ask(listener):
        answering = asyncio.create_task(asyncio.to_thread(answer, listener))
        connection = await Upstream(f"https://127.0.0.1:{listener.getsockname()[1]}").send("GET", "/", [], b"")
        await connection.read_head()
        await answering
        await asyncio.sleep(0.1)
        body = b""
        while chunk := await connection.read():
            body += chunk
        connection.close()
        return body

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(20)
        assert uvloop.run(ask(listener)) == BODY

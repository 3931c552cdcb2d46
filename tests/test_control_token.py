import os
import socket
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
from click.testing import CliRunner

from aginfer.cli import main
from aginfer.control_token import is_valid, own_token, token_for
from aginfer.errors import DeploymentError
from aginfer.link.client import control_client
from aginfer.protocol import TOKEN_HEADER

HERE, ELSEWHERE = "192.0.2.1", "192.0.2.2"


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    """Where the token goes, on a host whose one address is HERE."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_STATE_HOME", "AGINFER_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": [SimpleNamespace(address=HERE)]})
    before = os.umask(0)
    yield tmp_path / "home/.local/state/aginfer/token"
    os.umask(before)


def modes(path):
    return [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)]


def test_it_is_made_once_and_for_its_owner_alone(path):
    token = own_token(None)
    assert len(token) == 48 and token == own_token(None) == path.read_text().strip()
    assert modes(path) == [0o700, 0o600] and list(path.parent.iterdir()) == [path]


def test_those_that_start_at_once_agree(monkeypatch):
    link, all_found_none = os.link, threading.Barrier(8)
    monkeypatch.setattr(os, "link", lambda *paths: (all_found_none.wait(10), link(*paths)))
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(own_token, [None] * 8))) == 1


def test_a_chosen_token_makes_no_file(path):
    assert own_token("chosen") == token_for(f"http://{ELSEWHERE}", "chosen") == "chosen" and not path.exists()
    assert CliRunner().invoke(main, "token", env={"AGINFER_TOKEN": "chosen\n"}).output == "chosen\n"


def test_the_command_prints_it(path):
    assert CliRunner().invoke(main, "token").output == path.read_text()


def test_a_file_that_was_opened_to_others_is_closed_again(path):
    token = own_token(None)
    path.chmod(0o644)
    path.parent.chmod(0o777)
    assert own_token(None) == token and modes(path) == [0o700, 0o600]


@pytest.mark.parametrize("content", [b"", b"\n", b"two\nlines", b"\xff"])
def test_a_damaged_file_is_an_error_and_never_an_empty_token(path, content):
    own_token(None)
    path.write_bytes(content)
    with pytest.raises(DeploymentError, match="Delete it"):
        own_token(None)


def test_a_home_that_cannot_be_written_to(tmp_path):
    (tmp_path / "home").touch()
    kept = tmp_path / f"tmp/aginfer-{os.geteuid()}/token"
    assert own_token(None) == own_token(None) == kept.read_text().strip() and modes(kept) == [0o700, 0o600]


def test_another_users_token_is_never_taken(tmp_path, monkeypatch):
    own_token(None)
    me = os.geteuid() + 1
    (planted := tmp_path / f"tmp/aginfer-{me}").mkdir()
    (planted / "token").write_text("planted")
    monkeypatch.setattr(os, "geteuid", lambda: me)
    with pytest.raises(DeploymentError, match=r"belongs to another user.*Set AGINFER_TOKEN"):
        own_token(None)


@pytest.mark.parametrize(("offered", "valid"), [("t", True), (None, False), ("", False), ("é", False), ("tt", False)])
def test_only_the_token_is_valid(offered, valid):
    assert is_valid(offered, "t") == valid


@pytest.mark.parametrize(
    ("addresses", "is_offered"),
    [
        *[([address], True) for address in ("127.0.0.1", "127.0.1.1", "::1", "0.0.0.0", HERE)],
        *[(addresses, False) for addresses in ([ELSEWHERE], [HERE, ELSEWHERE], [])],
    ],
)
def test_it_is_offered_only_to_a_name_that_leads_nowhere_else(monkeypatch, addresses, is_offered):
    def resolve(*_):
        if not addresses:
            raise socket.gaierror
        return [(None, None, None, "", (address, 0)) for address in addresses]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert token_for("http://name:8300", None) == (own_token(None) if is_offered else None)


@pytest.mark.parametrize("host", ["127.0.0.1", ELSEWHERE])
@pytest.mark.parametrize("command", [["plan", "--url"], ["doctor", "--engine-url"]])
def test_commands_keep_it_on_this_host(monkeypatch, command, host):
    sent = []

    def refuse(_, request):
        sent.append(request.headers.get(TOKEN_HEADER, ""))
        return httpx.Response(401)

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", refuse)
    assert "AGINFER_TOKEN" in CliRunner().invoke(main, [*command, f"http://{host}:1"]).output
    assert sent == ["" if host == ELSEWHERE else own_token(None)]


@pytest.mark.parametrize(
    ("host", "kind", "is_sent"), [(HERE, "aginfer", True), (ELSEWHERE, "aginfer", False), (HERE, "stock", False)]
)
def test_the_daemon_sends_it_only_to_a_plugin_on_this_host(host, kind, is_sent):
    settings = SimpleNamespace(engine_url=f"http://{host}:1", engine_kind=kind, token=None, engine_api_key=None)
    assert (TOKEN_HEADER in control_client(settings).headers) == is_sent

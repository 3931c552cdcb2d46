"""The token that guards the routes under /aginfer/, on the daemon and on the engine.

It is AGINFER_TOKEN where that is set. Otherwise it is the host's token: a file that the first process to need it makes,
and that only its user can read. So one user's processes on one host agree, in whatever order they start.
"""

import contextlib
import hmac
import ipaddress
import os
import secrets
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
from yarl import URL

from aginfer.errors import DeploymentError
from aginfer.protocol import TOKEN_HEADER, TOKEN_VARIABLE

DENIAL = f"the {TOKEN_HEADER} header is missing or wrong. `aginfer token` prints the token"
MISMATCH_FIX = f"run both sides as one user on one host, or give both the same {TOKEN_VARIABLE}"


def is_valid(offered: str | None, token: str) -> bool:
    return hmac.compare_digest((offered or "").encode(), token.encode())


def chosen_token() -> str | None:
    return os.environ.get(TOKEN_VARIABLE, "").strip() or None


def own_token(chosen: str | None) -> str:
    """What this process asks of its callers."""
    return chosen or _host_token()


def token_for(url: str, chosen: str | None) -> str | None:
    """What to offer the server at `url`. The host's token never leaves the host."""
    return own_token(chosen) if chosen or _is_on_this_host(url) else None


def _is_on_this_host(url: str) -> bool:
    try:
        found = {ipaddress.ip_address(address[0]) for *_, address in socket.getaddrinfo(URL(url).raw_host, None)}
    except (OSError, UnicodeError):
        return False
    own = {entry.address for interface in psutil.net_if_addrs().values() for entry in interface}
    return all(address.is_loopback or address.is_unspecified or str(address) in own for address in found)


def _state_folder() -> Path:
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state_home if state_home.is_absolute() else Path.home() / ".local/state") / "aginfer"


def _temporary_folder() -> Path:
    """For a user with no home, or a read-only one."""
    return Path(tempfile.gettempdir()) / f"aginfer-{os.geteuid()}"


_FOLDERS: tuple[Callable[[], Path], ...] = _state_folder, _temporary_folder


def _host_token() -> str:
    faults = []
    for folder in _FOLDERS:
        try:
            return _read_or_create(folder() / "token")
        except (OSError, RuntimeError) as error:
            faults.append(str(error))
    raise DeploymentError(f"there is nowhere to keep the control token ({'; '.join(faults)}). Set {TOKEN_VARIABLE}.")


def _read_or_create(path: Path) -> str:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _claim(path.parent)
    if not path.exists():
        # A link appears whole and replaces nothing, so of several processes that start at once, all read the first's.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, contextlib.suppress(FileExistsError):
            print(secrets.token_hex(24), file=draft, flush=True)
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    _claim(path)
    token = path.read_text("latin-1").strip()
    if not (token and token.isascii() and token.isprintable()):
        raise DeploymentError(f"{path} does not hold a token. Delete it, and a new one will be made.")
    return token


def _claim(path: Path) -> None:
    """Checks that it is this user's, and closes it to others. In /tmp, anyone could have put it there."""
    if {path.lstat().st_uid, (status := path.stat()).st_uid} != {os.geteuid()}:
        raise PermissionError(f"{path} belongs to another user")
    if status.st_mode & 0o077:
        path.chmod(status.st_mode & 0o700)

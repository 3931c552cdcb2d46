"""Which web pages are served from this host. The daemon and the plugin both let those call without a key."""

import ipaddress
import re

_HOST = r"(?P<host>\[[0-9a-f:.]+\]|[\w.-]+)(?::\d+)?"
AUTHORITY, ORIGIN = re.compile(_HOST), re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST}")


def host_in(pattern: re.Pattern[str], text: str) -> str:
    """Text that is not understood stands for itself, and so for no local host."""
    match = pattern.fullmatch(text.lower())
    return match["host"].strip("[]") if match else f"{text}?"


def address_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_local(host: str) -> bool:
    address = address_of(host)
    return address.is_loopback if address else host.rpartition(".")[2] == "localhost"


def is_local_origin(origin: str) -> bool:
    return is_local(host_in(ORIGIN, origin))

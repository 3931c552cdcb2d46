"""Which header fields cross the proxy, and which it adds."""

from collections.abc import Mapping

from aginfer.protocol import CACHE_SALT_HEADER, PROGRAM_HEADER, TOKEN_HEADER

Headers = list[tuple[bytes, bytes]]
"""Names are in lower case."""

CLASS_HEADER = "x-aginfer-class"
ID_HEADER = b"x-aginfer-request-id"
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
}
_OWN = {name.encode() for name in (TOKEN_HEADER, PROGRAM_HEADER, CLASS_HEADER, CACHE_SALT_HEADER)}
_NOT_FORWARDED = _HOP_BY_HOP | {b"host", b"content-length", b"expect"} | _OWN
_NOT_RETURNED = _HOP_BY_HOP | {b"date"}


def forwarded(headers: Headers) -> Headers:
    """`Via`, which no web page can send, tells the plugin that the daemon has let a page's request in."""
    via = [(b"via", b"1.1 aginfer")] if any(name == b"origin" for name, _ in headers) else []
    return _without(_NOT_FORWARDED, headers) + via


def returned(headers: Headers) -> Headers:
    return _without(_NOT_RETURNED, headers)


def encoded(headers: Mapping[str, str]) -> Headers:
    return [(name.encode(), value.encode("latin-1")) for name, value in headers.items()]


def cross_origin(origin: str | None) -> dict[str, str]:
    """SGLang lets any origin read its replies. The daemon does so for those that it lets in, in its own answers."""
    if origin is None:
        return {}
    return {"access-control-allow-origin": origin, "access-control-allow-credentials": "true", "vary": "Origin"}


def _without(names: set[bytes], headers: Headers) -> Headers:
    """The fields that `Connection` names are for one hop too."""
    options = b",".join(value for name, value in headers if name == b"connection")
    dropped = names.union(option.strip() for option in options.lower().split(b","))
    return [header for header in headers if header[0] not in dropped]

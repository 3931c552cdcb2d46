"""Keeps other sites' pages from an engine that has no key. SGLang lets any of them call it and read the reply."""

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from aginfer.origins import is_local_origin

_OWN_SITE = "same-origin", "same-site", "none"
_REFUSAL = {"error": "a page of another site must call the aginfer daemon, and not its engine"}


def without_foreign_pages(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = scope["type"] == "http" and _is_from_a_foreign_page(Headers(scope=scope))
        await (JSONResponse(_REFUSAL, 403) if is_refused else app)(scope, receive, send)

    return guarded


def _is_from_a_foreign_page(headers: Headers) -> bool:
    """A page can set none of these. The daemon adds `Via` to what it relays, having checked the origin itself."""
    site = headers.get("sec-fetch-site", "cross-site" if "origin" in headers else "none")
    return site not in _OWN_SITE and "via" not in headers and not is_local_origin(headers.get("origin", ""))

"""The daemon's own errors, in the form that the client's API gives them."""

import contextlib
from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
RETRY_SOON = {"retry-after": "1"}
SHUTTING_DOWN = "the daemon is shutting down"


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def own_error(error: HTTPException) -> dict[str, object]:
    return _error(error.status_code, f"aginfer: {error.detail}")


def engine_error(status: int, body: bytes) -> dict[str, object]:
    """SGLang nests its error on some routes and not on others, and a gateway before it may send any text."""
    found: object = None
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        found = msgspec.json.decode(body)
    if isinstance(found, dict):
        found = found.get("error", found)
    if isinstance(found, dict) and "message" in found:
        return _error(status, "") | found
    return _error(status, body.decode(errors="replace") or f"the engine answered {status}")


def _error(status: int, message: str) -> dict[str, object]:
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": kind, "message": message}


def error_response(request: Request, error: HTTPException) -> Response:
    detail, headers = own_error(error), dict(error.headers or {})
    if "expect" in request.headers:
        # The body may never come, and the connection's next request would be taken for it.
        headers["connection"] = "close"
    if request.scope["path"].startswith("/v1/messages"):
        return json_response({"type": "error", "error": detail}, error.status_code, headers)
    return json_response({"error": detail | {"param": None, "code": error.status_code}}, error.status_code, headers)

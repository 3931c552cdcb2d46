"""The daemon's own errors, in the form that the client's API gives them."""

from collections.abc import Mapping

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    502: "api_error",
    503: "overloaded_error",
}
RETRY_SOON = {"retry-after": "1"}
SHUTTING_DOWN = "the daemon is shutting down"


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, media_type="application/json")


def error_response(request: Request, error: HTTPException) -> Response:
    detail = {"type": _TYPES.get(error.status_code, "invalid_request_error"), "message": f"aginfer: {error.detail}"}
    headers = dict(error.headers or {})
    if "expect" in request.headers:
        # The body may never come, and the connection's next request would be taken for it.
        headers["connection"] = "close"
    if request.scope["path"].startswith("/v1/messages"):
        return json_response({"type": "error", "error": detail}, error.status_code, headers)
    return json_response({"error": detail | {"param": None, "code": error.status_code}}, error.status_code, headers)

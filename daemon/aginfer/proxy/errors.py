"""The daemon's own errors, in the form that the client's API gives them, and why a turn failed."""

import contextlib
from collections.abc import Mapping
from typing import Literal

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from aginfer.scheduler.programs import Turn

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
ABORTED = "an operator aborted the held requests"
HANDED_BACK = "the turn was handed back to the gateway"
_LEFT_AT_GATE, _LEFT_IN_ENGINE = "the client gave up at the gate", "the client gave up before the reply"

Ending = Literal["served", "failed", "refused", "aborted", "cancelled", "moved"]


class ReplyCut(Exception):
    """The engine's reply broke off. Ending the response normally would make it look complete."""


class HandedBack(HTTPException):
    """A 503 that the gateway answers by taking the turn to another replica."""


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


def failure_events(request: Request, status: int, error: dict[str, object]) -> bytes:
    """The last events of a stream whose request failed with this status."""
    if request.scope["path"] == "/v1/messages":
        return named_event("error", error={"type": error["type"], "message": error["message"]})
    error = {"param": None, "code": status} | error
    cause = {"code": _code(status, error["message"]), "message": error["message"]}
    if request.scope["path"] != "/v1/responses":
        if request.headers.get("user-agent", "").startswith("opencode/1."):
            # It compacts or retries only by a code in this form, and drops any field but the message.
            error["message"] = msgspec.json.encode({"type": "error", "error": cause}).decode()
        return b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode({"error": error})
    # The SDKs raise at a field named `error`. Codex reads the failed response, and retries by its code.
    response = {"id": "", "object": "response", "status": "failed", "output": [], "error": cause}
    first = named_event("error", sequence_number=0, **cause, param=error["param"], error=error)
    return first + named_event("response.failed", sequence_number=1, response=response)


def _code(status: int, message: object) -> str:
    if status == 429:
        return "rate_limit_exceeded"
    if status >= 500:
        return "server_error"
    return "context_length_exceeded" if "context length" in str(message) else "invalid_prompt"


def named_event(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind} | fields))


def failure_of(turn: Turn | None, status: int | None, error: BaseException | None) -> str | None:
    """Why a turn was not served, in words for the operator, none of which are a client's or the engine's own.

    None if its client stopped a reply that had begun, which is ordinary.
    """
    if status not in (None, 200):
        return f"the engine answered {status}"
    if isinstance(error, HTTPException):
        return HANDED_BACK if isinstance(error, HandedBack) else error.detail
    if isinstance(error, ReplyCut):
        return "the engine's reply broke off"
    if error is None:
        return "the engine's reply reported an error"
    if turn is None or turn.admitted_at is None:
        return _LEFT_AT_GATE
    return _LEFT_IN_ENGINE if turn.first_token_at is None else None


def ending_of(turn: Turn | None, is_served: bool, failure: str | None) -> Ending:
    """A turn that the engine was never sent was refused, and one that it was sent has failed."""
    if is_served:
        return "served"
    if failure in (None, _LEFT_AT_GATE, _LEFT_IN_ENGINE):
        return "cancelled"
    if failure in (ABORTED, HANDED_BACK):
        return "aborted" if failure == ABORTED else "moved"
    return "refused" if turn is None or turn.admitted_at is None else "failed"

"""The server-sent events that the daemon writes itself, in the form of the client's API."""

import msgspec
from starlette.requests import Request

_COMMENT = b": keep-alive\n\n"


def keep_alive(request: Request) -> bytes:
    if request.scope["path"] == "/v1/messages":
        return _named("ping")
    # OpenAI's SDKs reject any event before `response.created`. Codex's idle timer sees only events.
    if request.scope["path"] == "/v1/responses" and {"originator", "x-codex-turn-metadata"} & set(request.headers):
        return _named("keepalive", sequence_number=0)
    return _COMMENT


def failure(request: Request, status: int, error: dict[str, object]) -> bytes:
    """The last events of a stream whose request failed with this status."""
    if request.scope["path"] == "/v1/messages":
        return _named("error", error={"type": error["type"], "message": error["message"]})
    error = {"param": None, "code": status} | error
    cause = {"code": _code(status, error["message"]), "message": error["message"]}
    if request.scope["path"] != "/v1/responses":
        if request.headers.get("user-agent", "").startswith("opencode/1."):
            # It compacts or retries only by a code in this form, and drops any field but the message.
            error["message"] = msgspec.json.encode({"type": "error", "error": cause}).decode()
        return b"data: %b\n\ndata: [DONE]\n\n" % msgspec.json.encode({"error": error})
    # The SDKs raise at a field named `error`. Codex reads the failed response, and retries by its code.
    response = {"id": "", "object": "response", "status": "failed", "output": [], "error": cause}
    first = _named("error", sequence_number=0, **cause, param=error["param"], error=error)
    return first + _named("response.failed", sequence_number=1, response=response)


def _code(status: int, message: object) -> str:
    if status == 429:
        return "rate_limit_exceeded"
    if status >= 500:
        return "server_error"
    return "context_length_exceeded" if "context length" in str(message) else "invalid_prompt"


def _named(kind: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind} | fields))

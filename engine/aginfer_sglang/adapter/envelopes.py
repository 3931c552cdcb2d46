"""How the plugin's messages, and a request's context, travel on SGLang's own channels."""

from typing import Any

from msgspec import structs
from sglang.srt.managers.io_struct import BaseReq
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope, decode_kv_hints_envelope

_CONTEXT_ACTION = "aginfer.owner"


class ControlReq(BaseReq, kw_only=True):  # type: ignore[call-arg]
    call_id: int
    body: bytes


class ControlReqOutput(BaseReq, kw_only=True):  # type: ignore[call-arg]
    call_id: int
    body: bytes


class Heartbeat(BaseReq, kw_only=True):  # type: ignore[call-arg]
    """A busy scheduler's answer to a health probe."""


def label_request(request: Any, context: str) -> None:
    """Name the context among a request's KV hints, which SGLang carries to the scheduler. The client's own stay."""
    label = KvHintAction(action_id=context, action_type=_CONTEXT_ACTION, action_version="1")

    def labelled(hints: Any) -> Any:
        envelope = decode_kv_hints_envelope(hints) if hints else KvHintsEnvelope(protocol_version="1", message_id="")
        return structs.replace(envelope, actions=[label, *envelope.actions])

    hints = request.kv_hints
    request.kv_hints = [labelled(item) for item in hints] if isinstance(hints, list) else labelled(hints)


def context_of(request: Any) -> str | None:
    actions = request.kv_hints.actions if request.kv_hints else ()
    return actions[0].action_id if actions and actions[0].action_type == _CONTEXT_ACTION else None

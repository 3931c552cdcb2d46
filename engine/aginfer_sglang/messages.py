"""What the HTTP process and the schedulers say to each other.

Tensor-parallel ranks must act alike at the same step, so nothing on their side reads a clock: hints expire in the
HTTP process, which sends the result.
"""

from typing import Any

from msgspec import Struct, structs
from sglang.srt.managers.io_struct import BaseReq
from sglang.srt.managers.kv_hints import KvHintAction, KvHintsEnvelope, decode_kv_hints_envelope

from aginfer.protocol import ApplyFailedEvent, MigrateReply, Migration, RankState
from aginfer.rules import Standing

_OWNER_ACTION = "aginfer.owner"


class Report(Struct, tag=True):
    with_units: bool


class Rerank(Struct, tag=True):
    standings: dict[str, Standing | None]
    ended: list[str]


class Migrate(Struct, tag=True):
    batch_id: str | int
    generations: list[int]
    actions: list[Migration]


class RankReport(Struct, tag=True):
    generation: int
    page_size: int
    bytes_per_token: int
    state: RankState
    failures: list[ApplyFailedEvent]


class Migrated(Struct, tag=True):
    reply: MigrateReply


Command = Report | Rerank | Migrate
Answer = RankReport | Migrated | None


class ControlReq(BaseReq, kw_only=True):  # type: ignore[call-arg]
    call_id: int
    body: bytes


class ControlReqOutput(BaseReq, kw_only=True):  # type: ignore[call-arg]
    call_id: int
    body: bytes


class Heartbeat(BaseReq, kw_only=True):  # type: ignore[call-arg]
    """A busy scheduler's answer to a health probe."""


def label_request(request: Any, program: str) -> None:
    """Name the owner among a request's KV hints, which SGLang carries to the scheduler. The client's own stay."""
    owner = KvHintAction(action_id=program, action_type=_OWNER_ACTION, action_version="1")

    def labelled(hints: Any) -> Any:
        envelope = decode_kv_hints_envelope(hints) if hints else KvHintsEnvelope(protocol_version="1", message_id="")
        return structs.replace(envelope, actions=[owner, *envelope.actions])

    hints = request.kv_hints
    request.kv_hints = [labelled(item) for item in hints] if isinstance(hints, list) else labelled(hints)


def program_of(request: Any) -> str | None:
    actions = request.kv_hints.actions if request.kv_hints else ()
    return actions[0].action_id if actions and actions[0].action_type == _OWNER_ACTION else None

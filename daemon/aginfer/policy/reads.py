"""Which turns are read from disk, and which are better rebuilt."""

from dataclasses import dataclass, field

from aginfer.policy.needs import Needs, needs_of
from aginfer.policy.ranking import read_pays
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Turn
from aginfer.programs.tracker import Tracker
from aginfer.protocol import RankState

_LEAD_S = 3.0
"""A read is urgent when it would end this close to its turn's deadline."""


@dataclass
class ReadPlan:
    urgent: list[Turn] = field(default_factory=list)
    """Their reads must start now, whether or not they have room."""
    forgone: list[Turn] = field(default_factory=list)
    """What they have on disk is not worth waiting for."""


def plan_reads(held: dict[Turn, Needs], rank: RankState, view: EngineView, tracker: Tracker, now: float) -> ReadPlan:
    """Lines the reads up on the rank's disk in the order of `held`, which is oldest first."""
    plan, reads, ends_at = ReadPlan(), [], now
    for turn, needs in held.items():
        if not needs.stored_tokens:
            continue
        read_s = needs.stored_tokens * rank.disk_read_token_s
        pays = ends_at + read_s < needs.deadline and _can_pay(needs, rank, tracker)
        if needs.is_warm or not (pays or view.is_being_read(turn.program)):
            plan.forgone.append(turn)
            continue
        reads.append(turn)
        ends_at += read_s
        if ends_at + _LEAD_S >= needs.deadline:
            plan.urgent = reads.copy()
    return plan


def reads_for_queue(rank: RankState, view: EngineView, tracker: Tracker, settings: PolicySettings) -> list[str]:
    """The programs in the engine's queue whose reads would end before their turn comes.

    Without these, turns that enter unread at their deadline are rebuilt, which makes more turns late, without end.
    """
    if "disk" not in rank.tiers or rank.queued <= settings.read_ahead_turns:
        return []
    programs: list[str] = []
    head_s = disk_s = 0.0
    queue = [turn for turn in tracker.prefilling if view.home(turn.program) is rank]
    # A reply that is not streamed shows no first token, so the oldest of these may be decoding.
    decoding = max(0, sum(view.has_seen(turn) for turn in queue) - rank.queued)
    for turn in queue[decoding : decoding + settings.read_ahead_turns]:
        needs = needs_of(turn, view, settings)
        computed_tokens, read_s = needs.missing_tokens, needs.stored_tokens * rank.disk_read_token_s
        is_in_time = view.is_being_read(turn.program) or disk_s + read_s < head_s
        if is_in_time and _can_pay(needs, rank, tracker):
            programs.append(turn.program.id)
            computed_tokens, disk_s = needs.computed_tokens, disk_s + read_s
        head_s += tracker.prefill.queued_hit_s
        head_s += tracker.prefill.seconds(turn.prompt_tokens - computed_tokens, turn.prompt_tokens)
    return programs[: settings.fetch_turns]


def _can_pay(needs: Needs, rank: RankState, tracker: Tracker) -> bool:
    fits = 0 < needs.stored_tokens <= rank.tiers["dram"].capacity_tokens
    return fits and read_pays(needs.stored_tokens, rank, tracker)

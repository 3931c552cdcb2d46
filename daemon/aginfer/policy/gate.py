"""Which held turns enter the engine now."""

from dataclasses import dataclass, field
from typing import Literal

from aginfer.policy.ranking import Ranking
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Turn
from aginfer.programs.prefill import relative_work
from aginfer.programs.tracker import Tracker

Grounds = Literal["open", "warm", "room", "idle", "deadline"]
Obstacle = Literal["no_room", "hbm_locked", "prefill_backlog"]

_QUEUE_REPORT_LAG_S = 0.5
"""How long an admitted request may take to reach the scheduler, and so to show in a reading."""


@dataclass(frozen=True, slots=True)
class Admission:
    turn: Turn
    grounds: Grounds
    missing_tokens: int


@dataclass
class GateDecision:
    admissions: list[Admission] = field(default_factory=list)
    obstacle: Obstacle | None = None
    """What holds the others."""
    next_deadline: float = float("inf")


def admit_if_warm(turn: Turn, view: EngineView | None, settings: PolicySettings) -> Admission | None:
    """Constant time, so that a warm turn need not wait for a pass. With no view the gate is open."""
    if view is None:
        return Admission(turn, "open", turn.prompt_tokens - turn.repeated_tokens)
    missing = _missing_tokens(turn, view)
    cached = turn.prompt_tokens - missing
    small_tokens = min(settings.small_turn_tokens, view.capacity_tokens // 100)
    small = relative_work(cached, turn.prompt_tokens) <= relative_work(0, small_tokens)
    if small or cached >= max(settings.warm_share * turn.repeated_tokens, turn.prompt_tokens / 2):
        return Admission(turn, "warm", missing)
    return None


def decide_gate(
    view: EngineView, tracker: Tracker, ranking: Ranking, settings: PolicySettings, now: float
) -> GateDecision:
    decision = GateDecision()
    room = view.capacity_tokens * settings.fill - ranking.committed_tokens
    backlog_s = sum(_prefill_s(turn, turn.missing_tokens, tracker) for turn in _still_prefilling(view, tracker))

    def admit(turn: Turn, grounds: Grounds, missing: int) -> None:
        nonlocal room, backlog_s
        decision.admissions.append(Admission(turn, grounds, missing))
        room -= missing
        backlog_s += _prefill_s(turn, missing, tracker)

    cold: dict[Turn, int] = {}
    for turn in tracker.held:
        if warm := admit_if_warm(turn, view, settings):
            admit(turn, "warm", warm.missing_tokens)
        else:
            cold[turn] = _missing_tokens(turn, view)

    queued = view.queued + len(decision.admissions)
    for turn in _due(cold, now + backlog_s + queued * tracker.prefill.queued_hit_s, tracker, settings, now):
        admit(turn, "deadline", cold.pop(turn))

    # Room goes to the largest, so that those left to be evicted and rebuilt are the cheapest for their size.
    # When nobody comes back, there is no such choice to make, and no warm turn or idle program to protect.
    is_one_shot = tracker.is_one_shot
    in_order = list(cold) if is_one_shot else sorted(cold, key=cold.__getitem__, reverse=True)
    if cold and not tracker.turns_in_engine and not decision.admissions:
        turn = next((turn for turn in in_order if cold[turn] <= room), in_order[0 if is_one_shot else -1])
        in_order.remove(turn)
        admit(turn, "idle", cold.pop(turn))

    for turn in in_order:
        if view.locked_share > settings.thresholds.theta_crit:
            decision.obstacle = "hbm_locked"
        elif not is_one_shot and backlog_s > settings.prefill_backlog_s:
            decision.obstacle = "prefill_backlog"
        elif not is_one_shot and cold[turn] > room:
            decision.obstacle = "no_room"
        else:
            admit(turn, "room", cold.pop(turn))

    if cold:
        decision.next_deadline = next(iter(cold)).arrived_at + settings.max_wait_s
    return decision


def _due(cold: dict[Turn, int], free_at: float, tracker: Tracker, settings: PolicySettings, now: float) -> list[Turn]:
    """The oldest turns, up to the last that has waited its limit or would be late with all before it prefilled."""
    count, first_token_at = 0, free_at
    for position, (turn, missing) in enumerate(cold.items(), 1):
        first_token_at += _prefill_s(turn, missing, tracker)
        deadline = turn.arrived_at + settings.max_wait_s
        if now >= deadline or first_token_at >= deadline + settings.overrun * settings.max_wait_s:
            count = position
    return list(cold)[:count]


def _missing_tokens(turn: Turn, view: EngineView) -> int:
    return turn.prompt_tokens - min(turn.repeated_tokens, view.cached_tokens(turn.program))


def _prefill_s(turn: Turn, missing_tokens: int, tracker: Tracker) -> float:
    return tracker.prefill.seconds(turn.prompt_tokens - missing_tokens, turn.prompt_tokens)


def _still_prefilling(view: EngineView, tracker: Tracker) -> list[Turn]:
    """A reply that is not streamed shows no first token, so the engine's word counts too."""
    return [
        turn
        for turn in tracker.prefilling
        if view.read_at < (turn.admitted_at or 0) + _QUEUE_REPORT_LAG_S
        or (view.queued and view.cached_tokens(turn.program) < turn.prompt_tokens * 0.9)
    ]

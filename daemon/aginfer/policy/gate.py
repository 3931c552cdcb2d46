"""Which held turns enter the engine now."""

from dataclasses import dataclass, field
from typing import Literal

from aginfer.policy.ranking import Ranking
from aginfer.policy.settings import PolicySettings
from aginfer.policy.view import EngineView
from aginfer.programs.model import Turn
from aginfer.programs.tracker import Tracker

Grounds = Literal["open", "warm", "room", "idle", "deadline"]
Obstacle = Literal["no_room", "hbm_locked", "prefill_backlog"]

_QUEUE_REPORT_LAG_S = 0.5
"""How long an admitted request may take to reach the scheduler, and so to show in a reading."""
_PREFILL_SLOWDOWN = 1.3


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
    small = missing <= min(settings.small_turn_tokens, view.capacity_tokens // 100)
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
        elif now >= turn.arrived_at + settings.max_wait_s:
            admit(turn, "deadline", _missing_tokens(turn, view))
        else:
            cold[turn] = _missing_tokens(turn, view)

    while cold:
        oldest, smallest = next(iter(cold)), min(cold, key=cold.__getitem__)
        grounds: Grounds
        if not tracker.turns_in_engine and not decision.admissions:
            grounds = "idle"
        elif view.locked_share > settings.thresholds.theta_crit:
            decision.obstacle = "hbm_locked"
            break
        elif backlog_s > settings.prefill_backlog_s:
            decision.obstacle = "prefill_backlog"
            break
        elif cold[smallest] <= room:
            grounds = "room"
        elif now >= _latest_start(cold, tracker, settings):
            grounds = "deadline"
        else:
            decision.obstacle = "no_room"
            break
        turn = oldest if now >= _latest_start(cold, tracker, settings) else smallest
        admit(turn, grounds, cold.pop(turn))

    if cold:
        decision.next_deadline = next(iter(cold)).arrived_at + settings.max_wait_s
    return decision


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


def _latest_start(cold: dict[Turn, int], tracker: Tracker, settings: PolicySettings) -> float:
    """When the oldest must enter, for all to enter by their deadlines one prefill at a time."""
    latest, ahead_s = float("inf"), 0.0
    for turn, missing in cold.items():
        latest = min(latest, turn.arrived_at + settings.max_wait_s - ahead_s)
        ahead_s += _prefill_s(turn, missing, tracker) * _PREFILL_SLOWDOWN
    return latest

"""Which held turns are read from disk, and which are better rebuilt."""

from dataclasses import dataclass, field

from aginfer.policy.needs import Needs
from aginfer.policy.ranking import disk_pays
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
        pays = ends_at + read_s < needs.deadline and disk_pays(needs.stored_tokens, rank, tracker)
        fits = needs.stored_tokens <= rank.tiers["dram"].capacity_tokens
        if needs.is_warm or not ((pays and fits) or view.is_being_read(turn.program)):
            plan.forgone.append(turn)
            continue
        reads.append(turn)
        ends_at += read_s
        if ends_at + _LEAD_S >= needs.deadline:
            plan.urgent = reads.copy()
    return plan

"""What a turn that has not entered would ask of the engine. All of it takes constant time."""

from collections.abc import Callable
from dataclasses import dataclass

from aginfer.protocol import RankState
from aginfer.rules import SHORTEST_READ_TOKENS
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.model import Turn
from aginfer.scheduler.prefixes import Prefixes
from aginfer.scheduler.settings import PolicySettings
from aginfer.scheduler.shares import Account, Shares
from aginfer.scheduler.view import EngineView, memory_tokens

WARM_SHARE = 0.8
"""Of what a turn repeats, this much must be in memory."""
_SMALL_SHARE = 0.01
"""Of memory. A turn that brings no more displaces too little to wait for."""


@dataclass(eq=False, slots=True)
class Need:
    turn: Turn
    account: Account
    deadline: float
    is_warm: bool
    """It is in the working set, or too small to matter to it."""
    cached_tokens: int
    """Those of its prompt that are in HBM or DRAM, or are being prefilled."""
    missing_tokens: int
    stored_tokens: int
    """Those of the missing that are to be read from disk."""
    read_s: float
    prefill_s: float
    rebuild_s: float
    """The part of the prefill that the engine has done before."""
    lacks_place: bool = False
    """Its context has nothing in memory, and so no window or recurrent state either."""

    @property
    def is_miss(self) -> bool:
        return self.missing_tokens > self.cached_tokens

    def price_s(self, *, fits: bool) -> float:
        """To the swap budget. New work is free, unless it pushes somebody out."""
        return self.rebuild_s if fits else self.prefill_s


class Estimator:
    """For the turns of one data-parallel rank, from one reading."""

    def __init__(
        self,
        view: EngineView,
        rank: RankState,
        prefixes: Prefixes,
        costs: CostModel,
        shares: Shares,
        settings: PolicySettings,
        may_read: Callable[[Turn], bool],
    ) -> None:
        self._view = view
        self._rank = rank
        self._prefixes = prefixes
        self._costs = costs
        self._shares = shares
        self._settings = settings
        self._may_read = may_read
        # However short a turn is, its window or state may take a large part of their pool.
        has_few_places = rank.max_contexts is not None and _SMALL_SHARE * rank.max_contexts < 1
        self._small_tokens = 0.0 if has_few_places else _SMALL_SHARE * memory_tokens(rank)

    def need(self, turn: Turn) -> Need:
        tokens, repeated, costs = turn.prompt_tokens, turn.repeated_tokens, self._costs
        account, reuse = self._shares.account(turn.terms), turn.context.reuse
        cached = min(repeated, self._view.cached_tokens(turn.context))
        if 2 * cached < tokens:
            cached = max(cached, self._lent_tokens(turn))
        found, stored = round(cached * reuse), 0
        # Small turns that pass the line could crowd out other accounts, so one that is ahead gets a tenth of the size.
        small_tokens = self._small_tokens if account.favour >= 1 else self._small_tokens / 10
        is_warm = found >= WARM_SHARE * repeated and tokens - found <= max(found, small_tokens)
        if not is_warm and self._may_read(turn):
            stored = self._readable_tokens(found, round(min(repeated, self._view.kept_tokens(turn.context)) * reuse))
        return Need(
            turn,
            account,
            self._settings.deadline(turn),
            is_warm,
            cached,
            tokens - cached,
            stored,
            stored * self._rank.disk_read_token_s,
            costs.prefill_s(found + stored, tokens),
            costs.prefill_s(found + stored, repeated),
            not self._view.cached_tokens(turn.context),
        )

    def _lent_tokens(self, turn: Turn) -> int:
        view = self._view
        if (lent := self._prefixes.lender(turn)) is None or view.home(lent[0]) != view.home(turn.context):
            return 0
        lender, shared = lent
        is_in_engine = any(other.admitted_at is not None for other in lender.turns)
        return shared if is_in_engine else min(shared, view.cached_tokens(lender))

    def _readable_tokens(self, start: int, end: int) -> int:
        """A read delays its own turn alone, and a rebuild every turn on its rank as well."""
        rank, tokens = self._rank, end - start
        if not SHORTEST_READ_TOKENS <= tokens <= rank.tiers["dram"].capacity_tokens:
            return 0
        rebuild_delay_s = self._costs.prefill_s(start, end) * (1 + rank.running + rank.queued)
        return tokens if tokens * rank.disk_read_token_s <= rebuild_delay_s else 0

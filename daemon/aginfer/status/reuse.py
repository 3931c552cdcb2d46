"""How much of their prompts turns found cached, and how much was computed again. It knows when it cannot tell.

A reply may say. If it does not, the engine's totals may: whatever the engine computed beyond the new tokens of the
turns that it was sent, it computed again.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass

from aginfer.link.sources import EstimatedView
from aginfer.link.stock import Counts
from aginfer.protocol import Work
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.loop import ControlLoop
from aginfer.scheduler.programs import Outcome, Prompt, Turn
from aginfer.scheduler.view import EngineView
from aginfer.status.history import History, ServedTurn, Total

UNTIMED = "No prefill has been timed yet. That takes a turn that misses a few hundred tokens."
_UNKNOWN_SHARE = 0.1
"""A sum that lacks more than this share of its parts is not known."""
_MEMORY_TURNS = 200
_OTHERS_RATIO = 1.25
"""An engine that got this many times what the daemon sent has other clients."""
_STRAY_TURNS = 4
"""So has one that got this many more turns' tokens than any error in the daemon's guesses explains."""
_MOST_SCALE = 4
"""No guess of a prompt's tokens is further out."""
_OPENINGS = 8
_BLOCK_TOKENS = 256
"""Prompts are compared in blocks of about this size. What follows the last whole one is only taken to be equal."""


@dataclass(slots=True)
class _Sent:
    """A turn that has left the engine, and awaits a count of the engine's that includes it."""

    finished_at: float
    outcome: Outcome | None
    tokens: int
    repeated_tokens: int
    shared_tokens: int
    """Of a context's first turn, those that another began with too."""
    expected_tokens: int
    """What the gate expected it to find."""
    cached_tokens: int | None = None
    """Set once it has been counted by what it is told to have found."""

    @property
    def is_exact(self) -> bool:
        return bool(self.outcome and self.outcome.prompt_tokens)


class _Traffic:
    """What the engine says that it received, against what the daemon sent, over the latest few hundred turns."""

    def __init__(self) -> None:
        self._turns = self._tokens = self._exact_tokens = self._engine_requests = self._engine_tokens = 0.0
        self.scale = 1.0
        """The engine's tokens for each one that the daemon guessed."""
        self.has_others = False

    @property
    def agrees(self) -> bool:
        return not self.has_others and 1 / _MOST_SCALE < self.scale < _MOST_SCALE

    @property
    def mean_tokens(self) -> float:
        return self.scale * self._tokens / max(1.0, self._turns)

    def add(self, gain: Counts, finished: list[_Sent], open_tokens: list[int]) -> None:
        self._turns += len(finished)
        self._tokens += sum(turn.tokens for turn in finished)
        self._exact_tokens += sum(turn.tokens for turn in finished if turn.is_exact)
        self._engine_requests += gain.requests or 0
        self._engine_tokens += gain.prompt_tokens
        # Some engines count a request as it comes in, and then the oldest of the open turns are among theirs.
        received = open_tokens[: max(0, round(self._engine_requests - self._turns))]
        if not (tokens := self._tokens + sum(received)):
            return
        self.scale, request_ratio = self._engine_tokens / tokens, self._engine_requests / (self._turns + len(received))
        # Health checks add requests, and a poor guess adds tokens, but only other clients add both.
        is_borne_out = 2 * self._exact_tokens > tokens if gain.requests is None else request_ratio > _OTHERS_RATIO
        most_tokens = self._exact_tokens + _MOST_SCALE * (self._tokens - self._exact_tokens) + sum(open_tokens)
        has_strays = self._exact_tokens > 0 and self._engine_tokens > most_tokens + _STRAY_TURNS * self.mean_tokens
        self.has_others = has_strays or (self.scale > _OTHERS_RATIO and is_borne_out)
        if self._turns > 2 * _MEMORY_TURNS:
            self._turns, self._tokens, self._exact_tokens = self._turns / 2, self._tokens / 2, self._exact_tokens / 2
            self._engine_requests -= request_ratio * self._turns
            self._engine_tokens -= self.scale * self._tokens


class Reuse:
    def __init__(self, history: History) -> None:
        self._history = history
        self._sent: list[_Sent] = []
        self._openings: deque[Prompt] = deque(maxlen=_OPENINGS)
        self._unpriced = Work()
        """Recomputed tokens whose time is not known yet."""
        self.totals: defaultdict[Total, float] = defaultdict(float)
        """Since the daemon started."""
        self.recent: defaultdict[Total, float] = defaultdict(float)
        """The same sums, in which a turn fades as others follow it."""
        self._start_over(None)

    def _start_over(self, epoch: str | None) -> None:
        self._epoch, self._traffic, self._reports_hits = epoch, _Traffic(), False
        self._counts: Counts | None = None
        self._counted_at = 0.0
        self._balance_tokens = 0.0
        """What the engine has computed, less what has been put down to some turn."""
        self._doubted_tokens = 0.0
        """The repeated tokens of turns that did not say, for as long as the balance may still turn out to be theirs."""
        self._token_s = 0.0
        """What the engine took for each token of the balance, if it says."""

    def add(self, turn: Turn, outcome: Outcome | None, now: float) -> None:
        """For every turn that the engine took, served or not."""
        tokens, shared_tokens = (outcome and outcome.prompt_tokens) or turn.prompt_tokens, 0
        if not turn.repeated_tokens and turn.prompt.tokens:
            blocks = (1 + max(map(turn.prompt.repeats, self._openings), default=0)) // _BLOCK_TOKENS
            shared_tokens = min(tokens, tokens * blocks * _BLOCK_TOKENS // turn.prompt.tokens)
            self._openings.append(turn.prompt)
        repeated_tokens = min(turn.repeated_tokens, tokens)
        self._sent.append(_Sent(now, outcome, tokens, repeated_tokens, shared_tokens, turn.cached_tokens))
        if outcome:
            times_s = now - turn.arrived_at, turn.paused_s
            self._history.turns.append(ServedTurn(now, *times_s, max(1, tokens), repeated_tokens + shared_tokens))
            for total in self.recent:
                self.recent[total] *= 1 - 1 / _MEMORY_TURNS
            self._count("served_turns", 1)
            self._count("uncounted_turns", outcome.output_tokens is None)
            self._count("output_tokens", outcome.output_tokens or 0)

    def settle(self, loop: ControlLoop) -> None:
        """Count all that can be told by now."""
        view = loop.view
        counts, counted_at = _counts_in(view)
        if view and view.state.epoch != self._epoch:
            self._start_over(view.state.epoch)
        self._reports_hits |= isinstance(view, EstimatedView) and view.reports_hits
        self._reports_hits |= any(turn.outcome.cached_tokens for turn in self._sent if turn.outcome)
        for turn in self._sent:
            # An estimated engine may report hits in one API and not in another, so its totals go before its zeros.
            if turn.outcome and (turn.outcome.cached_tokens or not (counts and isinstance(view, EstimatedView))):
                self._count_as_told(turn, loop)
        is_new_count = counts is not None and counted_at > self._counted_at
        if counts is None:
            finished, self._sent, self._counts = self._sent, [], None
            self._count_the_rest(finished, loop)
        elif is_new_count:
            self._balance(loop, counts, counted_at)
        if is_new_count or not self._token_s:
            self._price(loop.policy.costs)

    def unknown(self, sums: Mapping[Total, float]) -> dict[str, str]:
        """The figures that cannot be told from these sums, each with what would make it known."""
        usage = "have streams ask for usage, with `stream_options.include_usage`"
        hits = (
            "The replies do not say what was cached. Start SGLang with `--enable-cache-report`, or vLLM with "
            f"`--enable-prompt-tokens-details`, and {usage}."
        )
        if self._traffic.has_others:
            hits += " Or send all of the engine's traffic through the daemon, so that the engine's own totals serve."

        def lacks(part: Total, whole: Total) -> bool:
            return sums.get(part, 0) > _UNKNOWN_SHARE * sums.get(whole, 0)

        found: dict[str, str] = {}
        if lacks("unsized_turns", "served_turns"):
            found["prompt_tokens"] = f"The replies give no usage: {usage}."
        if lacks("uncounted_turns", "served_turns"):
            found["output_tokens"] = f"The replies give no usage: {usage}."
        if lacks("untold_tokens", "repeated_tokens"):
            found |= dict.fromkeys(("cached_tokens", "recomputed_tokens", "rebuild_seconds"), hits)
        if self._unpriced.tokens and not self._token_s:
            found.setdefault("rebuild_seconds", UNTIMED)
        return found

    def _count_as_told(self, turn: _Sent, loop: ControlLoop) -> None:
        if turn.cached_tokens is not None or not turn.outcome:
            return
        # An engine that has never reported a hit may only have been told not to.
        if self._reports_hits and turn.outcome.cached_tokens is not None:
            cached_tokens = turn.outcome.cached_tokens
        elif loop.mode == "active" and loop.takes_orders and loop.view and turn.is_exact:
            cached_tokens = min(turn.expected_tokens, turn.tokens)
        else:
            return
        turn.cached_tokens = cached_tokens
        self._count("prompt_tokens", turn.tokens)
        self._count("cached_tokens", cached_tokens)
        self._count("repeated_tokens", turn.repeated_tokens)
        if cached_tokens < turn.repeated_tokens:
            self._count("recomputed_tokens", turn.repeated_tokens - cached_tokens)
            self._unpriced.add([(cached_tokens, turn.repeated_tokens)], 0.0)

    def _count_the_rest(self, finished: list[_Sent], loop: ControlLoop) -> None:
        for turn in finished:
            self._count_as_told(turn, loop)
            if turn.outcome and turn.cached_tokens is None:
                self._count("prompt_tokens" if turn.is_exact else "unsized_turns", turn.tokens if turn.is_exact else 1)
                self._count("repeated_tokens", turn.repeated_tokens)
                self._count("untold_tokens", turn.repeated_tokens)

    def _balance(self, loop: ControlLoop, counts: Counts, counted_at: float) -> None:
        earlier, self._counts, self._counted_at = self._counts, counts, counted_at
        finished = [turn for turn in self._sent if turn.finished_at <= counted_at]
        self._sent = self._sent[len(finished) :]
        still_open = [(turn.tokens, turn.repeated_tokens) for turn in self._sent]
        still_open += [(turn.prompt_tokens, turn.repeated_tokens) for turn in loop.tracker.in_engine]
        if earlier is None or not (finished or still_open):
            self._count_the_rest(finished, loop)
            return
        gain = counts.since(earlier)
        self._traffic.add(gain, finished, [tokens for tokens, _ in still_open])
        if gain.prefill.seconds and gain.prefill.tokens:
            seconds = self._token_s * self._balance_tokens + gain.prefill.seconds
            self._token_s = seconds / (self._balance_tokens + gain.prefill.tokens)
        if not self._traffic.agrees:
            self._balance_tokens = self._doubted_tokens = 0.0
            self._count_the_rest(finished, loop)
            return

        balance, scale = self._balance_tokens + gain.prefill.tokens, self._traffic.scale
        for turn in finished:
            if turn.cached_tokens is not None:
                balance -= turn.tokens - turn.cached_tokens
                continue
            size = 1.0 if turn.is_exact else scale
            balance -= size * (turn.tokens - turn.repeated_tokens - turn.shared_tokens)
            if turn.outcome:
                self._count("prompt_tokens", size * turn.tokens)
                self._count("cached_tokens", size * turn.shared_tokens)
                self._count("repeated_tokens", size * turn.repeated_tokens)
                self._doubted_tokens += size * turn.repeated_tokens
        # The open turns' new tokens may be in the balance already.
        owed_tokens = scale * sum(tokens - repeated for tokens, repeated in still_open)
        recomputed_tokens = max(0, round(min(balance - owed_tokens, self._doubted_tokens)))
        balance, doubted_tokens = max(0.0, balance - recomputed_tokens), self._doubted_tokens - recomputed_tokens
        self._doubted_tokens = min(doubted_tokens, balance)
        self._balance_tokens = min(balance, self._doubted_tokens + scale * sum(tokens for tokens, _ in still_open))
        self._count("cached_tokens", max(0.0, doubted_tokens - self._doubted_tokens))
        if recomputed_tokens:
            self._count("recomputed_tokens", recomputed_tokens)
            self._unpriced.tokens += recomputed_tokens
            self._unpriced.attended += round(recomputed_tokens * self._traffic.mean_tokens / 2)

    def _price(self, costs: CostModel) -> None:
        """By the engine's own time for the steps that computed them, or else by the cost model."""
        work = self._unpriced
        if work.tokens and (token_s := self._token_s or costs.rebuild_token_s(2 * work.attended // work.tokens)):
            self._count("rebuild_s", work.tokens * token_s)
            self._unpriced = Work()

    def _count(self, total: Total, amount: float) -> None:
        for sums in (self.totals, self.recent, self._history.open.totals):
            sums[total] += amount


def recomputed_share(sums: Mapping[Total, float]) -> float | None:
    """Of prompt tokens. A turn's are settled a little before or after its miss is, so a short span can overshoot."""
    return min(1.0, sums.get("recomputed_tokens", 0) / tokens) if (tokens := sums.get("prompt_tokens")) else None


def _counts_in(view: EngineView | None) -> tuple[Counts | None, float]:
    """And the time before which whatever finished is in them."""
    if view is None:
        return None, 0.0
    if isinstance(view, EstimatedView):
        return view.counts, view.counted_at
    tokens = sum(rank.prompt_tokens for rank in view.state.ranks)
    hit_tokens = sum(sum(rank.hit_tokens.values()) for rank in view.state.ranks)
    return Counts(requests=None, prompt_tokens=tokens, prefill=Work(tokens=tokens - hit_tokens)), view.read_at

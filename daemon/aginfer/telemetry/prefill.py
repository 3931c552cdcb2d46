"""The GPU time of a prefill, as the operator is told it."""

from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.view import EngineView


def prefill_s(costs: CostModel, view: EngineView | None, cached_tokens: int, tokens: int) -> float:
    """From noisy timings the cost model may put all the time down to steps. Then the engine's mean pace serves."""
    if costs.rebuild_token_s(1) or view is None:
        return costs.prefill_s(cached_tokens, tokens)
    done = [rank.prefill for rank in view.state.ranks]
    token_s = sum(work.seconds for work in done) / max(1, sum(work.tokens for work in done))
    return max(0, tokens - cached_tokens) * token_s

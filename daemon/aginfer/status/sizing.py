"""What `aginfer plan --url` reads: the engine's sizes, and the costs that the daemon has fitted."""

from msgspec import Struct

from aginfer.protocol import EngineState, Support, Tier, Work
from aginfer.scheduler.costs import CostModel
from aginfer.scheduler.loop import ControlLoop


class Fit(Struct):
    """The seconds of a step, of each token in it, and of each pair of a token and one that it attends to."""

    step_s: float
    token_s: float
    pair_s: float

    def seconds(self, work: Work) -> float:
        return self.step_s * work.steps + self.token_s * work.tokens + self.pair_s * work.attended


class Sizing(Struct, kw_only=True):
    """Sizes and totals are those of the first data-parallel rank."""

    target_wait_s: float
    support: Support
    codec: str = "none"
    replicas: int
    tokens: dict[Tier, int]
    bytes_per_token: int
    """As one GPU's host tier holds it. Without the plugin it is 0, as are the disk's paces and the totals."""
    disk_read_token_s: float
    disk_write_token_s: float
    prefill_total: Work
    decode_total: Work
    prefill: Fit | None
    decode: Fit | None
    """None until there is something to fit. Decoding is fitted only while the daemon schedules through the plugin."""


def sizing(loop: ControlLoop, state: EngineState) -> Sizing:
    rank = state.ranks[0]
    # An estimated cache is stretched to allow for shared prefixes, which a simulation counts for itself.
    stretch = 1.0 if loop.takes_orders else loop.shadow.scale
    return Sizing(
        target_wait_s=loop.policy.settings.target_wait_s,
        support=state.support,
        codec=state.codec,
        replicas=len(state.ranks),
        tokens={tier: round(usage.capacity_tokens / stretch) for tier, usage in rank.tiers.items()},
        bytes_per_token=state.bytes_per_token,
        disk_read_token_s=rank.disk_read_token_s,
        disk_write_token_s=rank.disk_write_token_s,
        prefill_total=rank.prefill,
        decode_total=rank.decode,
        prefill=_prefill_fit(loop.policy.costs),
        decode=_decode_fit(loop.policy.costs, rank.decode),
    )


def _prefill_fit(costs: CostModel) -> Fit | None:
    token_s = costs.rebuild_token_s(0)
    fit = Fit(costs.hit_s(0, 0), token_s, costs.rebuild_token_s(2) - token_s)
    return fit if fit.token_s or fit.pair_s else None


def _decode_fit(costs: CostModel, total: Work) -> Fit | None:
    """The policy has no use for the fixed cost of a step, so that is what the others leave of the total."""
    fit = Fit(0.0, costs.hit_s(0, 1) - costs.hit_s(0, 0), costs.hit_s(1, 1) - costs.hit_s(0, 1))
    if not total.steps or not (fit.token_s or fit.pair_s):
        return None
    return Fit(max(0.0, total.seconds - fit.seconds(total)) / total.steps, fit.token_s, fit.pair_s)

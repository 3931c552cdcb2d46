"""What a turn takes on an idle engine: the yardstick for slowdown."""

from collections.abc import Sequence

from aginfer.lab.bench.records import TurnRecord
from aginfer.scheduler.costs import SHORTEST_S, Costs, Fit, prefill_terms

IdleCosts = Costs


def fit_costs(probes: Sequence[TurnRecord]) -> Costs:
    """Fits finished turns that ran alone, by their relative errors."""
    prefills, steps = Fit(4), Fit(2)
    for probe in probes:
        if probe.first_token_s is None or probe.done_s is None:
            continue
        prefill_s = max(SHORTEST_S, probe.first_token_s - probe.sent_s)
        terms = *prefill_terms(_hit_tokens(probe), probe.prompt_tokens), probe.prompt_tokens
        prefills.add(terms, prefill_s, prefill_s**-2)
        if probe.output_tokens > 1:
            step_s = max(SHORTEST_S, (probe.done_s - probe.first_token_s) / (probe.output_tokens - 1))
            steps.add((1.0, probe.prompt_tokens + probe.output_tokens / 2), step_s, step_s**-2)
    (token_s, square_s, base_s, context_s), (decode_base_s, decode_context_s) = prefills.weights, steps.weights
    return Costs(
        prefill_base_s=base_s,
        prefill_token_s=token_s,
        prefill_square_s=square_s,
        prefill_context_s=context_s,
        decode_base_s=decode_base_s,
        decode_context_s=decode_context_s,
        probed_tokens=max(probe.prompt_tokens for probe in probes),
    )


def _hit_tokens(probe: TurnRecord) -> int:
    if probe.cached_tokens is None or probe.served_prompt_tokens is None:
        return probe.reusable_tokens
    # The server's counts include its chat template, so only their difference carries over.
    return max(0, probe.prompt_tokens - (probe.served_prompt_tokens - probe.cached_tokens))

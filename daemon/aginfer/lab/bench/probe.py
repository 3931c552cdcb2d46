"""Measures an idle server with one prompt that doubles in size."""

import time
from collections.abc import Sequence

from aginfer.lab.bench.client import ChatClient, ServerError
from aginfer.lab.bench.prompts import words
from aginfer.lab.bench.records import TurnRecord
from aginfer.scheduler.costs import SHORTEST_S, Costs, Fit, prefill_terms

FIRST_TOKENS = 64
STEP_TOKENS = 32
DECODE_TOKENS = 48


async def probe_idle_costs(client: ChatClient, salt: str, peak_tokens: int, budget_s: float) -> Costs:
    """Each size extends the last, so all of them together cost one miss at the largest."""

    async def call(seed: str, prompt_tokens: int, reusable_tokens: int, output_tokens: int) -> TurnRecord:
        prompt = words(f"{salt}/{seed}", prompt_tokens)
        record = TurnRecord(
            program=seed,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            reusable_tokens=reusable_tokens,
            sent_s=time.monotonic(),
        )
        await client.send(prompt, None, record, time.monotonic)
        if record.error is not None:
            raise ServerError(f"A probe of {prompt_tokens:,} tokens failed before the run: {record.error}")
        return record

    # A fresh engine compiles kernels on its first miss, hit and decode.
    await call("wake", FIRST_TOKENS, 0, 2)
    await call("wake", FIRST_TOKENS + STEP_TOKENS, FIRST_TOKENS, 2)

    deadline_s = time.monotonic() + budget_s
    probes: list[TurnRecord] = []
    sent_tokens, size_tokens = 0, FIRST_TOKENS
    while True:
        started_s = time.monotonic()
        probes.append(await call("probe", size_tokens, sent_tokens, 1))
        grown_s = time.monotonic()
        sent_tokens = size_tokens + STEP_TOKENS
        probes.append(await call("probe", sent_tokens, size_tokens, DECODE_TOKENS))
        now_s = time.monotonic()
        size_tokens = min(2 * size_tokens, peak_tokens - STEP_TOKENS)
        # Twice the tokens take at most four times as long.
        if size_tokens <= sent_tokens or now_s + 4 * (grown_s - started_s) + (now_s - grown_s) > deadline_s:
            return fit_costs(probes)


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

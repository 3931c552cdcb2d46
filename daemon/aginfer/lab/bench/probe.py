"""Measures an idle server with one prompt that doubles in size."""

import time

from aginfer.lab.bench.client import ChatClient, ServerError
from aginfer.lab.bench.costs import IdleCosts, fit_costs
from aginfer.lab.bench.prompts import words
from aginfer.lab.bench.records import TurnRecord

FIRST_TOKENS = 64
STEP_TOKENS = 32
DECODE_TOKENS = 48


async def probe_idle_costs(client: ChatClient, salt: str, peak_tokens: int, budget_s: float) -> IdleCosts:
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

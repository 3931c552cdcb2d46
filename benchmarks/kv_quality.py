"""What each lossy codec costs in accuracy, beside FP8 KV, on a real model in the real engine.

A prompt is Python's own source with facts planted in it. It is computed, sent to DRAM and loaded back. Then the source
that follows it is scored, and each fact is asked for. The first arm is plain, and the others are compared with it.
"""

import argparse
import asyncio
import importlib
import inspect
import os
import random
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from transformers import AutoTokenizer

from aginfer.cli.launch.engine import DEFAULT_MODEL
from harness.engines import NO_DISK, own_engine
from harness.round_trip import DOWN

MODULES = "argparse", "tarfile", "difflib", "pickle"
NAMES = ["walrus", "falcon", "maple", "harbor", "violin", "comet", "ginger", "tunnel"]
PAGE, SCORED_TOKENS = 64, 256
FP8 = "--kv-cache-dtype", "fp8_e4m3"
ARMS = {
    # The codec, further flags, and the planes that are rotated before they are coded.
    "plain": ("none", (), ""),
    "FP8": ("none", FP8, ""),
    "q8": ("q8", (), ""),
    "q6": ("q6", (), ""),
    "q4": ("q4", (), ""),
    "q4 over FP8": ("q4", FP8, ""),
    "q4, values rotated": ("q4", (), "values"),
    "q4, both rotated": ("q4", (), "keys values"),
}


class Document:
    def __init__(self, module: str, tokenizer, tokens: int) -> None:
        rng, encode = random.Random(module), tokenizer.encode
        source = encode(inspect.getsource(importlib.import_module(module)))
        self.prompt, self.questions, stretch = [], [], tokens // (len(NAMES) + 1)
        for index, name in enumerate(rng.sample(NAMES, len(NAMES))):
            question, answer = encode(f"\n# The {name} code is"), encode(f" {rng.randrange(10**5, 10**6)}")
            self.prompt += [*source[index * stretch : (index + 1) * stretch], *question, *answer, *encode(".\n")]
            self.questions.append((question, answer))
        rest = source[len(NAMES) * stretch :]
        missing = tokens - len(self.prompt)
        self.prompt, self.sequel = self.prompt + rest[:missing], rest[missing : missing + SCORED_TOKENS + 1]


@dataclass
class Scores:
    logprobs: list[float] = field(default_factory=list)
    top_tokens: list[int] = field(default_factory=list)
    recalled: list[bool] = field(default_factory=list)
    fact_logprobs: list[float] = field(default_factory=list)


async def score(engine, prompt: list[int], lead: list[int], text: list[int]) -> tuple[list[float], list[int]]:
    """The logprob of each token of `text`, and the likeliest token in its place."""
    body = {"input_ids": prompt + lead + text, "sampling_params": {"max_new_tokens": 0}, "return_logprob": True}
    body |= {"logprob_start_len": len(prompt + lead) - 1, "top_logprobs_num": 1}
    meta = (await engine.call("POST", "/generate", body))["meta_info"]
    assert meta["cached_tokens"] == len(prompt), "the prompt was computed again"
    return [each[0] for each in meta["input_token_logprobs"][1:]], [top[0][1] for top in meta["input_top_logprobs"][1:]]


async def run_arm(name: str, model: str, documents: list[Document]) -> Scores:
    (codec, flags, rotated), scores = ARMS[name], Scores()
    flags += "--page-size", PAGE, "--max-total-tokens", 2 * len(documents[0].prompt)
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("rotated")), os.environ.get("PYTHONPATH")]))
    with own_engine(*flags, model=model, codec=codec, env=NO_DISK | {"ROTATED": rotated, "PYTHONPATH": path}) as own:
        for document in documents:
            async with own.client() as engine:
                engine.timeout = 900
                await engine.turn("p", document.prompt + document.sequel[:1], 1)
                await engine.move("p", *DOWN)
                logprobs, top_tokens = await score(engine, document.prompt, document.sequel[:1], document.sequel[1:])
                scores.logprobs += logprobs
                scores.top_tokens += top_tokens
                for question, answer in document.questions:
                    logprobs, top_tokens = await score(engine, document.prompt, question, answer)
                    scores.recalled.append(top_tokens == answer)
                    scores.fact_logprobs.append(sum(logprobs))
    return scores


def row(name: str, scores: Scores, exact: Scores) -> str:
    def error(mine: list[float], theirs: list[float]) -> str:
        return f"{statistics.fmean(abs(a - b) for a, b in zip(mine, theirs, strict=True)):.4f}"

    same = statistics.fmean(a == b for a, b in zip(scores.top_tokens, exact.top_tokens, strict=True))
    recalled = f"{sum(scores.recalled)} of {len(scores.recalled)}"
    errors = error(scores.logprobs, exact.logprobs), error(scores.fact_logprobs, exact.fact_logprobs)
    return f"| {name} | {errors[0]} | {same:.1%} | {recalled} | {errors[1]} |"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--pages", type=int, default=32, help="the length of a prompt")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    documents = [Document(module, tokenizer, options.pages * PAGE) for module in MODULES]
    print("| KV | Error in a token's logprob | Same top token | Facts recalled | Error in a fact's logprob |")
    results = {}
    for name in ARMS:
        results[name] = await run_arm(name, options.model, documents)
        print(row(name, results[name], results["plain"]), flush=True)


if __name__ == "__main__":
    asyncio.run(main())

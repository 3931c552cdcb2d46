"""A seeded stand-in for a recording: programs that start from one system prompt and grow a little each turn."""

import random

from aginfer.lab.traces.model import Program, Trace, Turn

NAME = "synthetic"
BLOCK_TOKENS = 16
PROGRAMS = 200
TOOL_GAPS_S = {"read": 0.2, "edit": 0.4, "shell": 1.5}
USER_GAP_S = 4.0
USER_SHARE = 0.1


def synthetic_trace(seed: int, start_tokens: int, mean_turns: int) -> Trace:
    rng = random.Random(f"synthetic/{seed}")
    programs = (_program(f"{NAME}-{index}", rng, start_tokens, mean_turns) for index in range(PROGRAMS))
    return Trace(NAME, BLOCK_TOKENS, tuple(programs))


def _program(name: str, rng: random.Random, start_tokens: int, mean_turns: int) -> Program:
    def about(size: float) -> int:
        return max(1, round(size * rng.uniform(0.5, 1.5)))

    system_blocks = start_tokens // 4 // BLOCK_TOKENS
    prompt_tokens, gap_s = about(start_tokens), 0.0
    turns = []
    for _ in range(about(mean_turns)):
        output_tokens = about(min(start_tokens / 32, 200))
        tool = None if rng.random() < USER_SHARE else rng.choice(list(TOOL_GAPS_S))
        blocks = range(prompt_tokens // BLOCK_TOKENS)
        stop = "tool_use" if tool else "end_turn"
        turns.append(Turn(prompt_tokens, output_tokens, (blocks,) if blocks else (), gap_s, stop, tool, system_blocks))
        prompt_tokens += output_tokens + about(min(start_tokens / 8, 1000))
        gap_s = (TOOL_GAPS_S[tool] if tool else USER_GAP_S) * rng.lognormvariate(0, 0.7)
    return Program(name, tuple(turns))

"""The built-in workload: seeded programs with the sizes and pauses of coding agents.

The distributions were chosen to come near the Claude Code sessions of kv-cache-tester, by Callan Fox of WEKA.
"""

import math
import random

from aginfer.lab.traces.model import Program, Trace, Turn

_NAME = "synthetic coding agents"
_BLOCK_TOKENS = 64
_PROGRAMS = 200
FULL_TOKENS = 160_000
"""An agent compacts its history at this size."""
_SYSTEM_TOKENS = 12_000

# Each is the median and the sigma of a log-normal distribution.
_TURNS = 60, 0.8
_TASK_TOKENS = 14_000, 0.8
_RESULT_TOKENS = 500, 1.6
_REPLY_TOKENS = 260, 1.0
_TOOL_GAP_S = 1.5, 3.0
_USER_GAP_S = 160.0, 1.5
_USER_SHARE = 0.05


def coding_agents(context_tokens: int) -> Trace:
    """Where contexts must be shorter than an agent's, all its sizes shrink alike."""
    rng, scale = random.Random(_NAME), min(1.0, context_tokens / FULL_TOKENS)
    return Trace(_NAME, _BLOCK_TOKENS, tuple(_program(str(number), rng, scale) for number in range(_PROGRAMS)))


def _program(name: str, rng: random.Random, scale: float) -> Program:
    def draw(median: float, sigma: float) -> float:
        return median * rng.lognormvariate(0, sigma)

    def tokens(median: float, sigma: float) -> int:
        return math.ceil(scale * min(draw(median, sigma), FULL_TOKENS / 3))

    system = range(int(scale * _SYSTEM_TOKENS) // _BLOCK_TOKENS)
    first_block, history_tokens, gap_s = len(system), tokens(*_TASK_TOKENS), 0.0
    turns = []
    for _ in range(math.ceil(draw(*_TURNS))):
        output_tokens = tokens(*_REPLY_TOKENS)
        if len(system) * _BLOCK_TOKENS + history_tokens + output_tokens >= scale * FULL_TOKENS:
            first_block, history_tokens = first_block + history_tokens, tokens(*_TASK_TOKENS)
        blocks = system, range(first_block, first_block + history_tokens // _BLOCK_TOKENS)
        prompt_tokens, asks_user = len(system) * _BLOCK_TOKENS + history_tokens, rng.random() < _USER_SHARE
        stop = "end_turn" if asks_user else "tool_use"
        turns.append(Turn(prompt_tokens, output_tokens, tuple(filter(None, blocks)), gap_s, stop, None, len(system)))
        history_tokens += output_tokens + tokens(*_RESULT_TOKENS)
        gap_s = draw(*(_USER_GAP_S if asks_user else _TOOL_GAP_S))
    return Program(name, tuple(turns))

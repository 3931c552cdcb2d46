"""What a turn takes on an idle engine: the yardstick for slowdown."""

from collections.abc import Sequence
from itertools import combinations
from typing import Annotated

from msgspec import Meta, Struct

from aginfer.lab.bench.records import TurnRecord

Seconds = Annotated[float, Meta(ge=0)]
_FLOOR_S = 1e-4  # Keeps a reading of zero from getting infinite weight, and a slowdown from dividing by zero.


class IdleCosts(Struct, frozen=True, kw_only=True):
    prefill_base_s: Seconds
    prefill_token_s: Seconds
    prefill_square_s: Seconds
    prefill_context_s: Seconds = 0.0
    """Paid for every prompt token, cached or not: the server still has to parse and tokenize it."""
    decode_base_s: Seconds
    decode_context_s: Seconds
    probed_tokens: int | None = None
    """The largest prompt measured. Beyond it, the model extrapolates."""

    def prefill_s(self, prompt_tokens: int, cached_tokens: int) -> float:
        weights = (self.prefill_base_s, self.prefill_token_s, self.prefill_square_s, self.prefill_context_s)
        return _dot(weights, _prefill_terms(prompt_tokens, cached_tokens))

    def turn_s(self, prompt_tokens: int, cached_tokens: int, output_tokens: int) -> float:
        step_s = self.decode_base_s + self.decode_context_s * (prompt_tokens + output_tokens / 2)
        return max(_FLOOR_S, self.prefill_s(prompt_tokens, cached_tokens) + max(0, output_tokens - 1) * step_s)


def fit_costs(probes: Sequence[TurnRecord]) -> IdleCosts:
    """Fits finished turns that ran alone."""
    prefills: list[tuple[Sequence[float], float]] = []
    steps: list[tuple[Sequence[float], float]] = []
    for probe in probes:
        if probe.first_token_s is None or probe.done_s is None:
            continue
        prefills.append((_prefill_terms(probe.prompt_tokens, _hit_tokens(probe)), probe.first_token_s - probe.sent_s))
        if probe.output_tokens > 1:
            step_s = (probe.done_s - probe.first_token_s) / (probe.output_tokens - 1)
            steps.append(((1.0, probe.prompt_tokens + probe.output_tokens / 2), step_s))
    base, token, square, context = _fit(prefills, 4)
    decode_base, decode_context = _fit(steps, 2)
    return IdleCosts(
        prefill_base_s=base,
        prefill_token_s=token,
        prefill_square_s=square,
        prefill_context_s=context,
        decode_base_s=decode_base,
        decode_context_s=decode_context,
        probed_tokens=max(probe.prompt_tokens for probe in probes),
    )


def _hit_tokens(probe: TurnRecord) -> int:
    if probe.cached_tokens is None or probe.served_prompt_tokens is None:
        return probe.reusable_tokens
    # The server's counts include its chat template, so only their difference carries over.
    return max(0, probe.prompt_tokens - (probe.served_prompt_tokens - probe.cached_tokens))


def _prefill_terms(prompt_tokens: int, cached_tokens: int) -> tuple[float, ...]:
    return 1.0, prompt_tokens - cached_tokens, prompt_tokens**2 - cached_tokens**2, prompt_tokens


def _fit(samples: Sequence[tuple[Sequence[float], float]], width: int) -> list[float]:
    """Least squares on relative error, with no negative weight. There are few enough terms to try every subset."""
    rows = [[term / max(time_s, _FLOOR_S) for term in terms] for terms, time_s in samples]
    best, best_error = [0.0] * width, float(len(rows))
    for size in range(1, min(width, len(rows)) + 1):
        for used in combinations(range(width), size):
            solution = _project([[row[term] for row in rows] for term in used])
            if solution is None or min(solution) < 0:
                continue
            weights = [solution[used.index(term)] if term in used else 0.0 for term in range(width)]
            error = sum((_dot(weights, row) - 1) ** 2 for row in rows)
            if error < best_error:
                best, best_error = weights, error
    return best


def _project(columns: list[list[float]]) -> list[float] | None:
    """The weights that bring the columns' sum closest to all ones, or None if the columns are not independent."""
    system = [[*(_dot(column, other) for other in columns), sum(column)] for column in columns]
    for index, column in enumerate(columns):
        pivot = system[index][index]
        if pivot <= 1e-10 * _dot(column, column):
            return None
        unit = [value / pivot for value in system[index]]
        system = [[value - row[index] * share for value, share in zip(row, unit, strict=True)] for row in system]
        system[index] = unit
    return [row[-1] for row in system]


def _dot(left: Sequence[float], right: Sequence[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))

"""Turns the records of a run into its figures."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.result import GroupSummary, Slowdown, Summary
from aginfer.lab.bench.settings import Settings, Window
from aginfer.scheduler.costs import Costs

LONG_WAIT_S = 60.0


def score_run(records: Sequence[TurnRecord], settings: Settings, window: Window, idle: Costs | None) -> Summary:
    """The whole run's figures, with those of its groups and intervals if it has any."""
    summary = score(records, window, idle)
    if interval_s := settings.interval_s:
        tokens = [0] * int(summary.window_s // interval_s)
        for record in _finished(records, window):
            if (index := int((_or_never(record.done_s) - window.start_s) // interval_s)) < len(tokens):
                tokens[index] += record.output_tokens
        summary.output_tokens_per_s_by_interval = [count / interval_s for count in tokens]
    first_slot, total_s = 0, _gpu_s(records, window, idle)
    for group in settings.groups if settings.group else ():
        slots, first_slot = range(first_slot, first_slot + group.programs), first_slot + group.programs
        own = [record for record in records if record.slot in slots]
        share = _gpu_s(own, window, idle) / total_s if total_s else None
        summary.groups.append(GroupSummary(str(group), share, score(own, window, idle)))
    return summary


def score(records: Sequence[TurnRecord], window: Window, idle: Costs | None = None) -> Summary:
    """Scores every turn that was open at some time in the window. Failures count from the start of the run.

    A window with no end is a job's, and ends with the last thing that happened.
    """
    is_job = window.end_s == math.inf
    done_s = _slots_done_s(records) if is_job else []
    if is_job:
        window = Window(window.start_s, max(map(_last_seen_s, records), default=0.0) or math.ulp(window.start_s))
    end_s = window.end_s
    sent = [record for record in records if is_job or record.sent_s < end_s]
    failures = Counter(record.error for record in sent if record.error is not None)
    turns = [record for record in sent if record.error is None and _closed_s(record) >= window.start_s]
    finished = _finished(turns, window)
    waits_s = sorted(
        min(_or_never(record.first_token_s), _closed_s(record), end_s) - record.sent_s
        for record in turns
        if _or_never(record.first_token_s) >= window.start_s
    )
    begun = [record for record in turns if _or_never(record.first_token_s) <= end_s]
    paces = sorted(_paces(sent, window, idle, is_job)) if idle else []
    programs = _program_slowdowns(turns, end_s, idle) if idle else []
    per_token_s = sorted(_age_s(record, end_s) / record.output_tokens for record in turns)
    cuts = [math.ceil(len(programs) * quarter / 4) for quarter in range(5)]
    window_s = end_s - window.start_s
    return Summary(
        window_s=window_s,
        turns=len(finished),
        turns_per_min=len(finished) * 60 / window_s,
        output_tokens_per_s=sum(record.output_tokens for record in finished) / window_s,
        new_prompt_tokens_per_s=sum(record.prompt_tokens - record.reusable_tokens for record in finished) / window_s,
        pace_mean=fmean(paces) if paces else None,
        pace_p10=percentile(paces, 10) if paces else None,
        hit_rate=_hit_rate(finished),
        wait_p50_s=percentile(waits_s, 50) if waits_s else None,
        wait_p90_s=percentile(waits_s, 90) if waits_s else None,
        wait_max_s=max(waits_s, default=None),
        waits_over_60_s=sum(wait_s > LONG_WAIT_S for wait_s in waits_s),
        still_waiting=sum(min(_or_never(record.first_token_s), _closed_s(record)) > end_s for record in turns),
        turn_max_s=max((_age_s(record, end_s) for record in turns), default=None),
        stall_max_s=max((_stall_s(record, end_s) for record in begun), default=None),
        failed_requests=failures.total(),
        failures=dict(failures.most_common()),
        slowdown=_slowdown(programs),
        slowdown_by_quartile=[_slowdown(programs[cuts[quarter] : cuts[quarter + 1]]) for quarter in range(4)],
        time_per_output_token_p90_s=percentile(per_token_s, 90) if per_token_s else None,
        job_done_s=max(done_s, default=None),
        job_mean_done_s=fmean(done_s) if done_s else None,
    )


def percentile(ascending: Sequence[float], percent: int) -> float:
    """By nearest rank, so the result is a value that occurred."""
    return ascending[max(0, math.ceil(len(ascending) * percent / 100) - 1)]


def _or_never(time_s: float | None) -> float:
    return math.inf if time_s is None else time_s


def _closed_s(record: TurnRecord) -> float:
    return min(_or_never(record.done_s), _or_never(record.left_s))


def _last_seen_s(record: TurnRecord) -> float:
    return record.done_s or record.last_token_s or record.sent_s


def _slots_done_s(records: Sequence[TurnRecord]) -> list[float]:
    """When each slot of a job ended. It is empty unless every turn was served, since to fail is quicker."""
    done_s: defaultdict[int | str, float] = defaultdict(float)
    for record in records:
        if record.done_s is None or record.error is not None:
            return []
        slot = record.program if record.slot is None else record.slot
        done_s[slot] = max(done_s[slot], record.done_s)
    return list(done_s.values())


def _finished(records: Sequence[TurnRecord], window: Window) -> list[TurnRecord]:
    served = (record for record in records if record.error is None and record.left_s is None)
    return [record for record in served if window.start_s <= _or_never(record.done_s) <= window.end_s]


def _age_s(record: TurnRecord, end_s: float) -> float:
    return min(_closed_s(record), end_s) - record.sent_s


def _stall_s(record: TurnRecord, end_s: float) -> float:
    if _closed_s(record) == math.inf and record.last_token_s is not None:
        return max(record.stall_s, end_s - record.last_token_s)
    return record.stall_s


def _paces(records: Sequence[TurnRecord], window: Window, idle: Costs, is_job: bool) -> list[float]:
    """For each slot, what its finished turns and their gaps would take on an idle engine, over the time that it had.

    That is the window's length, or in a job the time from its first turn to its last.
    """
    by_slot: defaultdict[int, list[TurnRecord]] = defaultdict(list)
    for record in records:
        if record.slot is not None:
            by_slot[record.slot].append(record)
    paces = []
    for own in by_slot.values():
        alone_s = sum(
            record.gap_s + idle.turn_s(record.prompt_tokens, record.reusable_tokens, record.output_tokens)
            for record in _finished(own, window)
        )
        span = window
        if is_job:
            span = Window(min(record.sent_s for record in own), min(max(map(_closed_s, own)), window.end_s))
        paces.append(alone_s and alone_s / (span.end_s - span.start_s))
    return paces


def _gpu_s(records: Sequence[TurnRecord], window: Window, idle: Costs | None) -> float:
    """The finished turns' prefills, and the part of their decoding that a batch cannot share."""
    if idle is None:
        return 0.0
    return sum(
        idle.first_token_s(record.prompt_tokens, min(record.cached_tokens or 0, record.prompt_tokens))
        + idle.decode_context_s * record.prompt_tokens * record.output_tokens
        for record in _finished(records, window)
    )


def _hit_rate(finished: Sequence[TurnRecord]) -> float | None:
    # Some servers leave the count out when it is zero, so it is unknown only if no turn has it.
    if all(record.cached_tokens is None for record in finished):
        return None
    cached_tokens = sum(record.cached_tokens or 0 for record in finished)
    return cached_tokens / sum(record.served_prompt_tokens or record.prompt_tokens for record in finished)


def _program_slowdowns(turns: Sequence[TurnRecord], end_s: float, idle: Costs) -> list[tuple[int, float]]:
    """Each program's largest prompt and its slowdown, smallest program first."""
    by_program: defaultdict[str, list[TurnRecord]] = defaultdict(list)
    for record in turns:
        by_program[record.program].append(record)
    programs = []
    for records in by_program.values():
        taken_s = alone_s = 0.0
        for record in records:
            turn_s = idle.turn_s(record.prompt_tokens, record.reusable_tokens, record.output_tokens)
            alone_s += turn_s
            # A turn cut off by the end would take at least its idle time; its age alone could pass for a speed-up.
            taken_s += max(_age_s(record, end_s), turn_s if _or_never(record.done_s) > end_s else 0.0)
        programs.append((max(record.prompt_tokens for record in records), taken_s / alone_s))
    return sorted(programs, key=lambda program: program[0])


def _slowdown(programs: Sequence[tuple[int, float]]) -> Slowdown | None:
    if not programs:
        return None
    ratios = sorted(ratio for _, ratio in programs)
    return Slowdown(
        len(programs), programs[0][0], programs[-1][0], percentile(ratios, 50), percentile(ratios, 95), ratios[-1]
    )

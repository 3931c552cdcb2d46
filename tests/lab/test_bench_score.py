import msgspec
import pytest

from aginfer.lab.bench.probe import fit_costs
from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.score import score, score_run
from aginfer.lab.bench.settings import Group, Settings, Window
from aginfer.scheduler.costs import Costs

WINDOW = Window(100, 160)
ONE_SECOND = Costs(prefill_base_s=1, prefill_token_s=0, prefill_square_s=0, decode_base_s=0, decode_context_s=0)


def turn(sent_s, first_token_s=None, done_s=None, **fields):
    fields = {"program": "p", "prompt_tokens": 100, "output_tokens": 30} | fields
    return TurnRecord(sent_s=sent_s, first_token_s=first_token_s, done_s=done_s, **fields)


def test_throughput_and_hits_count_turns_that_finish_in_the_window():
    summary = score(
        [
            turn(1, 2, 3, cached_tokens=100),
            turn(90, 91, 101, cached_tokens=90, served_prompt_tokens=200),
            turn(110, 111, 112),
            turn(150, 151, 170, cached_tokens=100),
        ],
        WINDOW,
    )
    assert (summary.turns_per_min, summary.output_tokens_per_s, summary.hit_rate) == (2, 1, 0.3)


def test_waits_that_cross_either_edge_count():
    summary = score([turn(0, 90, 101), turn(30, 105, 106), turn(120, 121, 122), turn(10), turn(150, 400, 401)], WINDOW)
    assert (summary.wait_p50_s, summary.wait_p90_s, summary.wait_max_s) == (10, 150, 150)
    assert (summary.waits_over_60_s, summary.still_waiting, summary.turn_max_s) == (2, 2, 150)


def test_stall_counts_closed_and_open_silences():
    record = turn(100)
    for now_s in 110, 111, 118, 119:
        record.note_token(now_s)
    assert score([record], WINDOW).stall_max_s == 41
    record.done_s = 119
    assert score([record], WINDOW).stall_max_s == 7


def test_failures_count_by_cause_and_flatter_nothing():
    failed = [turn(1, None, 2, error="a"), turn(110, None, 110, error="b"), turn(111, 111, 112, error="b")]
    summary = score([*failed, turn(120, 125, 126)], WINDOW)
    assert (summary.failed_requests, summary.failures) == (3, {"b": 2, "a": 1})
    assert (summary.turns, summary.wait_p50_s, summary.hit_rate) == (1, 5, None)


def test_empty_run_has_no_figures():
    summary = score([], WINDOW, ONE_SECOND)
    assert (summary.turns_per_min, summary.wait_max_s, summary.slowdown) == (0, None, None)


def test_slowdown_shows_a_starved_program_in_its_quartile():
    records = [
        turn(20, program="starved", prompt_tokens=4000),
        turn(100, 101, 102, program="small", prompt_tokens=10),
        turn(110, 111, 114, program="small", prompt_tokens=20),
        turn(159.9, program="just sent", prompt_tokens=200),
        turn(120, 121, 125, program="middle", prompt_tokens=300),
    ]
    summary = score(records, WINDOW, ONE_SECOND)
    quartiles = [(group.max_context_tokens, group.worst) for group in summary.slowdown_by_quartile]
    assert quartiles == [(20, 3), (200, 1), (300, 5), (4000, 140)]
    assert (summary.slowdown.programs, summary.slowdown.p50, summary.slowdown.p95) == (4, 3, 140)


def test_fit_recovers_the_costs_behind_its_probes():
    true = Costs(
        prefill_base_s=0.02,
        prefill_token_s=2e-5,
        prefill_square_s=1.5e-9,
        prefill_context_s=2e-6,
        decode_base_s=0.005,
        decode_context_s=2e-8,
        probed_tokens=32_800,
    )
    probes = [
        turn(0, true.first_token_s(n, c), true.turn_s(n, c, out), prompt_tokens=n, reusable_tokens=c, output_tokens=out)
        for size in (2**power for power in range(6, 16))
        for n, c, out in ((size, size // 2, 1), (size + 32, size, 12))
    ]
    assert msgspec.structs.astuple(fit_costs(probes)) == pytest.approx(msgspec.structs.astuple(true), rel=1e-4)


def test_fit_of_noise_never_makes_larger_prompts_cheaper():
    costs = fit_costs([turn(0, 1 / size, 2 / size, prompt_tokens=size) for size in (64, 128, 256)])
    assert costs.turn_s(100_000, 0, 10) >= costs.turn_s(64, 0, 10) > 0


def test_new_tokens_leave_out_what_a_perfect_cache_would_have_had():
    records = [turn(110, 111, 112, prompt_tokens=700, reusable_tokens=100, cached_tokens=0), turn(120)]
    assert score(records, WINDOW).new_prompt_tokens_per_s == 10


def test_pace_counts_turns_and_gaps_by_slot_and_shows_a_starved_one():
    served = [turn(sent_s, sent_s + 1, sent_s + 5, slot=0, gap_s=9) for sent_s in (100, 120, 140)]
    summary = score([*served, turn(0, slot=1)], WINDOW, ONE_SECOND)
    assert (summary.pace_mean, summary.pace_p10) == (0.25, 0)


def test_groups_and_intervals_have_their_own_figures():
    settings = Settings(programs=2, group=(Group(programs=1, key="small"),), interval_s=30)
    records = [turn(100, 101, 102, slot=0), turn(100, 102, 103, slot=1), turn(100, 101, 104, slot=1)]
    summary = score_run([*records, turn(100, 140, 141, slot=2)], settings, WINDOW, ONE_SECOND)
    assert summary.output_tokens_per_s_by_interval == [3, 1]
    groups = [(group.group, group.gpu_share, group.summary.wait_max_s) for group in summary.groups]
    assert groups == [("2", 0.75, 2), ("1,key=small", 0.25, 40)]


def test_a_client_that_left_waited_only_until_then():
    summary = score([turn(100, left_s=110)], WINDOW)
    assert (summary.turns, summary.wait_max_s, summary.still_waiting) == (0, 10, 0)


def score_job(records, idle=None, **settings):
    settings = Settings(job_s=1, **settings)
    return score_run(records, settings, settings.window, idle)


def test_a_job_ends_with_its_last_slot():
    records = [turn(0, 1, 2, slot=0), turn(3, 4, 10, slot=0, gap_s=1), turn(5, 29, 30, slot=1)]
    summary = score_job(records, ONE_SECOND, programs=1, group=(Group(programs=1),), interval_s=15)
    assert (summary.job_done_s, summary.job_mean_done_s, summary.window_s) == (30, 20, 30)
    assert (summary.output_tokens_per_s, summary.wait_max_s, summary.pace_p10) == (3, 24, 1 / 25)
    assert [group.summary.job_done_s for group in summary.groups] == [10, 30]


def test_each_request_of_an_open_loop_is_a_slot_of_its_job():
    summary = score_job([turn(0, 1, 8, program="r0"), turn(1, 2, 4, program="r1")])
    assert (summary.job_done_s, summary.job_mean_done_s) == (8, 6)


@pytest.mark.parametrize("spoiled", [turn(9, None, 9, error="refused"), turn(9), turn(3, 4)])
def test_a_job_with_a_turn_that_was_not_served_is_not_done(spoiled):
    summary = score_job([turn(0, 1, 2), spoiled])
    assert (summary.job_done_s, summary.job_mean_done_s, summary.turns) == (None, None, 1)
    assert summary.failed_requests == (spoiled.error is not None)


def test_a_window_is_no_job():
    assert score([turn(110, 111, 112)], WINDOW).job_done_s is None


def test_time_for_each_output_token_includes_the_wait_and_turns_that_are_still_open():
    served = [turn(100, 102, 103)] * 8
    assert score([*served, turn(100, 101, 106), turn(10)], WINDOW).time_per_output_token_p90_s == 0.2
    assert score([*served, turn(10), turn(10)], WINDOW).time_per_output_token_p90_s == 5

from itertools import islice, pairwise

import pytest

from aginfer.lab.bench.prompts import WORDS, PromptBuilder
from aginfer.lab.bench.settings import STANDARD, SYNTHETIC, Group, Settings
from aginfer.lab.bench.workload import Instance, Workload
from aginfer.lab.traces.model import Program, Subagent, Trace, TraceError, Turn, to_runs
from aginfer.lab.traces.synthetic import synthetic_trace


def growing(name, turns, gap_s=10.0, **fields):
    return Program(name, tuple(Turn(64 * n + 8, 40, (range(n),), gap_s) for n in range(1, turns + 1)), **fields)


def workload(*programs, open_loop=False, **settings):
    return Workload(Trace("test", 64, programs, open_loop), Settings(**settings))


def instance(program, settings=STANDARD, **fields):
    return Instance("id", program, settings, block_tokens=16, block_offset=1000, **fields)


def draws(slot):
    return [(drawn.id, drawn.program.name, drawn.first_turn) for drawn in islice(slot.instances, 5)]


def test_draws_depend_on_seed_and_slot_only():
    programs = [growing(str(n), n) for n in range(1, 20)]
    forwards = [draws(slot) for slot in workload(*programs).slots()]
    backwards = [draws(slot) for slot in reversed(workload(*programs, programs=8).slots())]
    assert backwards[::-1] == forwards[:8]
    assert [draws(slot) for slot in workload(*programs, seed=1).slots()] != forwards


def test_slots_start_over_the_ramp():
    assert [slot.start_s for slot in workload(growing("a", 1), programs=3).slots()] == [0, 10, 20]


def test_first_draw_is_by_length_and_later_ones_are_even():
    slots = workload(growing("short", 1), growing("long", 19), programs=400).slots()
    firsts = [next(slot.instances) for slot in slots]
    seconds = [next(slot.instances) for slot in slots]
    assert sum(drawn.program.name == "long" for drawn in firsts) > 360
    assert {drawn.first_turn for drawn in firsts} == set(range(19))
    assert 160 < sum(drawn.program.name == "long" for drawn in seconds) < 240
    assert {drawn.first_turn for drawn in seconds} == {0}


def test_context_limit_counts_output_and_keeps_the_halves():
    programs = [growing(name, turns) for name, turns in zip("abcd", (2, 1, 1, 1), strict=True)]
    for half, names in ("all", "bcd"), ("even", "c"), ("odd", "bd"):
        kept = workload(*programs, half=half, max_context_tokens=136 + 40).programs
        assert "".join(program.name for program in kept) == names


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"token_divisor": 3}, "must divide the 64"),
        ({"half": "odd"}, "no program is left"),
        ({"open_loop": True}, "within the warm-up"),
    ],
)
def test_impossible_workload_is_refused(settings, message):
    with pytest.raises(TraceError, match=message):
        workload(growing("a", 1), **settings)


def test_turns_are_scaled_and_a_joined_program_starts_cold():
    turns = instance(growing("a", 3, gap_s=900), first_turn=1).turns()
    assert [(t.index, t.gap_s, t.prompt_tokens, t.output_tokens, t.reusable_tokens) for t in turns] == [
        (1, 0, 34, 10, 0),
        (2, 60, 50, 10, 32),
    ]


def test_a_return_to_an_earlier_branch_is_reusable():
    paths = [1, 2, 3], [1, 7], [1, 2, 3, 4], [1, 2]
    program = Program("a", tuple(Turn(64 * len(path), 4, to_runs(path)) for path in paths))
    assert [turn.reusable_tokens // 16 for turn in instance(program).turns()] == [0, 1, 3, 2]


def test_instances_share_only_shared_blocks():
    program = Program("a", (Turn(192, 4, (range(3),), shared_blocks=1),))
    instances = [drawn for slot in workload(program, programs=3).slots() for drawn in islice(slot.instances, 3)]
    paths = [list(next(drawn.turns()).block_ids()) for drawn in instances]
    assert len({drawn.id for drawn in instances}) == 9
    assert {path[0] for path in paths} == {0}
    assert len({block for path in paths for block in path[1:]}) == 18


def test_replayed_subagents_take_their_time_out_of_the_gap():
    parent = growing("a", 2, gap_s=100, subagents=tuple(Subagent(growing("b", 1), 0, s) for s in (30, 80)))
    first, second = instance(parent).turns()
    assert (first.subagents, second.gap_s) == ((), 20)
    first, second = instance(parent, Settings(subagents=True)).turns()
    assert ([child.id for child in first.subagents], second.gap_s) == (["id-sub0", "id-sub1"], 4)


def test_open_loop_has_a_slot_for_each_arrival_in_the_run():
    requests = [growing("r", 1, start_s=start_s) for start_s in (1000, 1400, 2500)]
    slots = workload(*requests, open_loop=True).slots()
    assert [(slot.start_s, [drawn.anonymous for drawn in slot.instances]) for slot in slots] == [
        (0, [True]),
        (80, [True]),
    ]


def test_prompts_have_a_word_a_token_and_extend_each_other():
    drawn = instance(growing("a", 4))
    builder = PromptBuilder("salt", drawn)
    prompts = [builder.build(turn).split() for turn in drawn.turns()]
    assert [len(prompt) for prompt in prompts] == [18, 34, 50, 66]
    assert all(later[: len(earlier) - 2] == earlier[:-2] for earlier, later in pairwise(prompts))
    assert len({tuple(prompts[-1][start : start + 3]) for start in range(0, 64, 16)}) == 4
    assert len(set(WORDS)) == 256


def test_prompt_text_follows_the_salt():
    drawn = instance(growing("a", 1))
    one, same, other = (PromptBuilder(salt, drawn).build(next(drawn.turns())) for salt in "aab")
    assert one == same
    assert one.split()[:3] != other.split()[:3]


def test_default_synthetic_workload_fits_a_small_engine():
    trace = synthetic_trace(0, SYNTHETIC.synthetic_tokens, SYNTHETIC.synthetic_turns)
    assert 256 < Workload(trace, SYNTHETIC).peak_prompt_tokens < 1024


def job(slot):
    return [(drawn.id, turn.index) for drawn in slot.instances for turn in drawn.turns()]


def test_a_jobs_slot_stops_with_the_turn_that_passes_its_time():
    # A turn takes a second for its output, and each but a program's first has a gap of two.
    settings = {"nominal_output_tokens_per_s": 10, "nominal_prefill_tokens_per_s": 1e9, "job_s": 12.5}
    for slot in workload(growing("a", 3), **settings).slots():
        times_s = [turn.gap_s + 1 for drawn in slot.instances for turn in drawn.turns()]
        assert sum(times_s[:-1]) < 12.5 < sum(times_s)


def test_nominal_time_counts_new_tokens_and_not_repeated_ones():
    turns = instance(growing("a", 2)).turns()
    assert [turn.nominal_s for turn in turns] == pytest.approx([18 / 30_000 + 10 / 200, 2 + 18 / 30_000 + 10 / 200])


def test_a_job_is_the_start_of_the_endless_draws_at_any_scale_of_time():
    programs = [growing(str(n), n) for n in range(1, 20)]
    slower = {"time_divisor": 1, "nominal_prefill_tokens_per_s": 6000, "nominal_output_tokens_per_s": 40}
    jobs = [job(slot) for slot in workload(*programs, job_s=60).slots()]
    assert [job(slot) for slot in workload(*programs, job_s=300, **slower).slots()] == jobs
    for turns, slot in zip(jobs, workload(*programs).slots(), strict=True):
        endless = ((drawn.id, turn.index) for drawn in slot.instances for turn in drawn.turns())
        assert list(islice(endless, len(turns))) == turns


@pytest.mark.parametrize(
    ("job_s", "expected"), [(0.01, [[]]), (3, [[2, 3]]), (5, [[2, 4]]), (6.5, [[2, 4], []]), (9, [[2, 4], [], []])]
)
def test_subagents_spend_a_job_side_by_side(job_s, expected):
    parent = growing("a", 3, subagents=tuple(Subagent(growing("b", turns), 0, 0) for turns in (2, 4)))
    turns = instance(parent, Settings(subagents=True), budget_s=job_s).turns()
    assert [[len(list(child.turns())) for child in turn.subagents] for turn in turns] == expected


def test_an_open_loops_job_is_the_arrivals_within_it():
    requests = [growing("r", 1, start_s=start_s) for start_s in (0, 40, 60)]
    assert [job(slot) for slot in workload(*requests, open_loop=True, job_s=10).slots()] == [[("r0", 0)], [("r1", 0)]]


def test_a_group_may_join_a_job_late_but_not_leave_it():
    [_, late] = workload(growing("a", 2), programs=1, job_s=5, group=(Group(programs=1, from_s=50),)).slots()
    assert late.start_s == 50 and job(late)
    with pytest.raises(TraceError, match="does not apply to --job-s"):
        workload(growing("a", 2), job_s=5, group=(Group(programs=1, until_s=3),))

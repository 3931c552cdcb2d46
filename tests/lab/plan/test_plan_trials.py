"""The plan's trials of a load, and its search for the largest."""

import msgspec
import pytest

from aginfer.lab.plan import search
from aginfer.lab.plan.coding_agents import coding_agents
from aginfer.lab.plan.demand import demand_of, workload_of
from aginfer.lab.plan.trial import Arm, run_trial
from aginfer.lab.simulator.hardware import Hardware

GOAL = search.Goal(60, 20)


@pytest.fixture(scope="module")
def demand():
    return demand_of(workload_of(coding_agents(40_000), 40_000))


def slow(**sizes):
    """An engine that the loads here keep busy."""
    prefill = {"prefill_base_s": 0.02, "prefill_token_s": 2.05e-5, "prefill_square_s": 1.54e-9}
    decode = {"decode_base_s": 0.0055, "decode_context_s": 1.9e-8}
    return Hardware(**sizes, **prefill, **decode, prefill_context_s=0.7e-6, tokenize_token_s=1.5e-6)


def test_more_memory_carries_a_load_that_thrashes_without_it(demand):
    small, large = (run_trial(Arm("write-back", slow(dram_tokens=n)), demand, 40, 60) for n in (1, 2_000_000))
    assert small.late_share == 0 and large.agent_tokens_per_s > 2 * small.agent_tokens_per_s
    assert small.rebuild_share > 0.25 > 10 * large.rebuild_share


def test_a_turn_that_starves_makes_a_load_late(demand):
    trial = run_trial(Arm("tuned-stock", Hardware(dram_tokens=1)), demand, 200, 60)
    assert trial.late_share > 0.1 and trial.is_wait_unfinished


def test_a_slice_has_the_output_and_the_speed_of_the_whole(demand, monkeypatch):
    arm = Arm("write-back", slow(hbm_tokens=1_000_000, dram_tokens=3_000_000))
    sliced = run_trial(arm, demand, 120, 60)
    monkeypatch.setattr("aginfer.lab.plan.trial.MOST_AGENTS", 120)
    whole = run_trial(arm, demand, 120, 60)
    assert sliced.output_tokens_per_s == pytest.approx(whole.output_tokens_per_s, rel=0.1)
    assert sliced.agent_tokens_per_s == pytest.approx(whole.agent_tokens_per_s, rel=0.25)


def test_an_agent_alone_has_the_speed_of_the_cost_model(demand):
    trial, costs = run_trial(Arm("write-back", Hardware()), demand, 1, 60), Hardware().idle_costs
    tokens, output_tokens = round(demand.context_tokens), round(demand.output_tokens)
    turn_s = costs.turn_s(tokens, round(tokens - demand.new_tokens), output_tokens)
    assert trial.agent_tokens_per_s == pytest.approx(output_tokens / turn_s, rel=0.15)


def test_a_limit_on_wear_holds_in_a_slice_that_runs_fast(demand):
    hardware = slow(dram_tokens=300_000, disk_tokens=10_000_000)
    free, limited = (
        run_trial(Arm("write-back", msgspec.structs.replace(hardware, disk_write_gb_per_day=limit)), demand, 100, 60)
        for limit in (None, 2000)
    )
    assert 1000 < limited.disk_gb_per_day < 3000 < free.disk_gb_per_day


def test_a_load_is_carried_only_at_a_usable_speed(demand):
    arm = Arm("write-back", slow(dram_tokens=5_000_000))
    quick, patient = (search.Search(arm, demand, search.Goal(60, speed), 1000) for speed in (50, 10))
    assert 0 < quick.agents < patient.agents / 1.3
    assert quick.trials[quick.agents].agent_tokens_per_s >= 50 > quick.beyond.agent_tokens_per_s
    assert not quick.beyond.late_share and quick.limit == "speed"


@pytest.mark.parametrize("near", [None, 0, 5000])
@pytest.mark.parametrize("most", [0, 1, 7, 300, 10_000])
def test_the_search_ends_within_a_step_of_the_limit(demand, carrying, most, near):
    carrying(lambda _: most)
    found = search.Search(Arm("aginfer", Hardware()), demand, GOAL, 10_000, near)
    assert most / 1.08 <= found.agents <= most and len(found.trials) < 16

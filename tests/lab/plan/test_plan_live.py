"""What the plan takes from a running daemon."""

import pytest

from aginfer.lab.plan import choices, live
from aginfer.lab.simulator.hardware import Hardware
from aginfer.protocol import Support, codec_gain
from aginfer.scheduler.costs import Costs
from planning import question, sizing


def observed(seen):
    return live.observed(live.unplanned(seen, None, 16), seen, 10_000)


def test_a_daemons_sizes_and_fits_replace_the_estimates():
    prefill = {"prefill_base_s": 0.1, "prefill_token_s": 2e-5, "prefill_square_s": 2e-9}
    costs = Costs(**prefill, decode_base_s=0.02, decode_context_s=3e-8)
    seen = sizing(costs=costs, knows_prefill=True, knows_decode=True)
    found = observed(seen)
    hardware = found.hardware
    assert (hardware.hbm_tokens, hardware.dram_tokens, found.schedulers, live.disk_of(found, seen).size_gb) == (
        50,
        90,
        2,
        2,
    )
    assert (hardware.prefill_token_s, hardware.prefill_square_s, hardware.decode_context_s) == (2e-5, 2e-9, 3e-8)


@pytest.mark.parametrize("codec", ["exact", "q6"])
def test_a_servers_own_codec_and_one_copy_are_counted_once_and_not_for_stock(codec):
    gain = 8 * codec_gain(codec)
    seen = sizing(
        codec=codec,
        support=Support(codec=codec, host_gain=gain),
        tokens={"hbm": 50, "dram": round(1e6 * gain), "disk": 10**6},
    )
    found = observed(seen)
    assert (found.hardware.dram_tokens, live.disk_of(found, seen).size_gb) == (1_000_000, 2)
    assert choices.default_choice(found).arm.hardware.dram_tokens == pytest.approx(seen.tokens["dram"])
    assert bool(choices.codec_choice(found).why_not) == (codec == "q6")


def test_costs_that_a_daemon_does_not_know_are_assumed_and_not_taken_for_zero():
    found = observed(sizing())
    assert found.hardware.idle_costs == Hardware().idle_costs
    assert found.cost_sources == ("assumed", "assumed") and "assumed" in found.notes[-1]


def test_a_stock_server_with_its_model_and_machine_is_planned_as_managed(monkeypatch):
    seen = sizing(replicas=1, support=Support("gated"), tokens={"hbm": 400_000, "dram": 0})
    monkeypatch.setattr(live, "read_sizing", lambda *_: seen)
    found, in_fp8 = question(url="http://daemon", gpus=2, tp_size=1).deployments
    assert (found.support.level, found.schedulers, found.hardware.hbm_tokens) == ("managed", 2, 200_000)
    assert choices.codec_choice(found).arm and in_fp8.hardware.hbm_tokens == 400_000
    assert question(url="http://daemon", ram_gb=None).deployments[0].support.level == "gated"
    assert question(url="http://daemon", gpu=None, ram_gb=None).deployments[0].kv.bytes_per_token == 57_344


def test_a_daemon_that_knows_no_context_has_its_cost_for_a_request_spread_over_the_workloads():
    assert observed(sizing(knows_decode=True, decode_request_s=0.001)).hardware.decode_context_s == pytest.approx(1e-7)


def test_decoding_that_is_not_timed_has_the_pace_that_the_daemon_found_in_replies():
    found = observed(sizing(reply_pace_s=0.03, context_tokens=50_000))
    assert (found.hardware.decode_step_s(50_000), found.cost_sources[1]) == (pytest.approx(0.03), "scaled")

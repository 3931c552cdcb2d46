"""What the plan compares, advises and notes."""

import json
import math
import shlex
import time

import pytest

from aginfer.cli.doctor.memory import check_memory
from aginfer.cli.services import serve
from aginfer.lab.plan import choices, live
from aginfer.lab.plan.report import print_plan
from aginfer.protocol import codec_gain
from harness.model_shapes import DEEPSEEK, V4
from planning import plan_of, question, sizing


def test_the_answer_does_not_depend_on_the_clock(carrying, monkeypatch):
    carrying(lambda _: 5000)
    idle = plan_of()
    hours = iter(range(0, 10**9, 3600))
    monkeypatch.setattr(time, "monotonic", lambda: next(hours))
    assert plan_of() == idle and idle.agents > 5000 / 1.08 and not any(each.is_lower_bound for each in idle.setups)


@pytest.mark.parametrize(("with_disk", "agents", "disk_gb"), [(20, 40, 800), (5, 20, 0)])
def test_serve_takes_the_command_which_has_a_disk_only_if_it_helps(carrying, with_disk, agents, disk_gb):
    carrying(lambda arm: with_disk if arm.hardware.disk_tokens else 10)
    plan = plan_of(gpus=8, disk_gb=800, target_wait_s=30)
    given = serve.make_context("serve", shlex.split(plan.command)[2:]).params
    assert (plan.agents, given["disk_gb"], given["target_wait_s"]) == (agents, disk_gb, 30)
    assert given["sglang_flags"][:4] == ("--tp-size", "4", "--dp-size", "2")
    assert check_memory(given["sglang_flags"], free_bytes=500 * 10**9).level == "ok"
    assert any("--disk-gb-per-s" in note for note in plan.notes) == (disk_gb == 0)
    for setup in (each for each in plan.setups if each.command and not each.is_stock):
        serve.make_context("serve", shlex.split(setup.command)[2:])


@pytest.mark.parametrize(
    ("ours", "advice", "said", "last_line"),
    [
        (30, "aginfer", "Run:", "aginfer serve"),
        (21, "stock", "ties with stock SGLang", "--schedule-policy hrrn"),
        (12, "stock", "carries fewer agents than stock SGLang", "--schedule-policy hrrn"),
    ],
)
def test_the_advice_follows_the_figures(carrying, capsys, ours, advice, said, last_line):
    carrying(lambda arm: {"aginfer": ours, "hrrn": 20}.get(arm.policy, 10))
    print_plan(plan := plan_of())
    *lines, command = capsys.readouterr().out.splitlines()
    assert (plan.advice, plan.agents_without_aginfer) == (advice, 20) and last_line in command
    assert said in " ".join(" ".join(lines).split())


def test_a_server_that_does_better_without_aginfer_is_not_told_to_turn_it_on(carrying, capsys, monkeypatch):
    carrying(lambda arm: 5 if arm.policy == "aginfer" else 20)
    monkeypatch.setattr(live, "read_sizing", lambda *_: sizing(tokens={"hbm": 400_000, "dram": 800_000}))
    print_plan(plan_of(url="http://daemon", model=None, gpu=None, ram_gb=None))
    said = " ".join(capsys.readouterr().out.split())
    assert "carries fewer agents than stock SGLang" in said and "--mode active" not in said


def test_a_running_server_is_told_to_add_the_disk_that_its_count_has(carrying, capsys, monkeypatch):
    carrying(lambda arm: 30 if arm.hardware.disk_tokens else 10)
    monkeypatch.setattr(live, "read_sizing", lambda *_: sizing(tokens={"hbm": 400_000, "dram": 800_000}))
    print_plan(plan_of(url="http://daemon", model=None, gpu=None, ram_gb=None, disk_gb=800))
    assert capsys.readouterr().out.splitlines()[-1] == "Run your present command with --mode active --disk-gb 800."


def test_a_count_that_was_cut_short_keeps_its_plus_in_the_first_line(carrying, capsys):
    carrying(lambda arm: 20_000 if arm.policy == "aginfer" else 20)
    print_plan(plan_of())
    said = " ".join(capsys.readouterr().out.split())
    assert said.startswith("Estimate: 10,000+ agents with aginfer and 20 without") and "GPU is the limit" not in said


@pytest.mark.parametrize(
    ("wear", "stock_agents", "said"),
    [(None, 10, "With any wear, stock SGLang carries 30."), (math.inf, 30, "SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE")],
)
def test_a_note_says_whether_stock_has_the_disk_too(carrying, wear, stock_agents, said):
    carrying(lambda arm: 30 if arm.hardware.disk_tokens else 10)
    plan = plan_of(disk_gb=800, disk_write_gb_per_day=wear)
    [note] = (each for each in plan.notes if "disk" in each)
    assert (plan.agents, plan.agents_without_aginfer) == (30, stock_agents) and said in note


def test_a_disk_that_was_not_tried_is_not_said_to_add_little(carrying):
    carrying(lambda _: 10)
    assert not any("disk" in note for note in plan_of(gpus=2, attn_dp_size=2, disk_gb=800).notes)


@pytest.mark.parametrize(("gpus", "tp_size", "said"), [(16, 4, (0, 1)), (4, 4, (1, 0)), (8, 4, (1, 1))])
def test_several_machines_are_told_of_ranks_and_of_a_gateway_where_each_is_needed(carrying, gpus, tp_size, said):
    carrying(lambda _: 10)
    notes = " ".join(plan_of(gpus=gpus, nodes=4, tp_size=tp_size).notes)
    assert (notes.count("ranks from 0 up"), notes.count("gateway")) == said


def test_a_dtype_that_the_model_cannot_have_is_noted(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V4 | {"max_position_embeddings": 2**20}))
    [note] = question(model=str(tmp_path), gpus=8, kv_cache_dtype="bfloat16").notes
    assert "--kv-cache-dtype was ignored" in note


def test_the_smallest_token_still_has_a_byte_in_fp8(carrying):
    carrying(lambda _: 10)
    assert plan_of(kv_bytes_per_token=1).agents == 10


def test_stock_is_compared_in_each_dtype_and_with_its_own_way_to_keep_one_copy(carrying, tmp_path):
    carrying(lambda arm: 30 if arm.policy != "aginfer" and arm.stalled_groups > 1 else 100)
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK))
    plan = plan_of(model=str(tmp_path), gpus=8)
    groups = ["16-bit KV", "16-bit KV, --attn-dp-size 8", "FP8 KV", "FP8 KV, --attn-dp-size 8"]
    assert [each.group for each in plan.setups if each.label == "aginfer"] == groups
    assert [each.group for each in plan.setups if each.label == "SGLang, hrrn"] == groups
    assert plan.advice == "stock" and "--attn-dp-size 8" in plan.stock_command and "fp8" not in plan.stock_command
    assert len(question(model=str(tmp_path), gpus=8, attn_dp_size=1, kv_cache_dtype="fp8").deployments) == 1


def test_no_larger_cache_is_tried_where_the_gpu_is_the_limit(carrying):
    carrying(lambda _: 10, rebuild_share=0.0)
    assert {each.label for each in plan_of().setups if each.agents and not each.is_stock} == {"aginfer"}


def test_each_addition_changes_the_tier_that_it_should():
    found = question(disk_gb=573.44, disk_gb_per_s=5.7344, gpus=16, tp_size=4)
    (deployment, in_fp8), stock = found.deployments, found.deployments[0].hardware
    best = choices.stock_choices(deployment)[0]
    tried = (
        choices.default_choice(deployment),
        choices.codec_choice(deployment),
        *choices.disk_choices(deployment, found.disk, best),
    )
    plain, codec, disk, unlimited, stock_disk = (choice.arm.hardware for choice in tried)
    fp8, exact = choices.default_choice(in_fp8).arm.hardware, codec_gain("exact")
    assert (fp8.hbm_tokens / stock.hbm_tokens, fp8.dram_tokens / stock.dram_tokens) == pytest.approx((2, 2))
    assert (plain.hbm_tokens, plain.dram_tokens / stock.dram_tokens) == (stock.hbm_tokens, pytest.approx(exact))
    assert (codec.hbm_tokens, codec.dram_tokens / stock.dram_tokens) == (stock.hbm_tokens, pytest.approx(16 / 6.375))
    # Each of a machine's two replicas has half of its disk.
    assert (stock_disk.disk_tokens, stock_disk.disk_read_token_s) == pytest.approx((5_000_000, 2e-5))
    assert (disk.disk_tokens, disk.disk_read_token_s) == pytest.approx((5_000_000 * exact, 2e-5 / exact))
    assert [each.disk_write_gb_per_day for each in (disk, unlimited, stock_disk)] == [573.44 / 2, None, None]


def test_agents_that_must_shrink_are_noted():
    found = question(gpu="small", gpu_gib=24, gpu_tb_per_s=1, gpu_tflops=100)
    assert found.demand.peak_tokens <= found.deployments[0].hardware.hbm_tokens and "HBM limits" in found.notes[0]

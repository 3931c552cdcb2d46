"""The plan's trials, its search, its answers and its refusals."""

import json
import math
import runpy
import shlex
import shutil
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import msgspec
import pytest
from click.testing import CliRunner

from aginfer.cli import main
from aginfer.cli.doctor.memory import check_memory
from aginfer.cli.services import serve
from aginfer.lab.plan import choices, live, search
from aginfer.lab.plan.coding_agents import coding_agents
from aginfer.lab.plan.demand import demand_of, workload_of
from aginfer.lab.plan.hub import Checkpoint, read_checkpoint
from aginfer.lab.plan.planner import make_plan
from aginfer.lab.plan.plot import save_plot
from aginfer.lab.plan.question import Options, question_of
from aginfer.lab.plan.report import print_plan
from aginfer.lab.plan.result import Plan
from aginfer.lab.plan.trial import Arm, Trial, run_trial
from aginfer.lab.simulator.hardware import Hardware
from aginfer.protocol import Support, codec_gain
from aginfer.scheduler.costs import CostModel, Costs
from aginfer.status.sizing import Sizing
from harness.model_shapes import DEEPSEEK, V4

SAMPLES = Path(__file__).parents[1] / "samples"
CONFIG = SAMPLES / "plan-config.json"
MACHINE = "--gpu", "H200", "--ram-gb", "500"
GOAL = search.Goal(60, 20)


def question(**options):
    return question_of(Options(**{"model": str(CONFIG), "gpu": "H200", "ram_gb": 500} | options), pytest.fail)


def plan_of(**options):
    return make_plan(question(**options), lambda _: None)


@pytest.fixture(scope="module")
def demand():
    return demand_of(workload_of(coding_agents(40_000), 40_000))


@pytest.fixture
def carrying(monkeypatch):
    """Replaces the simulator by a rule for the most agents that an arm carries."""

    def install(most, rebuild_share=0.1):
        def trial(arm, _demand, agents, _target_wait_s):
            return Trial(agents, 0.0, rebuild_share, 1.0, False, 10.0, 20 * most(arm) / agents, 9.0, 5.0)

        monkeypatch.setattr(search, "run_trial", trial)

    return install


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


def is_within(old, new):
    if isinstance(old, dict | list):
        return all(
            is_within(value, new[key]) for key, value in (old.items() if isinstance(old, dict) else enumerate(old))
        )
    return old == new


@pytest.mark.parametrize("name", ["plan-v1.json", "plan-v1-speeds.json"])
def test_a_stored_plan_opens_whole_and_is_drawn(tmp_path, capsys, name):
    text = (SAMPLES / name).read_text()
    stored, plan = json.loads(text), msgspec.json.decode(text, type=Plan)
    assert is_within(stored, msgspec.to_builtins(plan))
    assert (stored["format"], stored["version"], stored["kv_bytes_per_token"]) == ("aginfer-plan", 1, 57_344)
    print_plan(plan)
    assert capsys.readouterr().out.startswith(f"Estimate: {stored['agents']} agents")
    save_plot(plan, tmp_path / "plan.svg")
    assert all(setup.label in (tmp_path / "plan.svg").read_text() for setup in plan.setups)


def sizing(**others):
    idle = {"disk_read_token_s": 0.0, "disk_write_token_s": 0.0, "knows_prefill": False, "knows_decode": False}
    idle |= {"costs": CostModel().costs(1), "bytes_per_token": 1000, "replicas": 2}
    idle |= {"support": Support(), "tokens": {"hbm": 50, "dram": 90, "disk": 10**6}}
    return Sizing(**idle | others, target_wait_s=60)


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


FILES = {
    "config.json": {"a": 1},
    "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}},
    "model.safetensors.index.json": {"metadata": {"total_size": 73}},
}
CHECKPOINT = Checkpoint({"a": 1}, {"quant_algo": "FP8"}, 73)


def write_files(folder, files, encoding="utf-8"):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1), encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    write_files(tmp_path, FILES | {"other.json": {"b": 2}}, encoding)
    assert read_checkpoint(str(tmp_path)) == read_checkpoint(str(tmp_path / "config.json")) == CHECKPOINT
    assert read_checkpoint(str(tmp_path / "other.json")) == Checkpoint({"b": 2})


def test_a_name_is_read_from_the_local_cache(tmp_path, monkeypatch):
    folder = tmp_path / "models--some--model"
    write_files(folder / "snapshots" / "1", FILES)
    write_files(folder / "refs", {"main": 1})
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_checkpoint("some/model") == CHECKPOINT


def test_a_name_is_read_from_the_hub(tmp_path, monkeypatch):
    write_files(tmp_path / "some/model/resolve/main", FILES)
    write_files(tmp_path / "some/bare/resolve/main", {"config.json": {"a": 1}})
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        found = read_checkpoint("some/model"), read_checkpoint("some/bare")
        hub.shutdown()
    assert found == (CHECKPOINT, Checkpoint({"a": 1}))


@pytest.mark.parametrize(
    ("content", "said"),
    [(None, "Cannot read"), (CONFIG.read_bytes()[:60], "not valid JSON"), (b"[]", "not a JSON object")],
)
def test_a_bad_config_is_refused_with_its_cause(tmp_path, content, said):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    done = CliRunner().invoke(main, ["plan", "--model", str(tmp_path), *MACHINE])
    assert done.exit_code == 1 and said in done.stderr and "config.json" in done.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--gpu", "H200"), "needs --model, --ram-gb"),
        (("--model", "m", *MACHINE, "--disk-gb", "nan"), "not a finite number"),
        (("--model", "m", *MACHINE, "--gpus", "0"), "--gpus"),
        (("--model", "m", *MACHINE, "--speculative-accept-length", "9"), "--speculative-accept-length"),
        (("--model", "m", *MACHINE, "--plot", "plan.txt"), "must end in"),
        (("--model", "./absent", *MACHINE), "no file or folder"),
        (("--model", str(CONFIG), *MACHINE, "--trace", str(CONFIG)), "expected a WEKA program"),
        (("--url", "http://127.0.0.1:1", "--gpus", "8"), "--gpus is of no use without --gpu"),
        (("--url", "http://me:secret@127.0.0.1:1"), "no user, password or query"),
    ],
)
def test_bad_flags_are_refused_with_their_cause(flags, said):
    done = CliRunner().invoke(main, ["plan", *flags])
    assert done.exit_code and said in done.stderr and "secret" not in done.stderr


def test_the_error_table_takes_any_set_of_arms(tmp_path, capsys):
    script = runpy.run_path(str(SAMPLES.parents[1] / "benchmarks" / "plan_error.py"))
    trace, result = SAMPLES / "recording-v1.jsonl", json.loads((SAMPLES / "bench-v1.json").read_text())
    result["workload"]["source"] = trace.name
    result["settings"] |= {"programs": 1, "warmup_s": 1, "window_s": 5}
    for label in ("q6", "gated", "other"):
        (tmp_path / f"{label}.json").write_text(json.dumps(result | {"label": label, "hardware": "NVIDIA H200"}))
    shutil.copytree(tmp_path, tmp_path / "runs-fp8", ignore=shutil.ignore_patterns("gated.json"))
    shutil.copy(CONFIG, tmp_path)
    script["main"](tmp_path, trace)
    table, warnings = capsys.readouterr()
    assert [line.split("|")[1].strip() for line in table.splitlines()[2:5]] == ["`gated`, 1", "`q6`, 1", "`q6`, 1, FP8"]
    assert "'other'" in warnings and CONFIG.name in warnings

"""The plan's trials, its search, its answers and its refusals."""

import json
import math
import runpy
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from aginfer.cli import main
from aginfer.cli.doctor.memory import check_memory
from aginfer.cli.services import serve
from aginfer.lab.plan import search
from aginfer.lab.plan.choices import choices_for
from aginfer.lab.plan.coding_agents import coding_agents
from aginfer.lab.plan.demand import demand_of, workload_of
from aginfer.lab.plan.hub import read_config
from aginfer.lab.plan.live import observed, unplanned
from aginfer.lab.plan.planner import make_plan
from aginfer.lab.plan.plot import save_plot
from aginfer.lab.plan.question import Options, question_of
from aginfer.lab.plan.replies import decode_factor
from aginfer.lab.plan.report import print_plan
from aginfer.lab.plan.result import Plan
from aginfer.lab.plan.trial import Arm, Trial, run_trial
from aginfer.lab.simulator.hardware import Hardware
from aginfer.protocol import Support
from aginfer.recording import Line
from aginfer.scheduler.costs import CostModel, Costs
from aginfer.status.sizing import Sizing

SAMPLES = Path(__file__).parents[1] / "samples"
CONFIG = SAMPLES / "plan-config.json"
MACHINE = "--gpu", "H200", "--ram-gb", "500"


def question(**options):
    return question_of(Options(**{"model": str(CONFIG), "gpu": "H200", "ram_gb": 500} | options), pytest.fail)


@pytest.fixture(scope="module")
def demand():
    return demand_of(workload_of(coding_agents(40_000), 40_000))


@pytest.fixture
def carrying(monkeypatch):
    """Replaces the simulator by a rule for the most agents that an arm carries."""

    def install(most):
        def trial(arm, _demand, agents, _target_wait_s):
            return Trial(agents, float(agents > most(arm)), 0.0, 1.0, False, 10.0, 5.0)

        monkeypatch.setattr(search, "run_trial", trial)

    return install


def slow(**sizes):
    """An engine that the loads here keep busy."""
    prefill = {"prefill_base_s": 0.02, "prefill_token_s": 2.05e-5, "prefill_square_s": 1.54e-9}
    decode = {"decode_base_s": 0.0055, "decode_context_s": 1.9e-8}
    return Hardware(**sizes, **prefill, **decode, prefill_context_s=0.7e-6, tokenize_token_s=1.5e-6)


def test_more_memory_carries_a_load_that_thrashes_without_it(demand):
    small, large = (run_trial(Arm("write-back", slow(dram_tokens=n)), demand, 40, 60) for n in (1, 2_000_000))
    assert small.late_share == 0 and not small.is_carried and large.is_carried
    assert small.rebuild_share > 0.25 > 10 * large.rebuild_share


def test_a_turn_that_starves_makes_a_load_late(demand):
    trial = run_trial(Arm("tuned-stock", Hardware(dram_tokens=1)), demand, 200, 60)
    assert trial.late_share > 0.1 and trial.is_wait_unfinished


def test_a_slice_has_the_output_of_the_whole(demand, monkeypatch):
    arm = Arm("write-back", slow(hbm_tokens=1_000_000, dram_tokens=3_000_000))
    sliced = run_trial(arm, demand, 120, 60)
    monkeypatch.setattr("aginfer.lab.plan.trial.MOST_AGENTS", 120)
    assert sliced.output_tokens_per_s == pytest.approx(run_trial(arm, demand, 120, 60).output_tokens_per_s, rel=0.1)


@pytest.mark.parametrize("most", [0, 1, 7, 300, 10_000])
def test_the_search_ends_within_a_step_of_the_limit(demand, carrying, most):
    carrying(lambda _: most)
    found = search.Search(Arm("aginfer", Hardware()), demand, 60, 10_000)
    search.close_in([found], math.inf, lambda: None)
    assert most / 1.08 <= found.agents <= most and len(found.trials) < 14


def test_past_the_deadline_the_counts_are_rough_and_the_plan_says_so(carrying):
    carrying(lambda _: 5000)
    plan = make_plan(question(), -math.inf, lambda _: None)
    assert 0 < plan.agents < 5000 and "Time ran out" in plan.notes[-1]


@pytest.mark.parametrize(("with_disk", "agents", "disk_gb"), [(20, 40, 800), (5, 20, 0)])
def test_serve_takes_the_command_which_has_a_disk_only_if_it_helps(carrying, with_disk, agents, disk_gb):
    carrying(lambda arm: with_disk if arm.hardware.disk_tokens else 10)
    plan = make_plan(question(gpus=8, disk_gb=800, target_wait_s=30), math.inf, lambda _: None)
    given = serve.make_context("serve", shlex.split(plan.command)[2:]).params
    assert (plan.agents, given["disk_gb"], given["target_wait_s"]) == (agents, disk_gb, 30)
    assert given["sglang_flags"][:4] == ("--tp-size", "4", "--dp-size", "2")
    assert check_memory(given["sglang_flags"], free_bytes=500 * 10**9).level == "ok"
    assert any("--disk-gb-per-s" in note for note in plan.notes) == (disk_gb == 0)


def test_each_addition_changes_the_tier_that_it_should():
    deployment = question(disk_gb=573.44, disk_gb_per_s=5.7344).deployment
    _, _, plain, fp8, codec, disk = (choice.arm.hardware for choice in choices_for(deployment))
    assert (fp8.hbm_tokens, fp8.dram_tokens) == (2 * plain.hbm_tokens, 2 * plain.dram_tokens)
    assert (codec.hbm_tokens, codec.dram_tokens / plain.dram_tokens) == (plain.hbm_tokens, pytest.approx(16 / 6.375))
    assert (disk.disk_tokens, disk.disk_read_token_s) == pytest.approx((10_000_000, 1e-5))


def test_agents_that_must_shrink_are_noted():
    found = question(gpu="small", gpu_gib=24, gpu_tb_per_s=1, gpu_tflops=100)
    assert found.demand.peak_tokens <= found.deployment.hardware.hbm_tokens and "HBM limits" in found.notes[0]


def test_a_stored_plan_opens_whole_and_is_drawn(tmp_path, capsys):
    text = (SAMPLES / "plan-v1.json").read_text()
    stored, plan = json.loads(text), msgspec.json.decode(text, type=Plan)
    assert msgspec.to_builtins(plan) == stored
    assert (stored["format"], stored["version"], stored["kv_bytes_per_token"]) == ("aginfer-plan", 1, 57_344)
    print_plan(plan)
    assert capsys.readouterr().out.startswith(f"Estimate: {stored['agents']} agents")
    save_plot(plan, tmp_path / "plan.svg")
    assert all(setup.label in (tmp_path / "plan.svg").read_text() for setup in plan.setups)


def sizing(**others):
    idle = {"disk_read_token_s": 0.0, "disk_write_token_s": 0.0, "knows_prefill": False, "knows_decode": False}
    idle |= {"costs": CostModel().costs(1), "bytes_per_token": 1000, "replicas": 2}
    return Sizing(**idle | others, target_wait_s=60, support=Support(), tokens={"hbm": 50, "dram": 90, "disk": 10**6})


def test_a_daemons_sizes_and_fits_replace_the_estimates():
    prefill = {"prefill_base_s": 0.1, "prefill_token_s": 2e-5, "prefill_square_s": 2e-9}
    costs = Costs(**prefill, decode_base_s=0.02, decode_context_s=3e-8)
    seen = sizing(costs=costs, knows_prefill=True, knows_decode=True)
    found = observed(unplanned(seen, None), seen, [])
    hardware = found.hardware
    assert (hardware.hbm_tokens, hardware.dram_tokens, found.replicas, found.disk_gb) == (50, 90, 2, 2)
    assert (hardware.prefill_token_s, hardware.prefill_square_s, hardware.decode_context_s) == (2e-5, 2e-9, 3e-8)


def test_a_servers_own_codec_is_not_counted_twice():
    seen = sizing(codec="q6")
    found = observed(unplanned(seen, None), seen, [])
    assert (found.hardware.dram_tokens, found.disk_gb) == (90, 2)
    assert [choice.name for choice in choices_for(found) if choice.why_not] == ["codec"]


def test_costs_that_a_daemon_does_not_know_are_assumed_and_not_taken_for_zero():
    found = observed(unplanned(sizing(), None), sizing(), [])
    assert found.hardware.idle_costs == Hardware().idle_costs
    assert found.cost_sources == ("assumed", "assumed") and "assumed" in found.notes[-1]


def test_a_stock_server_with_its_model_and_machine_is_planned_as_managed(monkeypatch):
    seen = msgspec.structs.replace(sizing(), replicas=1, support=Support("gated"), tokens={"hbm": 400_000, "dram": 0})
    monkeypatch.setattr("aginfer.lab.plan.question.read_sizing", lambda *_: seen)
    found = question(url="http://daemon", gpus=2, tp_size=1).deployment
    assert (found.support.level, found.replicas, found.hardware.hbm_tokens) == ("managed", 2, 200_000)
    assert all(choice.arm for choice in choices_for(found))
    assert question(url="http://daemon", ram_gb=None).deployment.support.level == "gated"


def test_the_speed_of_decoding_is_found_from_replies_that_overlap():
    hardware = Hardware()
    decode_s = 3 * 100 * (hardware.decode_base_s + hardware.decode_context_s * 4 * 50_000)
    sizes = {"prompt_bytes": 0, "prompt_tokens": 50_000, "output_tokens": 101, "blocks": []}
    reply = Line(aginfer_trace=1, program="a", sent_at_s=0, held_s=7, duration_s=7 + decode_s, **sizes)
    assert decode_factor([reply] * 4, hardware, 1) == pytest.approx(3)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(CONFIG.read_text(), encoding, newline="\r\n")
    assert read_config(str(tmp_path)) == json.loads(CONFIG.read_text())


def test_a_name_is_read_from_the_local_cache(tmp_path, monkeypatch):
    folder = tmp_path / "models--some--model"
    for name, text in {"refs/main": "abc", "snapshots/abc/config.json": '{"a": 1}'}.items():
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text(text)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_config("some/model") == {"a": 1}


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

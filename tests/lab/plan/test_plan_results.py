"""Stored plans, and the table of the plan's error."""

import json
import runpy
import shutil
from types import SimpleNamespace

import msgspec
import pytest

from aginfer.lab.plan.plot import save_plot
from aginfer.lab.plan.report import print_plan
from aginfer.lab.plan.result import Plan
from planning import CONFIG, SAMPLES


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


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(folder := SAMPLES.parents[1] / "benchmarks")
    return runpy.run_path(str(folder / "plan_error.py"))


def test_the_error_table_takes_any_set_of_arms(script, tmp_path, capsys):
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


@pytest.mark.parametrize(("label", "gain"), [("aginfer", 1.3), ("no-codec", 1), ("q6", 2.51), ("tuned-stock", 1)])
def test_the_error_table_gives_each_arm_the_codec_that_it_ran_with(script, label, gain):
    arm = script["arm_of"](SimpleNamespace(label=label, hardware="NVIDIA H200"), 30_000, None)
    assert arm.hardware.dram_tokens == pytest.approx(500_000 * gain, rel=0.01)

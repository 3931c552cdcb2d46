"""The script, with the real benchmark and daemon, and a stand-in for SGLang."""

import asyncio
import json
import os
import runpy
import signal
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import psutil
import pytest

from harness.processes import free_port
from harness.stages import until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "rerun-benchmarks"
ENGINES = runpy.run_path(str(SCRIPT.parents[1] / "benchmarks" / "arms.py"))["ENGINES"]
PROGRAM = {"id": "p", "block_size": 64, "requests": [{"type": "n", "in": 128, "out": 40, "hash_ids": [1, 2]}]}


class Rig:
    def __init__(self, folder):
        self.results, self._events = folder / "results", folder / "events"
        self._events.touch()
        (trace := folder / "trace.json").write_text(json.dumps(PROGRAM))
        paths = Path(__file__).with_name("stand_in"), os.environ.get("PYTHONPATH")
        self._env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))), "EVENTS": self._events}
        self._env |= {"PYTHON": sys.executable, "TRACE": trace, "RESULTS": self.results, "ENGINE_FLAGS": "--any"}
        self._env |= {"BENCH_FLAGS": "--programs 2 --ramp-s 0", "AGINFER_NOTIFY_URL": "http://127.0.0.1:9"}
        self._first_port = free_port(2 * len(ENGINES))

    def start(self, *args, **env):
        command = [SCRIPT, "--job-s", "0.01", "--first-port", str(self._first_port), *args]
        return subprocess.Popen(command, env=self._env | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def run(self, *args, **env):
        with self.start(*args, **env) as script:
            return script.stdout.read().decode(), script.wait()

    def events(self, *kinds):
        return [event for event in map(json.loads, self._events.read_text().splitlines()) if event["event"] in kinds]

    def running(self):
        engines = (psutil.Process(start["pid"]) for start in self.events("start") if psutil.pid_exists(start["pid"]))
        return [engine for engine in engines if engine.status() != psutil.STATUS_ZOMBIE]

    def read(self):
        return {path.stem: json.loads(path.read_text()) for path in self.results.glob("*.json")}


@pytest.fixture
def rig(tmp_path):
    yield (rig := Rig(tmp_path))
    for engine in rig.running():
        engine.kill()


def test_engines_start_together_and_arms_run_in_order_each_on_an_empty_cache(rig):
    output, status = rig.run("--together", "2", "hrrn", "gated:3", "tuned-stock")
    assert status == 0, output
    steps = [(event["engine"], event["event"]) for event in rig.events("start", "/flush_cache", "turn")]
    steps = [step for step, _ in groupby(steps)]
    assert set(steps[:2]) == {("hrrn", "start"), ("fcfs", "start")}
    assert steps[2:] == [
        *((engine, event) for engine in ("hrrn", "fcfs") for event in ("/flush_cache", "turn")),
        *(("shortest-prefill-first", event) for event in ("start", "/flush_cache", "turn")),
    ]
    assert not any(start["is_patched"] for start in rig.events("start"))
    assert rig.running() == []

    results = rig.read()
    assert results.keys() == {"hrrn-job-seed0", "gated-job-seed3", "tuned-stock-job-seed0"}
    assert results["gated-job-seed3"]["settings"]["seed"] == 3
    for name, result in results.items():
        assert result["summary"]["job_done_s"] and result["idle_costs"] == results["hrrn-job-seed0"]["idle_costs"]
        assert len((rig.results / "logs" / f"{name}.turns.jsonl").read_text().splitlines()) == 2
    assert "aginfer_" in (rig.results / "logs" / "gated-job-seed3.metrics.txt").read_text()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no-start", "out of memory"),
        ("small", "room for 512 tokens"),
        ("no-dram", "host tier did not give back"),
        ("crash", "engine-hrrn ended with status 9"),
    ],
)
def test_an_engine_that_is_unfit_fails_its_own_arm_alone(rig, fault, cause):
    output, status = rig.run("--together", "2", "hrrn", "write-back", FAULT=fault)
    assert status == 1 and cause in output and output.rstrip().endswith("hrrn-job-seed0")
    assert {name for name, result in rig.read().items() if result["summary"]["job_done_s"]} == {"write-back-job-seed0"}
    assert rig.running() == []


def test_a_later_run_uses_the_engine_that_was_kept_and_empties_its_disk(rig, tmp_path):
    assert rig.run("--keep-engines", "hrrn-fast_file", DISK_DIR=tmp_path)[1] == 0
    assert rig.run("hrrn-fast_file:1", DISK_DIR=tmp_path)[1] == 0
    assert len(rig.events("start")) == len(rig.running()) == 1
    assert rig.read().keys() == {"hrrn-fast_file-job-seed0", "hrrn-fast_file-job-seed1"}
    assert rig.events("turn", "/hicache/storage-backend/clear")[-1]["event"] != "turn"


def test_a_signal_ends_everything_and_keeps_the_turns_so_far(rig):
    with rig.start("hrrn", FAULT="hang") as script:
        asyncio.run(until(lambda: len(rig.events("turn")) == 2, "both turns were sent"))
        script.send_signal(signal.SIGTERM)
        assert script.wait() == 1
    turns = (rig.results / "logs" / "hrrn-job-seed0.turns.jsonl").read_text().splitlines()
    assert [json.loads(turn)["done_s"] for turn in turns] == [None, None]
    assert (rig.read(), rig.running()) == ({}, [])


@pytest.mark.parametrize(
    "args",
    [
        ["nothing"],
        ["--bench-flags", "--programs 0"],
        ["--keep-engines"],
        ["q6-disk"],
        ["--bench-flags", "--token-divisor 128"],
    ],
)
def test_a_mistake_is_refused_before_any_engine_starts(rig, args):
    assert rig.run(*args)[1] == 2
    assert rig.events("start") == []

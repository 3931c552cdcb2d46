import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.result import read_idle_costs
from aginfer.lab.bench.settings import STANDARD
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator import run as runs
from aginfer.lab.simulator.agents import Agents, Clients
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.command import SYNTHETIC, simulate
from aginfer.lab.simulator.engine import Engine, EngineFlags
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.request import BlockPrompt, Request
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.protocol import Hint, Migration

SIZE = 2048
SMALL = Hardware(hbm_tokens=2 * SIZE + 1, dram_tokens=2 * SIZE + 64)


class Rig:
    def __init__(self, hardware=SMALL, **flags):
        self.clock = Clock()
        self.engine = Engine(self.clock, hardware, EngineFlags(**flags))

    def send(self, name, tokens=SIZE, output_tokens=1, blocks=None):
        start = ord(name) << 32
        record = TurnRecord(program=name, prompt_tokens=tokens, output_tokens=output_tokens, sent_s=self.clock.now)
        prompt = BlockPrompt(blocks or (range(start, start + tokens // 64),), 64, tokens)
        self.engine.submit(Request(record, prompt, "", "", None, lambda: None))
        return record

    def settle(self):
        self.clock.run_until(self.clock.now + 1000)

    def turn(self, *args, **kwargs):
        record = self.send(*args, **kwargs)
        self.settle()
        return record

    def tiers(self):
        return {(*unit.contexts, *unit.tiers): unit.tokens for unit in self.engine.state().ranks[0].units}


def test_a_turn_alone_takes_its_idle_time():
    rig = Rig(Hardware(prefill_context_s=0))
    record = rig.turn("a", 8000, 100)
    expected_s = Hardware(prefill_context_s=0).idle_costs.turn_s(8000, 0, 100)
    assert record.done_s == pytest.approx(expected_s, rel=1e-3) and record.cached_tokens == 0


@pytest.mark.parametrize("tokens", [16_384, 32_768, 62_464])
def test_the_default_costs_are_near_those_measured_on_an_idle_h200(tokens):
    measured = read_idle_costs(Path(__file__).parents[2] / "results/gpu/96-programs/aginfer-job-seed0.json")
    turn = Rig(Hardware()).turn("a", tokens, 100)
    assert turn.first_token_s == pytest.approx(measured.first_token_s(tokens, 0), rel=0.2)
    assert turn.done_s == pytest.approx(measured.turn_s(tokens, 0, 100), rel=0.2)


def test_prefill_stalls_decode():
    rig = Rig(Hardware())
    decoding = rig.send("a", 64, 1000)
    rig.clock.call_later(1, lambda: rig.send("b", 30_000))
    rig.settle()
    assert decoding.stall_s == pytest.approx(Hardware().idle_costs.first_token_s(30_000, 0), rel=0.05)


@pytest.mark.parametrize(("order", "first"), [("fcfs", "b"), ("shortest-prefill-first", "c"), ("hrrn", "c")])
def test_queue_orders(order, first):
    rig = Rig(Hardware(), order=order)
    records = [rig.send(name, tokens) for name, tokens in (("a", 40_000), ("b", 30_000), ("c", 10_000))]
    rig.settle()
    assert min(records[1:], key=lambda record: record.first_token_s).program == first


def test_a_shared_prefix_is_held_once():
    rig = Rig()
    rig.turn("a", blocks=(range(32),))
    assert rig.turn("b", blocks=(range(8), range(100, 124))).cached_tokens == 512
    assert rig.tiers() == {("a", "b", "hbm"): 512, ("a", "hbm"): 1536, ("b", "hbm"): 1536}


@pytest.mark.parametrize(("write_back", "cached_tokens"), [(True, SIZE), (False, 0)])
def test_only_write_back_adds_the_tiers_together(write_back, cached_tokens):
    rig = Rig(Hardware(hbm_tokens=3 * SIZE + 16, dram_tokens=3 * SIZE + 64), write_back=write_back)
    for name in "abcde":
        rig.turn(name)
    assert rig.turn("a", SIZE + 1).cached_tokens == cached_tokens


@pytest.mark.parametrize("together", [False, True])
def test_the_loads_of_one_batch_occupy_both_tiers(together):
    """Memory has room for the five programs and one more copy, but not two."""
    rig = Rig(Hardware(hbm_tokens=2 * SIZE + 2, dram_tokens=4 * SIZE + SIZE // 2 + 64, tokenize_token_s=0))
    for name in "abcde":
        rig.turn(name)
    # The others arrive during this one's step.
    rig.send("e")
    for name in "ab":
        rig.send(name)
        if not together:
            rig.settle()
    rig.settle()
    assert (rig.turn("c").cached_tokens < SIZE - 1) == together


def test_a_copy_is_room_only_once_its_load_has_landed():
    rig = Rig(Hardware(hbm_tokens=SIZE + 1, dram_tokens=3 * SIZE, tokenize_token_s=0))
    for name in "ab":
        rig.turn(name)
    rig.send("a")
    rig.clock.run_until(rig.clock.now + 0.001)
    assert rig.engine.cache.dram_room_tokens == SIZE
    rig.settle()
    assert rig.engine.cache.dram_room_tokens == 2 * SIZE


def test_hints_outrank_recency():
    rig = Rig()
    rig.engine.plugin.put_hints([Hint("a", 1.0, 1, 60)])
    for name in "abc":
        rig.turn(name)
    assert rig.tiers() == {("a", "hbm"): SIZE, ("b", "dram"): SIZE, ("c", "hbm"): SIZE}


def test_a_migration_moves_a_unit_unless_it_is_stale():
    rig = Rig(Hardware())
    rig.turn("a")
    rig.turn("b")
    units = rig.engine.state().ranks[0].units
    rig.turn("b", SIZE + 64)
    rig.engine.plugin.migrate(
        Migration(hash=unit.hash, tokens=unit.tokens, add_tiers=("dram",), remove_tiers=("hbm",)) for unit in units
    )
    assert rig.tiers() == {("a", "dram"): SIZE, ("b", "hbm"): SIZE + 64}


def test_a_paced_prefill_stalls_decode_for_one_chunk():
    hardware = Hardware(tokenize_token_s=0)
    rig = Rig(hardware, paced=True)
    rig.engine.plugin.put_hints([Hint("a", 1.0, 1, 60)])
    decoding = rig.send("a", 64, 1000)
    rig.clock.call_later(1, lambda: rig.send("b", 4 * 8192))
    rig.settle()
    assert decoding.stall_s == pytest.approx(hardware.idle_costs.first_token_s(4 * 8192, 3 * 8192), rel=0.1)


@pytest.mark.parametrize(("disk_tokens", "cached_tokens"), [(100 * SIZE, SIZE), (SIZE, 0)])
def test_what_has_left_memory_is_read_from_a_disk_that_still_has_it(disk_tokens, cached_tokens):
    rig = Rig(Hardware(hbm_tokens=2 * SIZE, dram_tokens=2 * SIZE, disk_tokens=disk_tokens, disk_read_token_s=1e-3))
    for name in "abcdefg":
        rig.turn(name)
    again = rig.turn("a", SIZE + 1)
    assert again.cached_tokens == cached_tokens
    assert again.first_token_s - again.sent_s == pytest.approx(cached_tokens * 1e-3, abs=0.1)


@pytest.mark.parametrize("paced", [False, True])
def test_a_paced_load_runs_beside_decoding_and_its_prefill_waits_for_it(paced):
    load_s = 1.0
    rig = Rig(Hardware(tokenize_token_s=0, copy_token_s=load_s / SIZE), paced=paced)
    rig.turn("a")
    [unit] = rig.engine.state().ranks[0].units
    rig.engine.plugin.migrate([Migration(hash=unit.hash, tokens=SIZE, add_tiers=("dram",), remove_tiers=("hbm",))])
    rig.engine.plugin.put_hints([Hint("a", 1.0, 1, 60)])
    decoding = rig.send("b", 64, 1000)
    records = []
    rig.clock.call_later(1, lambda: records.append(rig.send("a", SIZE + 1)))
    rig.settle()
    [loaded] = records
    assert loaded.cached_tokens == SIZE and loaded.first_token_s - loaded.sent_s == pytest.approx(load_s, abs=0.03)
    assert decoding.stall_s == pytest.approx(0 if paced else load_s, abs=0.03)
    assert rig.engine.cache.locked_tokens == 0


@pytest.mark.parametrize(
    ("policy", "disk_tokens"), [*((policy, 0) for policy in runs.POLICIES), ("aginfer", 90_000), ("stock", 90_000)]
)
def test_every_token_is_accounted_for_under_overload(policy, disk_tokens):
    hardware = Hardware(hbm_tokens=50_000, dram_tokens=80_000, disk_tokens=disk_tokens)
    clock, setup = Clock(), runs.Setup(hardware=hardware)
    engine = Engine(clock, setup.hardware, runs.POLICIES[policy])
    workload = Workload(synthetic_trace(0, 6000, 8), replace(SYNTHETIC, programs=20, ramp_s=2))
    agents = Agents(clock, runs.front_for(policy, clock, engine, setup), workload, Clients(reveal_stops=True))
    cache = engine.cache
    for now in range(1, 80):
        clock.run_until(now)
        nodes = cache.tree.nodes
        private = cache.locked_tokens - sum(node.end - node.start for node in nodes if node.locks)
        assert cache.used_hbm_tokens == sum(node.in_hbm for node in nodes) + private <= cache.hbm_tokens
        reserved = cache.used_dram_tokens - sum(n.cached - n.in_hbm + n.doubled for n in nodes)
        assert reserved == 0 or (reserved > 0 and engine.disk.busy)
        assert cache.used_dram_tokens <= cache.dram_tokens and engine.disk.used_tokens <= disk_tokens
        for node in nodes:
            parent = node.parent
            assert 0 <= node.doubled <= node.in_hbm <= node.cached <= node.end - node.start
            assert not node.cached or parent.cached == parent.end - parent.start
            assert not node.in_hbm or parent.in_hbm == parent.cached
    assert sum(record.done_s is not None for record in agents.records) > 50


def invoke(*flags):
    return CliRunner().invoke(simulate, ["--warmup-s", "0", "--window-s", "10", *map(str, flags)])


def test_json_has_a_row_for_each_policy_load_and_seed():
    result = invoke("--json", "--policy", "stock", "--programs", "4,2", "--programs", 3, "--seed", 5, "--seeds", 2)
    rows = json.loads(result.stdout)
    assert [(row["programs"], row["seed"]) for row in rows] == [(load, seed) for load in (2, 3, 4) for seed in (5, 6)]
    assert {(row["policy"], row["version"], row["simulated"]) for row in rows} == {("stock", 1, True)}


def test_in_a_job_every_policy_does_the_same_turns_and_the_table_says_when_it_ended():
    flags = ["--job-s", "5", "--programs", "30", "--dram-tokens", "50000", "--policy", "aginfer", "--policy", "stock"]
    rows, table = (
        json.loads(CliRunner().invoke(simulate, [*flags, "--json"]).stdout),
        CliRunner().invoke(simulate, flags),
    )
    assert rows[0]["turns"] == rows[1]["turns"] and not any(row["still_waiting"] for row in rows)
    for row in rows:
        assert 5 < row["job_mean_done_s"] < row["job_done_s"] and f"{row['job_done_s']:.1f} s" in table.stdout


def test_an_open_loop_ends_with_its_trace(tmp_path):
    lines = [{"timestamp": at, "input_length": 1024, "output_length": 4, "hash_ids": [1, 2]} for at in (0, 5000)]
    (trace := tmp_path / "chat.json").write_text(json.dumps(lines))
    [row] = json.loads(invoke("--json", "--policy", "aginfer", "--trace", trace).stdout)
    assert (row["programs"], row["turns"]) == (None, 2) and row["window_s"] < 2
    assert row["hit_rate"] == pytest.approx(0.5, abs=0.01)


def test_a_parent_waits_for_its_subagents(tmp_path):
    call = {"type": "n", "in": 256, "out": 400, "hash_ids": [1, 2, 3, 4], "think_time": 0}
    program = {"block_size": 64, "requests": [call, {"type": "subagent", "requests": [call, call]}, call]}
    (trace := tmp_path / "agents.json").write_text(json.dumps(program))
    settings = replace(STANDARD, programs=1, subagents=True, warmup_s=0, window_s=20)
    records = runs.replay(
        "oracle", Workload(load_trace([trace]), settings), runs.Setup(clients=Clients(reveal_stops=True))
    )
    family = [record for record in records if record.program.startswith("s0-p1")][:4]
    assert [record.program for record in family] == ["s0-p1", "s0-p1-sub0", "s0-p1-sub0", "s0-p1"]
    assert family[3].sent_s >= family[2].done_s


def test_a_plot_is_written(tmp_path):
    pytest.importorskip("matplotlib")
    assert invoke("--policy", "stock", "--programs", "1,2", "--plot", tmp_path / "sweep.png").exit_code == 0
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--programs", "0"), "whole numbers"),
        (("--programs", "4,x"), "whole numbers"),
        (("--hbm-tokens", "1000"), "cannot run"),
        (("--max-wait-s", "nan"), "finite"),
        (("--decode-base-s", "0"), "range"),
        (("--policy", "best"), "is not one of"),
        (("--plot", "sweep.txt"), "must end in"),
    ],
)
def test_bad_input_gets_one_message(flags, message):
    result = invoke(*flags)
    assert result.exit_code == 2 and message in result.stderr

import json
import os
import threading
import time
from pathlib import Path

import pytest

from aginfer.errors import DeploymentError
from aginfer.lab.simulator.request import BlockPrompt
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import TraceError
from aginfer.proxy import records
from aginfer.proxy.fingerprint import Fingerprint
from aginfer.proxy.records import Recorder
from aginfer.proxy.reply import Reply
from aginfer.scheduler.tracker import Tracker
from aginfer.status.metrics import Metrics

SAMPLE = Path(__file__).parents[1] / "samples" / "recording-v1.jsonl"
SYSTEM = b"a private system prompt ".ljust(4096)


def served(name, prompt):
    turn = Tracker(3600, 1, 60).arrive(name, Fingerprint(prompt), time.monotonic())
    return turn, Reply("tool", "grep", len(prompt) // 4, 9)


def record(path, *turns):
    with Recorder(path, Metrics()) as recording:
        for turn in turns:
            recording.add(*turn)
    return [json.loads(line) for line in path.read_text().splitlines() if line.endswith("}")]


def repeated_tokens(earlier, later):
    return BlockPrompt(later.blocks, 64, later.prompt_tokens).repeats(BlockPrompt(earlier.blocks, 64, 0))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.jsonl"


def test_the_sample_of_version_1_opens():
    """Never rewrite the sample: users have files like it."""
    first, second = load_trace([SAMPLE]).programs
    assert [(t.prompt_tokens, t.output_tokens, t.gap_s, t.stop, t.tool) for t in first.turns] == [
        (640, 40, 0, "tool", "grep"),
        (1100, 25, 1.5, "tool", "task"),
        (1400, 60, 9, "end", None),
    ]
    assert [repeated_tokens(*first.turns[at : at + 2]) for at in (0, 1)] == [512, 1024]
    assert [turn.shared_blocks for turn in (*first.turns, *second.turns)] == [4] * 5
    (child,) = first.subagents
    assert (child.after_turn, child.duration_s, len(child.program.turns)) == (1, 6, 2)


def test_a_recording_holds_sizes_and_sharing_but_no_text(path):
    record(path, served("alice", SYSTEM + b"a" * 2048), served("bob", SYSTEM + b"b" * 2048))
    assert not any(text in path.read_text() for text in ("private", "alice", "bob"))
    (one,), (other,) = (program.turns for program in load_trace([path]).programs)
    assert (one.prompt_tokens, one.output_tokens, one.tool, repeated_tokens(one, other)) == (1536, 9, "grep", 1024)


def test_ids_last_through_a_restart_and_differ_between_files(path):
    record(path, served("p", SYSTEM))
    before, after = record(path, served("p", SYSTEM * 2))
    assert before["program"] == after["program"] and before["blocks"] == after["blocks"][:4]
    (other,) = record(path.with_name("other"), served("p", SYSTEM))
    assert other["program"] != before["program"] and not set(other["blocks"]) & set(before["blocks"])
    assert path.with_name("traffic.jsonl.salt").stat().st_mode & 0o077 == 0


def test_a_reply_without_usage_is_recorded_as_an_estimate(path):
    (line,) = record(path, (served("p", SYSTEM)[0], Reply("end", events=12)))
    assert (line["prompt_tokens"], line["output_tokens"], line["estimated"]) == (1024, 12, True)


@pytest.mark.parametrize("whole_lines", [0, 1])
@pytest.mark.parametrize("padding", [b"", b"\0" * 40], ids=["bare", "zeros"])
def test_a_line_cut_anywhere_loses_only_itself(path, whole_lines, padding):
    record(path, served("p", SYSTEM))
    line = path.read_bytes()
    for size in range(1, len(line) - 1):
        path.write_bytes(line * whole_lines + line[:size] + padding)
        warnings = []
        if whole_lines:
            assert len(load_trace([path], warnings.append).programs[0].turns) == 1
        record(path, served("p", SYSTEM))
        assert len(load_trace([path], warnings.append).programs[0].turns) == whole_lines + 1
        assert len(warnings) == whole_lines + 1 and f"line {whole_lines + 1}: left out" in warnings[-1]


@pytest.mark.parametrize("content", ["notes\n", '{\n  "a": 1\n}\n', "\nnotes\n", '{"requests": []}\n', "\0\0binary"])
def test_another_file_is_never_appended_to(path, content):
    path.write_text(content)
    with pytest.raises(DeploymentError, match="not a recording"):
        record(path)
    assert path.read_text() == content and list(path.parent.iterdir()) == [path]


def test_a_path_that_cannot_work_is_refused(path):
    with pytest.raises(DeploymentError, match="No such file"):
        record(path / "missing")
    os.mkfifo(path)
    with pytest.raises(DeploymentError, match="regular file"):
        record(path)


def test_a_stuck_disk_loses_turns_and_blocks_nobody(path, monkeypatch):
    metrics, is_stuck, released = Metrics(), threading.Event(), threading.Event()
    monkeypatch.setattr(records, "_MAX_WAITING", 3)
    monkeypatch.setattr(records, "_append", lambda *_: (is_stuck.set(), released.wait()))
    with Recorder(path, metrics) as recording:
        for _ in range(10):
            recording.add(*served("p", SYSTEM))
            is_stuck.wait()
        assert metrics.registry.get_sample_value("aginfer_recorded_turns_total", {"outcome": "lost"}) == 6
        released.set()


def sample_with(path, **changes):
    lines = [json.loads(line) for line in SAMPLE.read_text().splitlines()]
    path.write_text("".join(json.dumps(line) + "\n" for line in [*lines[:-1], lines[-1] | changes]))
    return path


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"aginfer_trace": 2}, "version 1, and not 2"),
        ({"blocks": []}, "do not fit"),
        ({"prompt_tokens": -1}, "prompt_tokens"),
    ],
)
def test_a_bad_line_is_named(path, changes, message):
    with pytest.raises(TraceError, match=f"line 7: .*{message}"):
        load_trace([sample_with(path, **changes)])


@pytest.mark.parametrize("line", ["notes", '{"aginfer_trace":1,"blocks":[],}'])
def test_only_cut_lines_are_forgiven(path, line):
    path.write_text(SAMPLE.read_text() + line)
    with pytest.raises(TraceError, match=r"line 8, column \d+: not valid JSON"):
        load_trace([path])


def test_unknown_fields_and_a_circle_of_parents_change_nothing(path):
    changed = sample_with(path, later_field=1, parent="5d1c0b7a9e3f4c62")
    assert load_trace([changed]).programs == load_trace([SAMPLE]).programs

import copy
import gzip
import json
import re
from functools import reduce
from itertools import chain
from operator import getitem
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import TraceError, Turn, split_runs, to_runs
from aginfer.lab.traces.synthetic import synthetic_trace


def call(ids, **fields):
    return {"type": "n", "in": 64 * len(ids) + 5, "out": 8, "hash_ids": ids, "think_time": 1.5} | fields


def program(*requests, **fields):
    return {"id": "a", "requests": list(requests)} | fields


def request(timestamp, ids, tokens):
    return {"timestamp": timestamp, "input_length": tokens, "output_length": 9, "hash_ids": ids}


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values).encode()


@pytest.fixture
def load(tmp_path):
    def load(data):
        path = tmp_path / "trace.jsonl"
        path.write_bytes(data)
        return load_trace([path])

    return load


TWO = program(call([1, 2]), call([1, 2, 7], stop="tool_use", tool="grep")), program(call([1]), id="b")


@given(st.lists(st.integers(-3, 6)), st.integers(0, 12))
def test_runs_keep_every_id_in_order(ids, cut):
    head, rest = split_runs(to_runs(ids), cut)
    assert list(chain(*head)) == ids[:cut]
    assert list(chain(*rest)) == ids[cut:]


def test_reads_weka_turns(load):
    trace = load(lines(*TWO))
    assert (trace.name, trace.block_tokens, trace.open_loop) == ("trace.jsonl", 64, False)
    assert [program.name for program in trace.programs] == ["a", "b"]
    assert trace.programs[0].turns == (
        Turn(133, 8, (range(1, 3),)),
        Turn(197, 8, (range(1, 3), range(7, 8)), 1.5, "tool_use", "grep"),
    )


def test_hash_runs_equal_hash_ids(load):
    coded = call([1, 2, 7], hash_ids=None, hash_runs=[1, 2, 7, 1])
    assert load(lines(program(coded))) == load(lines(program(call([1, 2, 7]))))


@pytest.mark.parametrize(
    "data",
    [
        lines(*TWO).replace(b"\n", b"\r\n"),
        b"\n" + lines(*TWO).replace(b"\n", b"\n  \n"),
        b"\xef\xbb\xbf" + lines(*TWO),
        lines(*TWO).rstrip(),
        gzip.compress(b"\xef\xbb\xbf" + lines(*TWO), mtime=0),
        "\n".join(json.dumps(value, indent=2) for value in TWO).encode(),
        json.dumps(TWO, indent=2).encode(),
    ],
    ids=["crlf", "blank-lines", "bom", "no-last-newline", "gzip", "pretty", "array"],
)
def test_layout_does_not_matter(load, data):
    assert load(data) == load(lines(*TWO))


def test_folder_is_read_in_name_order(tmp_path):
    (tmp_path / "2.json.gz").write_bytes(gzip.compress(lines(TWO[1])))
    (tmp_path / "1.json").write_text(json.dumps(TWO[0], indent=1))
    (tmp_path / "notes.txt").write_text("not a trace")
    (tmp_path / "._1.json").write_bytes(b"\x00\x05")
    trace = load_trace([tmp_path])
    assert trace.name == tmp_path.name
    assert [program.name for program in trace.programs] == ["a", "b"]
    assert load_trace([tmp_path / "1.json", tmp_path / "2.json.gz"]).programs == trace.programs


def test_folder_without_traces_is_refused(tmp_path):
    with pytest.raises(TraceError, match="no file that ends in"):
        load_trace([tmp_path])


def test_streamed_call_and_its_repeat_are_one_turn(load):
    calls = (
        call([1], t=0, type="s", think_time=None),
        call([1], t=3, api_time=2, think_time=None, stop="tool_use"),
        call([1, 2], t=9, type="s", think_time=None),
        call([1, 2], t=11, think_time=None, stop="end_turn"),
        call([1, 2, 3], t=12, type="s", think_time=None),
    )
    turns = load(lines(program(*calls))).programs[0].turns
    assert [(turn.gap_s, turn.stop) for turn in turns] == [(0, "tool_use"), (4, "end_turn"), (1, "")]


def test_subagents_start_after_the_turn_before_them(load):
    timed = {"type": "subagent", "t": 99, "agent_id": "x", "duration_ms": 4000, "requests": [call([9])]}
    untimed = {"type": "subagent", "duration_ms": None, "requests": [call([9], t=5), call([9, 10], t=7, api_time=1)]}
    empty = {"type": "subagent", "requests": []}
    [parent] = load(lines(program(call([1]), timed, empty, call([1, 2]), untimed))).programs
    assert len(parent.turns) == 2
    assert [(child.after_turn, child.duration_s, len(child.program.turns)) for child in parent.subagents] == [
        (0, 4, 1),
        (1, 3, 2),
    ]


@pytest.mark.parametrize(("scope", "shared_blocks"), [("local", 0), ("global", 2)])
def test_only_global_ids_are_shared_between_programs(load, scope, shared_blocks):
    trace = load(lines(*(program(call([1, 2, last]), hash_id_scope=scope) for last in (3, 4))))
    assert [program.turns[0].shared_blocks for program in trace.programs] == [shared_blocks] * 2


def test_reads_mooncake_in_time_order(load):
    trace = load(lines(request(2500, [0, 1, 5], 1100), request(500, [0], 512)))
    assert (trace.block_tokens, trace.open_loop) == (512, True)
    assert [program.start_s for program in trace.programs] == [0.5, 2.5]
    assert trace.programs[1].turns == (Turn(1100, 9, (range(2),), shared_blocks=2),)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "holds no records"),
        (lines(TWO[0]) + b'\n{"id": oops}', "line 3, column 8: not valid JSON at 'oops}'"),
        (lines(TWO[0], program(call([1], out=-1))), r"line 2: .*requests\[0\].out"),
        (lines(program(call([1], hash_ids=None))), "line 1: request 0 of a has neither"),
        (lines(program(call([1], hash_runs=[1]))), "not pairs"),
        (lines(program(call([1]), call([1], think_time=None))), "request 1 of a needs `think_time`"),
        (b"[" * 100_000, "line 1: the value is nested too deeply"),
        (lines(program()), "no program makes a model call"),
        (lines({"prompt": "hello"}), "line 1: expected a WEKA program"),
        (lines(TWO[0], request(0, [0], 512)), "line 2: a Mooncake request cannot be replayed with a WEKA"),
        (lines(request(0, [0, 1, 2, 3], 64)), "do not fit 64 tokens"),
        (lines(*TWO).decode().encode("utf-16"), "not UTF-8"),
        (gzip.compress(lines(*TWO), mtime=0)[:-12], "damaged gzip"),
    ],
)
def test_bad_file_is_named_with_its_cause(load, data, message):
    with pytest.raises(TraceError, match=rf"trace\.jsonl.*{message}"):
        load(data)


@pytest.mark.parametrize("block_tokens", [16, 32, 128, 512])
@pytest.mark.parametrize("coding", ["hash_ids", "hash_runs"])
def test_another_block_size_is_named_and_reads_once_it_is_given(load, block_tokens, coding):
    ids = {"hash_ids": list(range(20))} if coding == "hash_ids" else {"hash_ids": None, "hash_runs": [0, 20]}
    calls = [call([], **ids, **{"in": 20 * block_tokens + 5})]
    with pytest.raises(TraceError, match=rf"line 2: .* blocks of 64 \(blocks of {block_tokens} would\).*`block_size`"):
        load(lines(TWO[0], program(*calls)))
    with pytest.raises(TraceError, match=r"line 1: .*`block_size` - at `\$.requests\[1\].requests\[0\]`"):
        load(lines(program(call([1]), {"type": "subagent", "requests": calls})))
    assert load(lines(program(*calls, block_size=block_tokens))).programs[0].turns[0].blocks == (range(20),)


def test_ids_may_be_hashes_and_a_little_miscounted(load):
    ids = [2**64 - 1 - 2 * number for number in range(97)]
    [turn] = load(lines(program(call(ids, **{"in": 6400})))).programs[0].turns
    assert list(chain(*turn.blocks)) == ids


@pytest.mark.parametrize("ids", [0, 1, 25, 50, 88, 112])
def test_a_call_whose_ids_and_tokens_disagree_is_replayed_with_the_ids_that_it_has(load, ids):
    odd = call(list(range(ids)), **{"in": 6400})
    with pytest.warns(match=f"in 1 of 2 calls.* {ids} block ids do not fit 6400 tokens"):
        _, turn = load(lines(program(call(list(range(90))), odd))).programs[0].turns
    assert (turn.prompt_tokens, list(chain(*turn.blocks))) == (6400, list(range(min(ids, 100))))


@pytest.mark.parametrize("calls", [1, 3])
def test_every_call_may_be_short_of_ids_if_no_block_size_explains_it(load, calls):
    with pytest.warns(match=f"in {calls} of {calls} calls"):
        trace = load(lines(program(*[call(list(range(88)), **{"in": 6400})] * calls)))
    assert [turn.blocks for turn in trace.programs[0].turns] == [(range(88),)] * calls


def test_a_short_call_does_not_hide_a_wrong_block_size(load):
    calls = [call(list(range(ids)), **{"in": 12800}) for ids in (100, 70, 100)]
    with pytest.raises(TraceError, match="blocks of 128 would"):
        load(lines(program(*calls)))


def test_mooncake_ids_may_cover_part_of_a_request_but_not_half_of_each(load):
    whole, half = request(0, list(range(8)), 4096), request(1, list(range(4)), 4096)
    with pytest.warns(match="in 1 of 2 calls"):
        assert load(lines(whole, half)).programs[1].turns == (Turn(4096, 9, (range(4),), shared_blocks=4),)
    with pytest.raises(TraceError, match=r"trace\.jsonl: .*blocks of 1024 would"):
        load(lines(half, half))


def numbers_in(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(item, (*path, key))
    elif isinstance(value, int | float):
        yield path


SUBAGENT = {"type": "subagent", "t": 1, "duration_ms": 5, "requests": [call([4], hash_ids=None, hash_runs=[4, 1])]}
RECORDED = json.loads((Path(__file__).parents[1] / "samples" / "recording-v1.jsonl").read_text().splitlines()[0])
ENTRIES = program(call([1], t=0, api_time=1), SUBAGENT, block_size=64), request(5, [3], 512), RECORDED | {"held_s": 1}


@pytest.mark.parametrize(
    "bad",
    ["NaN", "Infinity", "-Infinity", '"nan"', '"inf"', "1e999", "-1", "1e15", "9" * 5000],
    ids=lambda text: text[:9],
)
@pytest.mark.parametrize("entry", ENTRIES, ids=["weka", "mooncake", "recorded"])
def test_a_bad_number_in_any_field_is_refused_with_its_line(load, entry, bad):
    for *parents, key in numbers_in(entry):
        is_id = parents[-1:] == ["hash_ids"] or (parents[-1:], key) == (["hash_runs"], 0)
        if is_id and bad == "1e15":
            continue
        marked = copy.deepcopy(entry)
        reduce(getitem, parents, marked)[key] = "MARK"
        for text in (lines(entry, marked).decode(), json.dumps([entry, marked], indent=1)):
            line = text[: text.index("MARK")].count("\n") + 1
            with pytest.raises(TraceError) as refusal:
                load(text.replace('"MARK"', bad).encode())
            named = int(re.search(r"line (\d+)", str(refusal.value))[1])
            # A count that fits no block size is the fault of its whole request.
            assert named == line or ("block size" in str(refusal.value) and 1 < named < line), refusal.value


def test_nan_in_a_field_that_is_not_read_is_refused_and_in_text_is_not(load):
    with pytest.raises(TraceError, match="line 2: NaN is not a number"):
        load(lines(program(call([1], tool='"NaN"')), program(call([1], ttft=float("nan")))))


def test_synthetic_trace_follows_its_seed():
    assert synthetic_trace(1, 256, 8) == synthetic_trace(1, 256, 8) != synthetic_trace(2, 256, 8)

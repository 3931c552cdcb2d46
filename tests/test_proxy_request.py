import base64
import json
import random

import pytest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from aginfer.programs.tracker import Tracker
from aginfer.proxy.directory import Directory
from aginfer.proxy.fingerprint import Fingerprint, prompt_bytes
from aginfer.proxy.identity import identify
from aginfer.proxy.reply import Reply
from aginfer.proxy.request import read_fields

SYSTEM = "You are an agent. " * 500
CLAUDE_AGENT = {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}
SERVED = Reply()
MARK = {"cache_control": {"type": "ephemeral"}}


def identity(headers=None, **body):
    return identify(Headers(headers or {}), read_fields(json.dumps(body).encode()))


def prompt(**body):
    return prompt_bytes(read_fields(json.dumps(body).encode()))


def chat(*texts):
    return prompt(messages=[{"role": "user", "content": text} for text in texts], max_tokens=len(texts))


@pytest.mark.parametrize(
    ("headers", "body", "name", "parent"),
    [
        ({"x-aginfer-program": "h"}, {"program_id": "b"}, "h", None),
        ({"x-session-id": "s"}, {"program_id": 7}, "7", None),
        ({}, {"extra_body": {"program_id": "e"}}, "e", None),
        ({"x-smg-routing-key": "r"}, {"session_id": "s"}, "s", None),
        ({"x-smg-routing-key": "r"}, {}, "r", None),
        ({"x-dynamo-session-id": "d"}, {}, "d", None),
        ({"x-claude-code-session-id": "s"}, {}, "s", None),
        (CLAUDE_AGENT, {}, "s/a", "s"),
        (CLAUDE_AGENT | {"x-claude-code-parent-agent-id": "p"}, {}, "s/a", "s/p"),
        ({"x-dynamo-session-id": "d", "x-dynamo-parent-session-id": "p"}, {}, "d", "p"),
        ({"thread-id": "t", "x-codex-parent-thread-id": "p"}, {}, "t", "p"),
        ({}, {"metadata": {"user_id": '{"session_id": "j"}'}}, "j", None),
        ({}, {"metadata": {"user_id": "user_1_account__session_ab-12"}}, "ab-12", None),
        ({}, {"metadata": {"user_id": "alice"}}, None, None),
        ({"thread-id": "t", "session-id": "shared"}, {"prompt_cache_key": "shared"}, "t", None),
        ({"x-session-affinity": "a", "x-parent-session-id": "p"}, {}, "a", "p"),
        ({"x-parent-session-id": "p"}, {}, None, "p"),
        ({"x-litellm-session-id": "l"}, {}, "l", None),
        ({}, {"program_id": "a\r\nb: é"}, "a%0D%0Ab:%20%C3%A9", None),
        ({}, {"program_id": ["not", "text"], "metadata": 3}, None, None),
    ],
)
def test_ids(headers, body, name, parent):
    found = identity(headers, **body)
    assert (found.name, found.parent) == (name, parent)


def test_an_overlong_id_is_refused():
    assert identity(program_id="x" * 256).name
    with pytest.raises(HTTPException) as refusal:
        identity(program_id="x" * 257)
    assert refusal.value.status_code == 400


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (chat(SYSTEM), chat(SYSTEM, "reply", SYSTEM)),
        (chat(SYSTEM), chat(SYSTEM * 2)),
        (prompt(prompt=SYSTEM), prompt(prompt=SYSTEM * 2)),
        (prompt(input=SYSTEM, text={"format": {}}), prompt(input=SYSTEM * 2, text={"format": {}})),
        (prompt(messages=[SYSTEM], tools=[{"name": "a"}]), prompt(messages=[SYSTEM] * 2, tools=[{"name": "a"}])),
        (prompt(input_ids=[5000] * 999, text=None), prompt(input_ids=[5000] * 2000, text=None)),
    ],
)
def test_a_continuation_repeats_the_whole_earlier_prompt(earlier, later):
    assert later.startswith(earlier)
    assert Fingerprint(later).repeats(Fingerprint(earlier)) == pytest.approx(Fingerprint(earlier).tokens, abs=1)


def test_an_edit_ends_the_repeat():
    earlier = Fingerprint(chat(SYSTEM, "old", SYSTEM))
    assert Fingerprint(chat(SYSTEM, "new", SYSTEM)).repeats(earlier) == pytest.approx(len(SYSTEM) / 4, abs=256)
    assert Fingerprint(chat("12:01", SYSTEM, "old", SYSTEM)).repeats(earlier) == 0


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("marked", [{"type": "text"} | MARK, MARK | {"type": "text"}, {"a": 1} | MARK | {"b": 2}, MARK])
def test_cache_marks_are_no_part_of_a_prompt(marked, separators):
    def prompt_with(block):
        return prompt_bytes(read_fields(json.dumps({"messages": [block, "more"]}, separators=separators).encode()))

    assert prompt_with(marked) == prompt_with({key: marked[key] for key in marked if key != "cache_control"})


@pytest.mark.parametrize(
    "image",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"data": data, "media_type": "image/png", "type": "base64"}},
    ],
)
def test_an_image_counts_as_a_thousand_tokens_and_is_told_from_another(image):
    one, other = (base64.b64encode(random.Random(seed).randbytes(300_000)).decode() for seed in (1, 2))
    assert Fingerprint(chat([image(one)])).tokens == pytest.approx(1024, abs=50)
    assert chat([image(one)], "more").startswith(chat([image(one)]))
    assert Fingerprint(chat([image(other)])).repeats(Fingerprint(chat([image(one)]))) == 0


def test_many_small_attachments_take_no_more_memory_than_their_body():
    body = json.dumps({"messages": [{"data": "A" * 256}] * 1000}).encode()
    assert len(prompt_bytes(read_fields(body))) <= len(body)


def test_text_that_quotes_marks_and_images_counts_in_full():
    text = json.dumps(MARK | {"data": "A" * 9000, "url": "data:image/png;base64," + "A" * 9000})
    assert json.dumps(text).encode().rstrip(b'"}') in chat(text)


def test_token_ids_are_counted_exactly():
    assert Fingerprint(prompt(input_ids=[1, 22, 333])).tokens == 3
    assert Fingerprint(prompt(prompt=[[1, 2], [3]])).tokens == 3


class Desk:
    def __init__(self):
        self.tracker = Tracker(3600, 1000)
        self.directory = Directory(self.tracker.programs)

    def serve(self, texts=(), name=None, key="k", reply=SERVED, **body):
        body |= {"messages": [{"role": "user", "content": text} for text in texts] or None, "program_id": name}
        call = self.directory.look_up({"authorization": f"Bearer {key}"}, json.dumps(body).encode())
        turn = self.tracker.arrive(call.program_id, call.prompt, 0)
        turn.program.key_digest = call.key_digest
        self.tracker.finish(turn, call.counted_once(reply), 0)
        self.directory.await_continuation(turn.program, reply)
        return call.program_id

    def converse(self, *texts):
        """The programs of a conversation that grows by one text a turn."""
        return {self.serve(texts[:count]) for count in range(2, len(texts) + 1)}


def step(label):
    return f"{label} " * 1500


def test_agents_that_share_a_system_prompt_stay_apart():
    desk = Desk()
    first, second = desk.serve([SYSTEM, "task one"]), desk.serve([SYSTEM, "task two"])
    assert first != second
    assert desk.serve([SYSTEM, "task one", "more"]) == first
    assert desk.serve([SYSTEM, "task two", SYSTEM]) == second
    assert desk.serve([SYSTEM, "task one", "more", "more"], key="other") not in (first, second)


def test_agents_that_start_alike_and_diverge_stay_apart():
    desk = Desk()
    starts = {desk.serve([SYSTEM]) for _ in range(3)}
    branches = [desk.serve([SYSTEM, f"branch {number}"]) for number in range(3)]
    assert len(starts) == 3 and set(branches) == starts
    assert [desk.serve([SYSTEM, f"branch {number}", "on"]) for number in range(3)] == branches


def test_long_tasks_under_one_system_prompt_stay_apart():
    desk = Desk()
    programs = [desk.converse(SYSTEM, step("task"), step(label), step(label)) for label in "abc"]
    assert [len(found) for found in programs] == [1, 1, 1] and len(set.union(*programs)) == 3


def test_a_retry_and_an_edit_stay_in_their_program():
    desk, history = Desk(), [SYSTEM, "task", step("a"), step("b")]
    (program,) = desk.converse(*history)
    assert desk.serve([*history, "next"], reply=None) == desk.serve([*history, "next"]) == program
    assert desk.serve([*history, "next"]) == program
    assert desk.serve([*history, "next", "a passing reminder"]) == program
    assert desk.serve([*history, "next", step("c")]) == program
    assert desk.serve([*history[:3], "elided", step("c"), step("d")]) == program
    assert desk.serve([*history[:3], "elided"], key="other") != program
    assert desk.serve([SYSTEM, "a summary"]) != program


def test_a_fork_gets_a_program_of_its_own_once_both_branches_go_on():
    desk, trunk = Desk(), [SYSTEM, "task", step("a")]
    desk.converse(*trunk, step("left"))
    desk.serve([*trunk, step("right")])
    turns = [[desk.serve([*trunk, *[step(side)] * count]) for side in ("left", "right")] for count in (2, 3, 4)]
    assert turns[0] == turns[1] == turns[2] and len(set(turns[0])) == 2


def test_programs_are_still_found_after_many_others_have_ended():
    desk, history = Desk(), [SYSTEM, "task", step("a"), step("b")]
    (program,) = desk.converse(*history)
    for number in range(200):
        desk.tracker.end(desk.serve([f"one-off {number}"]), 0)
    assert desk.serve([*history[:3], "edited"]) == program


@pytest.mark.parametrize("name", [None, "p"])
def test_a_previous_response_stands_for_the_history(name):
    desk = Desk()
    first = desk.serve(name=name, input=SYSTEM, reply=Reply(prompt_tokens=2250, response_id="r1"))
    for number in (1, 2):
        reply = Reply(prompt_tokens=2250 + 750 * number, response_id=f"r{number + 1}")
        assert desk.serve(name=name, input=step("a"), previous_response_id=f"r{number}", reply=reply) == first
    program = desk.tracker.programs[first]
    assert program.rewrites == 0 and program.token_scale == pytest.approx(1, abs=0.01)
    assert desk.serve(name=name, input="more", previous_response_id="r3", key="other") != first


def test_samples_of_one_prompt_count_it_once():
    desk = Desk()
    desk.serve(name="p", text=SYSTEM, sampling_params={"n": 4}, reply=Reply(prompt_tokens=8000))
    assert desk.tracker.programs["p"].tokens == 2000


def test_a_name_belongs_to_the_first_key_that_uses_it():
    desk = Desk()
    assert desk.serve(name="p", key="mine") == "p"
    theirs = desk.serve(name="p", key="theirs")
    desk.tracker.end("p", 0)
    assert theirs != "p" and desk.serve(name="p", key="theirs") == theirs


def test_a_key_cannot_plant_a_program_under_anothers_private_name():
    desk = Desk()
    private = f"p~{identity({'authorization': 'Bearer mine'}).key_digest}"
    assert desk.serve(name="p", key="mine") == "p"
    assert desk.serve(name=private, key="theirs") == private
    assert desk.serve(name="p", key="mine") == "p"
    desk.tracker.end("p", 0)
    assert desk.serve(name="p", key="theirs") == "p"
    assert desk.serve(name="p", key="mine") not in ("p", private)

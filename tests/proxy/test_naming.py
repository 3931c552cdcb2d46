import json
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.callers import Caller
from aginfer.proxy.isolation import Isolation
from aginfer.proxy.naming import SESSION_HEADERS, Directory, canonical_id, identify
from aginfer.proxy.reply import Reply
from aginfer.proxy.request import read_fields
from aginfer.scheduler.tracker import Tracker
from harness.gateway import pinning_headers

SYSTEM = "You are an agent. " * 500
CLAUDE_AGENT = {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}
SERVED = Reply()


def identity(headers=None, **body):
    return identify(Headers(headers or {}), read_fields(json.dumps(body).encode()))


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
        ({"x-opencode-session-id": "c", "x-session-affinity": "p", "x-parent-session-id": "p"}, {}, "c", "p"),
        ({}, {"program_id": "my agent"}, "my%20agent", None),
        ({}, {"program_id": "my%20agent"}, "my%2520agent", None),
        ({}, {"program_id": "top-5%_run#2"}, "top-5%_run#2", None),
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


@given(st.lists(st.sampled_from([b"%", b"2", b"5", b"0", b"a", b"F", b" ", b"\xe9", b"/"])).map(b"".join))
def test_an_id_can_be_read_back_so_no_two_share_a_form(name):
    assert unquote_to_bytes(canonical_id(name)) == name


class Desk:
    def __init__(self):
        self.tracker = Tracker(3600, 1000, 60)
        self.directory = Directory(self.tracker.programs)

    def look_up(self, texts=(), name=None, key="k", **body):
        body |= {"messages": [{"role": "user", "content": text} for text in texts] or None, "program_id": name}
        route = "/v1/responses" if "input" in body else "/generate" if "text" in body else "/v1/chat/completions"
        return self.directory.look_up({}, json.dumps(body).encode(), route, Caller(key))

    def serve(self, texts=(), reply=SERVED, **request):
        call = self.look_up(texts, **request)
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


@pytest.mark.parametrize("change", [{"cache_salt": "s"}, {"instructions": "Be brief."}])
def test_a_previous_response_under_another_salt_or_instructions_repeats_nothing(change):
    desk = Desk()
    desk.serve(name="p", input=SYSTEM)
    for repeats in (False, True):
        earlier = desk.tracker.programs["p"].prompt
        later = desk.look_up(name="p", input="more " * 300, previous_response_id="r", **change).prompt
        assert later.repeats(earlier) == pytest.approx(earlier.tokens * repeats, abs=1)
        desk.tracker.programs["p"].main.prompt = later


@pytest.mark.parametrize("apart", [{"cache_salt": "s"}, {"lora_path": "a"}, {"model": "default:a"}])
@pytest.mark.parametrize("start", ["short", SYSTEM])
def test_an_unnamed_chat_does_not_continue_in_another_namespace(start, apart):
    desk = Desk()
    plain = desk.serve([start])
    other = desk.serve([start, "more"], **apart)
    assert other != plain
    assert (desk.serve([start, "more", "more"]), desk.serve([start, "more", "more"], **apart)) == (plain, other)


@pytest.mark.parametrize(
    ("sampling", "tokens"),
    [({"n": 3}, 402), ([{"n": 3}] * 2, 402), ({"n": 3, "beam_width": 4}, 1206), ([], 1206), ({"n": "x"}, 1206)],
)
def test_samples_of_one_prompt_count_it_once(sampling, tokens):
    desk = Desk()
    desk.serve(name="p", text=[SYSTEM] * 2, sampling_params=sampling, reply=Reply(prompt_tokens=1206))
    assert desk.tracker.programs["p"].tokens == tokens


def test_a_name_belongs_to_the_first_key_that_uses_it():
    desk = Desk()
    assert desk.serve(name="p", key="mine") == "p"
    theirs = desk.serve(name="p", key="theirs")
    desk.tracker.end("p", 0)
    assert theirs != "p" and desk.serve(name="p", key="theirs") == theirs


def test_a_key_cannot_plant_a_program_under_anothers_private_name():
    desk = Desk()
    private = "p~mine"
    assert desk.serve(name="p", key="mine") == "p"
    assert desk.serve(name=private, key="theirs") == private
    assert desk.serve(name="p", key="mine") == "p"
    desk.tracker.end("p", 0)
    assert desk.serve(name="p", key="theirs") == "p"
    assert desk.serve(name="p", key="mine") not in ("p", private)


def tenant(letter, kv_group=None):
    return Caller(letter * 12, None, Isolation.of_tenant(letter * 64, kv_group))


def call_of(caller, headers=None, **body):
    return Directory({}).look_up(headers or {}, json.dumps({"text": SYSTEM} | body).encode(), "/generate", caller)


@pytest.mark.parametrize("name", [None, "p", "p~" + "b" * 12])
def test_every_id_of_a_tenants_is_its_own_and_can_be_sent_back(name):
    own = call_of(tenant("a"), program_id=name).program_id
    assert own.endswith("~" + "a" * 12) and call_of(tenant("a"), program_id=own).program_id == own
    assert call_of(tenant("b"), program_id=own).program_id != own
    assert call_of(Caller(), program_id=own).program_id == own
    for header in ("x-aginfer-program", "x-parent-session-id"):
        with pytest.raises(HTTPException) as refusal:
            call_of(Caller(isolation=Isolation()), {header: own})
        assert refusal.value.status_code == 403


def test_prompts_have_marks_in_common_only_where_kv_is_shared():
    def marks(caller):
        return set(call_of(caller).prompt.marks())

    assert marks(tenant("a", "team")) == marks(tenant("b", "team")) and marks(tenant("a", "public")) == marks(Caller())
    apart = [marks(caller) for caller in (tenant("a"), tenant("b"), tenant("a", "team"), Caller())]
    assert len(set.union(*apart)) == sum(map(len, apart)) > 0


def test_the_gateway_pins_a_program_by_every_header_that_names_one():
    assert {PROGRAM_HEADER, *CLAUDE_AGENT, *SESSION_HEADERS, "x-smg-routing-key"} == set(pinning_headers())

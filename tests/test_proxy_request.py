import json

import pytest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from aginfer.programs.model import Outcome
from aginfer.programs.tracker import Tracker
from aginfer.proxy.directory import Directory
from aginfer.proxy.fingerprint import Fingerprint, prompt_bytes
from aginfer.proxy.identity import identify
from aginfer.proxy.request import read_fields

SYSTEM = "You are an agent. " * 500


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
        ({}, {"session_id": "s"}, "s", None),
        ({"x-dynamo-session-id": "d"}, {}, "d", None),
        ({"x-claude-code-session-id": "s"}, {}, "s", None),
        ({"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"}, {}, "s/a", "s"),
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


def test_token_ids_are_counted_exactly():
    assert Fingerprint(prompt(input_ids=[1, 22, 333])).tokens == 3
    assert Fingerprint(prompt(prompt=[[1, 2], [3]])).tokens == 3


class Desk:
    def __init__(self):
        self.tracker = Tracker(3600, 1000)
        self.directory = Directory(self.tracker.programs)

    def serve(self, text=b"", name=None, key="k"):
        who, fingerprint = identity({"authorization": f"Bearer {key}"}), Fingerprint(text)
        program_id = self.directory.named(name, who) if name else self.directory.inferred(text, fingerprint, who)
        turn = self.tracker.arrive(program_id, fingerprint, 0)
        turn.program.key_digest = who.key_digest
        self.tracker.finish(turn, Outcome(), 0)
        self.directory.await_continuation(turn.program)
        return program_id


def test_agents_that_share_a_system_prompt_stay_apart():
    desk = Desk()
    first, second = desk.serve(chat(SYSTEM, "task one")), desk.serve(chat(SYSTEM, "task two"))
    assert first != second
    assert desk.serve(chat(SYSTEM, "task one", "more")) == first
    assert desk.serve(chat(SYSTEM, "task two", SYSTEM)) == second
    assert desk.serve(chat(SYSTEM, "task one", "more", "more"), key="other") not in (first, second)


def test_agents_that_start_alike_and_diverge_stay_apart():
    desk = Desk()
    starts = {desk.serve(chat(SYSTEM)) for _ in range(3)}
    branches = [desk.serve(chat(SYSTEM, f"branch {number}")) for number in range(3)]
    assert len(starts) == 3 and set(branches) == starts
    assert [desk.serve(chat(SYSTEM, f"branch {number}", "on")) for number in range(3)] == branches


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

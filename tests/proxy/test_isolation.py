import itertools
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from aginfer.proxy.isolation import Isolation, Untagger

ALICE, BOB, UNLISTED = Isolation.of_tenant("a" * 64, None), Isolation.of_tenant("b" * 64, None), Isolation()
PUBLIC = Isolation.of_tenant("c" * 64, "public")
UUID = "0f" * 16
NAMES = st.lists(st.sampled_from(["resp_", "r", "0f", "~", "x", ALICE.tag, BOB.tag, UNLISTED.tag]), max_size=3).map(
    "".join
)


def sent(isolation, body, route="/v1/responses"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return json.loads(msgspec.json.encode(isolation.body(body, route, takes_salt=True).members))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(NAMES, NAMES)
def test_no_name_of_one_callers_is_or_starts_a_tenants(name, other):
    for caller in (BOB, UNLISTED):
        assert not ALICE.request_id(other).startswith(caller.request_id(name))
        assert not UUID.startswith(caller.request_id(name))
    assert not UNLISTED.request_id(other).startswith(ALICE.request_id(name))
    assert (ALICE.request_id(name) == ALICE.request_id(other)) == (name == other)
    for member, caller in itertools.product(("cache_salt", "session_id"), (BOB, PUBLIC, UNLISTED)):
        assert sent(caller, {member: name})[member] != sent(ALICE, {member: other})[member]


def test_every_name_in_a_tenants_request_is_tagged_and_the_rest_is_kept():
    body = {"rid": ["a", "b"], "session_id": 7, "cache_salt": ["", "s"], "kv_hints": {}, "text": ["é", "~"]}
    body |= {
        "request_id": "resp_1",
        "previous_response_id": "resp_0",
        "session_params": {"id": "s", "rid": "r", "n": 1},
    }
    tag = ALICE.tag
    assert sent(ALICE, body) == {
        "rid": [f"{tag}a", f"{tag}b"],
        "session_id": f"{tag}7",
        "cache_salt": [tag, f"{tag}s"],
        "text": ["é", "~"],
        "request_id": f"resp_{tag}1",
        "previous_response_id": f"resp_{tag}0",
        "session_params": {"id": f"{tag}s", "rid": f"{tag}r", "n": 1},
    }
    assert ALICE.headers([(b"x-override-rid", b"r")] * 2) == [(b"x-override-rid", f"{tag}r".encode())] * 2


@pytest.mark.parametrize("body", [{}, {"cache_salt": None, "request_id": None}, {"cache_salt": []}])
def test_a_tenant_that_names_nothing_gets_a_salt_and_a_response_id(body):
    first, second = sent(ALICE, body), sent(ALICE, body)
    assert first["cache_salt"] == ALICE.tag and first["request_id"].startswith(f"resp_{ALICE.tag}")
    assert first["request_id"] != second["request_id"]


def test_a_second_spelling_of_a_member_hides_no_name():
    edited = ALICE.body(b'{"rid": "a", "r\\u0069d": "b", "cache_salt": "s", "cache_salt": null}', "/generate", True)
    assert msgspec.json.encode(edited.members) == b'{"rid":"%bb","cache_salt":"%b"}' % ((ALICE.tag.encode(),) * 2)


def test_the_id_that_the_engine_gave_anothers_request_cannot_be_used():
    for caller in (BOB, UNLISTED):
        assert sent(caller, {"rid": UUID})["rid"] != UUID != sent(caller, {"request_id": UUID})["request_id"]
        assert caller.headers([(b"x-override-rid", UUID.encode())])[0][1] != UUID.encode()


@pytest.mark.parametrize("named", [{}, {"rid": UUID}])
def test_a_sessions_turn_is_found_by_the_id_that_its_client_saw(named):
    rid = sent(UNLISTED, named | {"session_params": {"id": "s"}}, "/generate")["rid"]
    following = {"session_params": {"id": "s", "rid": rid.replace(UNLISTED.tag, "")}}
    assert sent(UNLISTED, following, "/generate")["session_params"]["rid"] == rid


def test_an_unlisted_callers_ordinary_request_is_left_alone():
    body = {"rid": "req-1", "request_id": "resp_1", "previous_response_id": f"resp_{UUID}", "cache_salt": "abc"}
    body |= {"session_params": {"id": "abc", "rid": "req-0"}, "kv_hints": {}}
    assert not UNLISTED.body(json.dumps(body).encode(), "/v1/responses", takes_salt=True).has_changed


@pytest.mark.parametrize("isolation", [ALICE, UNLISTED])
@pytest.mark.parametrize(
    "body",
    [
        b'{"rid": "a", "x": NaN}',
        '{"rid": "a"}'.encode("utf-16"),
        b'{"cache_salt": [null]}',
        b'{"session_params": ["s"]}',
    ],
)
def test_what_cannot_be_read_is_refused(isolation, body):
    with pytest.raises(HTTPException) as refusal:
        sent(isolation, body)
    assert refusal.value.status_code == 400


def test_a_tag_is_taken_out_wherever_the_reply_is_cut():
    tag = ALICE.tag.encode()
    reply = b'{"id": "resp_%b1", "text": "~~%b%b"} ~' % (tag, tag[:20], tag)
    for size in range(1, len(reply) + 1):
        untagger = Untagger(ALICE.tag)
        chunks = [untagger.feed(reply[start : start + size]) for start in range(0, len(reply), size)]
        assert b"".join(chunks) + untagger.withheld == reply.replace(tag, b"")

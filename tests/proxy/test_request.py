import json

import pytest

from aginfer.proxy.request import Options, read_members, read_turn
from harness.apis import ROUTES, request_body


def options(route, body, headers=None):
    return Options.of(headers or {}, read_turn(body if isinstance(body, bytes) else json.dumps(body).encode(), route))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b'{"stream": true, "priority": -7, "service_tier": "flex"}', Options(True, -7, "flex")),
        (b'{"stream": [], "priority": true, "service_tier": 3}', Options()),
        (b'{"priority": %b}' % (b"9" * 400), Options(priority=1 << 53)),
        (b"not JSON", Options()),
    ],
)
def test_options(route, body, expected):
    assert options(route, body) == expected


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("given", "limit"), [(77, 77), (0, 0), (None, None), (-1, None), ("7", None), (10**30, 2**31)])
def test_each_api_gives_its_limit_on_output(route, given, limit):
    assert options(route, request_body(route, "Hello", given)).max_output_tokens == limit


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        ("/v1/chat/completions", {"max_tokens": 9, "max_completion_tokens": 5}, 5),
        ("/v1/responses", {"max_tokens": 9}, None),
        ("/generate", {"sampling_params": [{"max_new_tokens": 3}, {"max_new_tokens": 8}]}, 8),
        ("/generate", {"sampling_params": [{"max_new_tokens": 3}, {}]}, None),
    ],
)
def test_the_limit_is_the_one_that_the_engine_heeds(route, body, limit):
    assert options(route, body).max_output_tokens == limit


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("headers", "in_body", "rank"),
    [
        ({}, None, None),
        ({}, 0, 0),
        ({}, -1, None),
        ({"x-data-parallel-rank": "1"}, 0, 1),
        ({"x-data-parallel-rank": "1", "x-override-routed-dp-rank": "2"}, 0, 2),
        ({"x-data-parallel-rank": "\xe9"}, None, None),
    ],
)
def test_a_client_may_name_its_rank(route, headers, in_body, rank):
    assert options(route, {"routed_dp_rank": in_body}, headers).dp_rank == rank


def test_members_keep_their_bytes_and_the_last_of_a_name_counts():
    members = read_members(b'{"rid": "a", "x": [1.50, "\\u00e9"], "r\\u0069d": "b"}')
    assert {name: bytes(value) for name, value in members.items()} == {"rid": b'"b"', "x": b'[1.50, "\\u00e9"]'}


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"a": NaN}',
        b'{"\xff": 1}',
        b'{"a": ' + b"[" * 100_000,
        json.dumps(dict.fromkeys(range(2000))).encode(),
    ],
    ids=lambda body: str(body[:12]),
)
def test_anything_but_a_narrow_object_has_no_members(body):
    assert read_members(body) is None

import json
import tracemalloc
from dataclasses import astuple

import pytest

from aginfer.proxy.reply import ReplyReader, error_message
from aginfer.scheduler.programs import Outcome

DECOY = 'text that says "name": "decoy" and "usage": {"prompt_tokens": 1} é'
TOOL_TURN = Outcome("tool", "bash", 100, 7, 64)
CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}}
MESSAGES_USAGE = {"input_tokens": 36, "cache_read_input_tokens": 64, "output_tokens": 7}
CALL = {"tool_calls": [{"type": "function", "function": {"name": "bash", "arguments": DECOY}}]}
BLOCK = {"type": "tool_use", "name": "bash", "input": {"name": "decoy"}}
RESPONSE = {
    "status": "completed",
    "tools": [{"type": "function", "name": "decoy"}],
    "output": [{"type": "message", "content": [{"text": DECOY}]}, {"type": "function_call", "name": "bash"}],
    "usage": {"input_tokens": 100, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 64}},
}
META = {"prompt_tokens": 100, "completion_tokens": 7, "cached_tokens": 64, "finish_reason": {"type": "length"}}

STREAMS = {
    "chat": (
        [
            {"choices": [{"delta": {"content": DECOY}, "finish_reason": None}], "usage": None},
            {"choices": [{"delta": CALL}]},
            {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]},
            {"choices": [], "usage": CHAT_USAGE},
        ],
        TOOL_TURN,
    ),
    "chat without usage": ([{"choices": [{"delta": {}, "finish_reason": "stop"}]}], Outcome("end")),
    "messages, usage first": (
        [
            {"type": "message_start", "message": {"usage": MESSAGES_USAGE | {"output_tokens": 0}}},
            {"type": "content_block_start", "content_block": BLOCK},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}},
        ],
        TOOL_TURN,
    ),
    "messages, usage last": (
        [
            {"type": "message_start", "message": {"usage": {"input_tokens": 0}}},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": MESSAGES_USAGE},
        ],
        Outcome("end", "", 100, 7, 64),
    ),
    "responses": (
        [{"type": "response.output_text.delta", "delta": DECOY}, {"type": "response.completed", "response": RESPONSE}],
        TOOL_TURN,
    ),
    "generate": (
        [{"meta_info": META | {"finish_reason": None}}, {"text": DECOY, "meta_info": META}],
        Outcome("length", "", 100, 7, 64),
    ),
    "generate, a batch": (
        [{"index": 1, "meta_info": META}, {"index": 0, "meta_info": META | {"prompt_tokens": 80}}],
        Outcome("length", "", 180, 14, 128),
    ),
}


def read_reply(data, streamed, size):
    reader = ReplyReader(streamed)
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
    return reader.outcome()


def read(data, streamed, size):
    reply = read_reply(data, streamed, size)
    return reply and Outcome(*astuple(reply)[:5])


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("api", STREAMS)
def test_streams_read_alike_wherever_they_are_cut(api, separators):
    events, expected = STREAMS[api]
    lines = [f"event: e\r\ndata: {json.dumps(e, separators=separators, ensure_ascii=False)}\r\n\r\n" for e in events]
    data = "".join([*lines, "data: [DONE]\n\n"]).encode()
    assert {read(data, True, size) for size in range(1, len(data) + 1)} == {expected}


@pytest.mark.parametrize(
    "ending",
    [
        'data: {"choices": [{"finish_reason": "stop"}]}\n\ndata: {"usage": {"prompt_tokens": 9}}\n\ndata: [DONE]\n\n',
        'event: message_delta\ndata: {"delta": {"stop_reason": "end_turn"}}\n\nevent: message_stop\ndata: {}\n\n',
        f"event: response.completed\ndata: {json.dumps({'response': RESPONSE})}\n\n",
    ],
)
def test_a_stream_is_done_at_its_last_event_and_no_sooner(ending):
    text = {"choices": [{"delta": {"content": "\n\ndata: [DONE]\n\nevent: message_stop\n"}, "finish_reason": "stop"}]}
    data = f"data: {json.dumps(text)}\n\n{ending}".encode()
    for size in range(1, len(data) + 1):
        reader = ReplyReader(streamed=True)
        for at in range(0, len(data), size):
            assert not reader.is_done
            reader.feed(data[at : at + size])
        assert reader.is_done


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"choices": [{"message": CALL, "finish_reason": "tool_calls"}], "usage": CHAT_USAGE}, TOOL_TURN),
        ({"content": [BLOCK], "stop_reason": "tool_use", "usage": MESSAGES_USAGE}, TOOL_TURN),
        (RESPONSE, TOOL_TURN),
        (RESPONSE | {"output": [], "status": "incomplete"}, Outcome("length", "", 100, 7, 64)),
        ([{"meta_info": META}], Outcome("length", "", 100, 7, 64)),
        ([{"meta_info": META}] * 3, Outcome("length", "", 300, 21, 192)),
        ([{"meta_info": META | {"finish_reason": {"type": "abort"}}}, {"meta_info": META}], None),
        ({"choices": [{"index": 0, "meta_info": META}], "usage": CHAT_USAGE}, Outcome("length", "", 100, 7, 64)),
        ({"choices": "something else"}, Outcome()),
    ],
)
@pytest.mark.parametrize("limit_bytes", [1 << 20, 10])
def test_whole_replies(body, expected, limit_bytes, monkeypatch):
    monkeypatch.setattr("aginfer.proxy.reply._MAX_PENDING_BYTES", limit_bytes)
    for padding in range(3500, 8300, 97):
        assert read(b" " * padding + json.dumps(body).encode() + b" " * 5000, False, 50) == expected


@pytest.mark.parametrize("streamed", [False, True])
def test_a_huge_reply_is_counted_and_not_held(streamed):
    logprobs = json.dumps([[-0.5, 7, "usage"]] * 3000).encode() + b","
    reader = ReplyReader(streamed)
    tracemalloc.start()
    for index, (start, end) in enumerate([(b"data: ", b"\n\n")] * 2 if streamed else [(b"[", b","), (b"", b"]")]):
        reader.feed(start + b'{"meta_info": {"prompt_tokens": 100, "logprobs": [')
        for _ in range((24 << 20) // len(logprobs)):
            reader.feed(logprobs)
        last = b'[]], "completion_tokens": 7, "finish_reason": {"type": "length"}}, "index": %d}' % index
        reader.feed(last + end)
    reply, (_, peak_bytes) = reader.outcome(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (reply.stop, reply.prompt_tokens, reply.output_tokens) == ("length", 200, 14) and peak_bytes < 20 << 20


@pytest.mark.parametrize(
    "event",
    [
        {"error": {"message": "out of memory", "code": 500}},
        {"type": "error", "error": {"type": "api_error"}},
        {"type": "error", "code": "server_error", "message": "out of memory"},
        {"type": "response.failed", "response": RESPONSE | {"status": "failed"}},
        {"choices": [{"delta": {}, "finish_reason": "abort"}]},
        {"meta_info": META | {"finish_reason": {"type": "abort"}}},
    ],
)
def test_a_stream_that_reports_a_failure_has_no_outcome(event):
    data = f"data: {json.dumps({'usage': CHAT_USAGE})}\n\ndata: {json.dumps(event)}\n\ndata: [DONE]\n\n".encode()
    assert {read(data, True, size) for size in range(1, len(data) + 1)} == {None}


def test_text_about_an_error_is_no_failure():
    event = {"choices": [{"delta": {"content": '{"type": "error", "error": {}}'}, "finish_reason": "stop"}]}
    assert read(f"data: {json.dumps(event | {'error': None})}\n\n".encode(), True, 50) == Outcome("end")


def test_events_and_the_id_of_a_response_are_read():
    events = [{"delta": "a"}, {"delta": "b"}, {"type": "response.completed", "response": RESPONSE | {"id": "resp_1"}}]
    data = "".join(f"event: e\ndata: {json.dumps(event)}\n\n" for event in events).encode()
    replies = [read_reply(data, True, size) for size in range(1, len(data) + 1)]
    assert {(reply.events, reply.response_id) for reply in replies} == {(3, "resp_1")}


def read_all(data, size):
    reader = ReplyReader(streamed=True, parses_all=True)
    for start in range(0, len(data), size):
        reader.feed(data[start : start + size])
    return reader


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_tokens_are_counted_and_keep_alives_are_not(line_end):
    data = (
        b': a comment\n\ndata: {"id": "", "choices": [{"delta": {}}]}\n\n\n\n'
        b'data: {"id": "c", "choices": [{"delta": {"content": ""}}]}\n\n'
        b'event: e\ndata:{"choices":\n: between its lines\ndata: [{"finish_reason": "length"}]}\n\n'
        b'data: {"choices": [], "usage": {"prompt_tokens": 9}}\n\ndata: [DONE]\n\n'
    ).replace(b"\n", line_end)
    for size in range(1, len(data) + 1):
        reader = read_all(data, size)
        assert (reader.token_events, reader.is_done, reader.error) == (2, True, None)
        assert (reader.outcome().prompt_tokens, reader.outcome().reports_cached_tokens) == (9, False)


@pytest.mark.parametrize(
    ("event", "error"),
    [
        (b'{"error": {"message": "full"}}', "error in the stream: full"),
        (b'{"object": "error", "message": "full"}', "error in the stream: full"),
        (b'{"choices": [{"finish_reason": "abort"}]}', "finish reason: abort"),
        (b"<html>", "unreadable event: "),
    ],
)
def test_the_first_failure_is_kept(event, error):
    assert read_all(b'data: %b\n\ndata: {"error": "later"}\n\n' % event, 7).error.startswith(error)


@pytest.mark.parametrize("body", [b'{"error": {"message": "no"}}', b'{"error": "no"}', b'{"message": "no"}', b"no"])
def test_an_error_reply_gives_its_message(body):
    assert error_message(body) == "no"

import base64
import json
import random
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aginfer.proxy.naming import Directory
from aginfer.proxy.request import MAX_DECODED_BYTES, Item, RequestFields
from harness.apis import ROUTES
from harness.spellings import (
    CHAT,
    COMPLETIONS,
    GENERATE,
    MESSAGES,
    READ,
    RESPONSES,
    alike,
    apart,
    block,
    offered,
    request,
    user,
)

TEXT = "You are the café's <agent>.\n" * 300
IDS = list(range(1000, 3000))
ALIKE, APART = alike(TEXT, IDS), apart(TEXT, IDS)


def fingerprint(sent, headers=None):
    route, body = sent
    return Directory({}).look_up(headers or {}, body, route).prompt


def chat(*contents, **fields):
    return fingerprint(request(CHAT, messages=[user(content) for content in contents], **fields))


def same(one, other):
    return (one.size_bytes, one.digest, one.chain) == (other.size_bytes, other.digest, other.chain)


@pytest.mark.parametrize("pair", ALIKE)
def test_spellings_of_one_prompt_match(pair):
    one, other = map(fingerprint, ALIKE[pair])
    assert same(one, other) and one.tokens >= 2000


@pytest.mark.parametrize("pair", APART)
def test_prompts_that_the_engine_keeps_apart_share_nothing(pair):
    one, other = map(fingerprint, APART[pair])
    assert one.repeats(other) == other.repeats(one) == 0


@pytest.mark.parametrize("text", ["short", TEXT])
def test_each_adapter_has_its_own_namespace_however_it_is_named(text):
    assert same(chat(text, lora_path="a"), chat(text, model="default: a"))
    assert same(chat(text), chat(text, model="any name"))
    settings = [{}, {"lora_path": "a"}, {"model": "default:b"}, {"routed_dp_rank": 0}, {"routed_dp_rank": 1}]
    settings += [{"model": "s3://model"}, {"model": "s3://model", "lora_path": "a"}, {"thinking": {"type": "disabled"}}]
    prompts = [chat(text, **fields) for fields in settings]
    assert len({prompt.chain[0] for prompt in prompts}) == len(settings)
    assert not any(prompt.repeats(prompts[0]) for prompt in prompts[1:])
    assert same(fingerprint(request(CHAT, messages=[user(text)]), {"x-data-parallel-rank": "1"}), prompts[4])


def test_only_the_tool_that_a_request_insists_on_is_in_its_prompt():
    choice = {"type": "function", "function": {"name": "read"}}
    assert same(
        chat(TEXT, tools=offered(READ | {"name": "b"}, READ), tool_choice=choice), chat(TEXT, tools=offered(READ))
    )


def test_generate_tells_one_image_from_another_and_takes_more():
    first, other, more = (
        fingerprint(request(GENERATE, text=TEXT, image_data=images)) for images in ("a.png", ["b.png"], ["a.png", "b"])
    )
    assert (other.repeats(first), more.repeats(first)) == (0, first.tokens)


@pytest.mark.parametrize(
    ("route", "earlier", "later"),
    [
        (CHAT, {"messages": [user(TEXT)]}, {"messages": [user(TEXT), user("reply"), user(TEXT)]}),
        (CHAT, {"messages": [user(TEXT)]}, {"messages": [user([block(TEXT), block("and")])]}),
        (CHAT, {"messages": [TEXT]}, {"messages": [TEXT, TEXT]}),
        (COMPLETIONS, {"prompt": TEXT}, {"prompt": TEXT * 2}),
        (RESPONSES, {"input": TEXT}, {"input": [user(TEXT), {"type": "reasoning", "summary": [block("Hm.")]}]}),
        (GENERATE, {"input_ids": IDS, "text": None}, {"input_ids": IDS * 2}),
    ],
)
def test_a_continuation_repeats_the_whole_earlier_prompt(route, earlier, later):
    earlier, later = (fingerprint(request(route, **fields)) for fields in (earlier, later))
    assert later.size_bytes > earlier.size_bytes and later.repeats(earlier) == pytest.approx(earlier.tokens, abs=1)


def test_an_edit_ends_the_repeat():
    earlier = chat(TEXT, "old", TEXT)
    assert chat(TEXT, "new", TEXT).repeats(earlier) == pytest.approx(len(TEXT.encode()) / 4, abs=256)
    assert chat("12:01", TEXT, "old", TEXT).repeats(earlier) == 0


def test_a_system_message_that_the_next_turn_clears_is_left_out():
    note, reply = {"role": "system", "content": "n", "clear_at": "next_user_message"}, user("r", role="assistant")
    noted, cleared, never = (
        fingerprint(request(MESSAGES, messages=[user("a"), *rest]))
        for rest in ([note], [note, reply, user("b")], [reply, user("b")])
    )
    assert same(cleared, never) and not same(noted, chat("a"))


def image_url(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def image_source(data):
    return {"type": "image", "source": {"data": data, "media_type": "image/png", "type": "base64"}}


@pytest.mark.parametrize("image", [image_url, image_source])
def test_an_image_counts_as_a_thousand_tokens_and_is_told_from_another(image):
    one, other = (base64.b64encode(random.Random(seed).randbytes(3 << 20)).decode() for seed in (1, 2))
    first = chat([image(one)])
    assert first.tokens == pytest.approx(1024, abs=50) and same(first, chat([image_url(one)]))
    assert chat([image(other)]).repeats(first) == 0
    many = chat(*[[image(one)]] * (MAX_DECODED_BYTES // len(one) + 1))
    assert many.repeats(first) == pytest.approx(first.tokens, abs=1) and many.tokens < 6000


def test_text_that_quotes_marks_images_or_ids_counts_in_full():
    text = json.dumps({"cache_control": {}, "data": "A" * 9000, "url": "data:image/png;base64," + "A" * 9000})
    assert chat(text).size_bytes > len(text)
    assert not fingerprint(request(GENERATE, text="[1, 2]")).exact


def test_token_ids_are_counted_exactly():
    assert fingerprint(request(GENERATE, input_ids=[1, 22, 333])).tokens == 3
    assert fingerprint(request(COMPLETIONS, prompt=[[1, 2], [3]])).tokens == 3


@pytest.mark.parametrize(
    ("form", "piece"),
    [
        (b'{"messages": [%b{}]}', b"{},"),
        (b'{"messages": [{"tool_calls": [{"arguments": "{\\"a\\": [%b0]}"}]}]}', b"[],"),
        (b'{"tools": [{"parameters": [%b0]}]}', b"[],"),
        (b'{"chat_template_kwargs": {"a": [%b0]}}', b"{},"),
        (b'{"messages": [{"content": [%b{}]}]}', b'{"type":"image","source":{"data":"AAAA"}},'),
        (b'{"input_ids": [%b0]}', b"1000,"),
    ],
)
def test_a_body_of_countless_values_builds_no_object_for_each(form, piece):
    body = form % (piece * ((8 << 20) // len(piece)))
    tracemalloc.start()
    fingerprint((CHAT, body))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 5 * len(body)


@pytest.mark.parametrize("form", [b'{"messages": %b}', b'{"tools": [{"format": %b}]}', b'{"cache_salt": [%b, 1]}'])
def test_nesting_of_any_depth_is_taken(form):
    for depth in range(300, 600):
        assert fingerprint((CHAT, form % (b'[{"content":' * depth + b'"x"' + b"}]" * depth))).size_bytes >= 0


WORDS = st.sampled_from(
    ["", "user", "tool", "assistant", "text", "image", "tool_use", "reasoning", "none", "{}", "a:b"]
)
KEYS = st.sampled_from([*Item.__struct_fields__, "n", "effort", "url"])
VALUES = st.recursive(
    st.none() | st.integers(-1, 3) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.sampled_from(ROUTES), st.dictionaries(st.sampled_from(RequestFields.__struct_fields__), VALUES))
def test_any_body_has_one_fingerprint(route, body):
    sent = route, json.dumps(body).encode()
    assert same(fingerprint(sent), fingerprint(sent))

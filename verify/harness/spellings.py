"""Pairs of requests that the engine takes for the same prompt, and pairs that it keeps apart.

The daemon's tests and a stage on the real engine go through the same pairs, which keeps the two in step.
"""

import json

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS, GENERATE = "/v1/completions", "/generate"
MARK = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
READ = {"name": "read", "description": "Reads a café's <menu>.", "parameters": SCHEMA, "strict": False}
ARGUMENTS = {"a": "é", "b": 2}
_LIMITS = {CHAT: "max_tokens", MESSAGES: "max_tokens", COMPLETIONS: "max_tokens", RESPONSES: "max_output_tokens"}


def request(route, dumps=json.dumps, **fields):
    limit = {_LIMITS[route]: 1, "model": "default"} if route in _LIMITS else {"sampling_params": {"max_new_tokens": 1}}
    return route, dumps(limit | fields).encode()


def block(text, kind="text", **members):
    return {"type": kind, "text": text} | members


def user(content, **members):
    return {"role": "user", "content": content} | members


def offered(*functions):
    return [{"type": "function", "function": function} for function in functions]


def _unescaped(body):
    return json.dumps(body, ensure_ascii=False, separators=(",", ":"))


def _escaped(body):
    return json.dumps(body, indent="\t").replace("<", "\\u003c").replace("e ", "\\u0065 ")


def _reversed(members):
    return dict(reversed(members.items()))


def _chat(text, **fields):
    return request(CHAT, messages=[user(text)], **fields)


def _chat_with_call(text, arguments=None, content=None, **fields):
    call = {"id": "c1", "type": "function", "function": {"name": "read", "arguments": json.dumps(ARGUMENTS)}}
    call["function"]["arguments"] = arguments or call["function"]["arguments"]
    reply = {"role": "assistant", "content": content, "tool_calls": [call]}
    messages = [user("Go."), reply, {"role": "tool", "tool_call_id": "c1", "content": text}]
    return request(CHAT, messages=messages, **{"tools": offered(READ)} | fields)


def _messages_with_call(result, marks):
    call = {"type": "tool_use", "id": "c1", "name": "read", "input": ARGUMENTS} | marks
    answer = {"type": "tool_result", "tool_use_id": "c1", "content": result} | marks
    tool = {"input_schema": SCHEMA, "description": READ["description"], "name": "read"} | marks
    messages = [user("Go."), {"role": "assistant", "content": [call]}, user([answer])]
    return request(MESSAGES, messages=messages, tools=[tool])


def _responses_with_call(output, **echoed):
    call = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": json.dumps(ARGUMENTS)} | echoed
    items = [user("Go."), call, {"type": "function_call_output", "call_id": "c1", "output": output}]
    return request(RESPONSES, input=items, tools=[{"type": "function"} | READ])


def alike(text, ids):
    """Each difference comes before `text` or within it, so a pair that was not alike would miss most of it."""
    plain, called, system = _chat(text), _chat_with_call(text), {"role": "system", "content": "Be\nbrief."}
    messages, instructed = request(MESSAGES, messages=[user(text)]), request(CHAT, messages=[system, user(text)])
    nulls = dict.fromkeys(("tools", "cache_salt", "lora_path", "input_ids", "chat_template_kwargs"))
    item = user([block(text, "input_text")], type="message", id="msg_1", status="completed")
    return {
        "one block": (plain, _chat([block(text, **MARK)])),
        "one marked block, in Messages": (request(MESSAGES, messages=[user([block(text, **MARK)])]), messages),
        "two blocks": (_chat(f"Well. {text}"), _chat([block("Well."), block(text)])),
        "no spaces or escapes": (called, _chat_with_call(text, dumps=_unescaped)),
        "more spaces and escapes": (called, _chat_with_call(text, dumps=_escaped)),
        "key order": (plain, request(CHAT, messages=[_reversed(user([_reversed(block(text))]))])),
        "nulls": (plain, request(CHAT, messages=[user(text, name=None, tool_calls=None)], **nulls)),
        "empty settings": (plain, _chat(text, tools=[], cache_salt="", chat_template_kwargs={})),
        "sampling": (plain, _chat(text, temperature=0.5, user="u", stop=["x"], prompt_cache_key="k")),
        "another API's fields": (messages, request(MESSAGES, messages=[user(text)], extra_key="k", prompt="p")),
        "arguments": (called, _chat_with_call(text, arguments=_unescaped(ARGUMENTS), content="")),
        "tools that are not offered": (plain, _chat(text, tools=offered(READ), tool_choice="none")),
        "nulls in a tool": (
            _chat(text, tools=offered({"name": "f"})),
            _chat(text, tools=offered({"strict": None, "name": "f", "description": None})),
        ),
        "a server's tool": (
            messages,
            request(MESSAGES, messages=[user(text)], tools=[{"type": "web_search_20250305", "name": "web_search"}]),
        ),
        "a choice of tools": (called, _chat_with_call(text, tool_choice="auto", parallel_tool_calls=False)),
        "a result's blocks": (_messages_with_call(text, {}), _messages_with_call([block(text)], MARK)),
        "system blocks": (
            instructed,
            request(MESSAGES, system=[block("Be", **MARK), block("brief.")], messages=[user(text)]),
        ),
        "instructions": (instructed, request(RESPONSES, instructions="Be\nbrief.", input=text)),
        "an item": (
            request(RESPONSES, input=text),
            request(RESPONSES, input=[item], text={"format": {"type": "text"}}),
        ),
        "an echoed call": (
            _responses_with_call(text),
            _responses_with_call([block(text, "input_text")], id="fc_1", status="completed"),
        ),
        "a call in Chat and Messages": (called, _messages_with_call(text, {})),
        "a call in Chat and Responses": (called, _responses_with_call(text)),
        "the order of template arguments": (
            _chat(text, chat_template_kwargs={"persona": "a", "mood": "b"}),
            _chat(text, chat_template_kwargs={"mood": "b", "persona": "a"}),
        ),
        "two words for effort": (_chat(text, reasoning_effort="low"), _chat(text, reasoning={"effort": "low"})),
        "a batch of one": (
            request(COMPLETIONS, prompt=text, cache_salt="s"),
            request(GENERATE, dumps=_escaped, text=[text], cache_salt=["s"]),
        ),
        "token ids": (request(GENERATE, input_ids=ids), request(COMPLETIONS, dumps=_escaped, prompt=[ids])),
    }


def apart(text, ids):
    plain, tooled = _chat(text), _chat(text, tools=offered(READ))
    bodies = {
        CHAT: {"messages": [user(text)]},
        MESSAGES: {"messages": [user(text)]},
        RESPONSES: {"input": text},
        COMPLETIONS: {"prompt": text},
        GENERATE: {"input_ids": ids},
    }
    pairs = {
        f"{key} on {route}": (request(route, **body, **{key: "a"}), request(route, **body, **{key: "b"}))
        for route, body in bodies.items()
        for key in ("cache_salt", "extra_key")
        if (route, key) != (MESSAGES, "extra_key")
    }
    reordered = READ | {"parameters": _reversed(SCHEMA)}
    return pairs | {
        "a salt and none": (plain, _chat(text, cache_salt="a")),
        "a salt and a key": (_chat(text, cache_salt="a"), _chat(text, extra_key="a")),
        "template arguments": (plain, _chat(text, chat_template_kwargs={"persona": "a"})),
        "effort": (_chat(text, reasoning_effort="low"), _chat(text, reasoning_effort="high")),
        "effort in Messages": tuple(
            request(MESSAGES, messages=[user(text)], output_config={"effort": effort}) for effort in ("low", "high")
        ),
        "effort in Responses": tuple(
            request(RESPONSES, input=text, reasoning={"effort": effort}) for effort in ("low", "high")
        ),
        "a role": (plain, request(CHAT, messages=[{"role": "system", "content": text}, user("Go.")])),
        "a template and none": (plain, request(COMPLETIONS, prompt=text)),
        "the order of a schema": (tooled, _chat(text, tools=offered(reordered))),
        "the order of arguments": (_chat_with_call(text), _chat_with_call(text, json.dumps(_reversed(ARGUMENTS)))),
        "tools withdrawn": (tooled, _chat(text, tools=offered(READ), tool_choice="none")),
    }

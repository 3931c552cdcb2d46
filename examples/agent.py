"""A tool-calling agent: python examples/agent.py "What is 1234 times 5678?"

The engine needs a model that calls tools, and SGLang's --tool-call-parser for that model.
"""

import argparse
import json
import operator
import os
import uuid
from typing import Any

import httpx
from openai import OpenAI

OPERATIONS = {"add": operator.add, "multiply": operator.mul}
NUMBERS = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}, "required": ["a", "b"]}
TOOLS: list[Any] = [
    {"type": "function", "function": {"name": name, "description": f"{name} two numbers", "parameters": NUMBERS}}
    for name in OPERATIONS
]
MAX_TURNS = 8


def run_tool(name: str, arguments: str) -> str:
    """A mistake goes back to the model, which can try again."""
    try:
        values = json.loads(arguments)
        return f"{OPERATIONS[name](float(values['a']), float(values['b'])):.15g}"
    except (KeyError, TypeError, ValueError) as error:
        return f"error: {error!r}"


def answer(client: OpenAI, question: str, max_tokens: int) -> str:
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        reply = client.chat.completions.create(model="default", messages=messages, tools=TOOLS, max_tokens=max_tokens)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        # Only ever appending keeps the earlier prompt a prefix of the next, and so in the cache.
        messages.append(message.to_dict())
        for call in (call for call in message.tool_calls if call.type == "function"):
            result = run_tool(call.function.name, call.function.arguments)
            print(f"{call.function.name}({call.function.arguments}) = {result}")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    raise SystemExit(f"No answer after {MAX_TURNS} turns.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8300", help="the daemon")
    parser.add_argument("--max-tokens", type=int, default=256, help="for each reply")
    options = parser.parse_args()

    # Naming the program and releasing it are both optional. The base URL is all that aginfer needs.
    key, name = os.environ.get("OPENAI_API_KEY", "none"), {"x-aginfer-program": f"example-{uuid.uuid4().hex[:8]}"}
    with OpenAI(base_url=f"{options.url}/v1", api_key=key, default_headers=name) as client:
        print(answer(client, options.question, options.max_tokens))
    httpx.post(f"{options.url}/programs/release", headers=name | {"authorization": f"Bearer {key}"})


if __name__ == "__main__":
    main()

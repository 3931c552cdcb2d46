"""OpenAI's and Anthropic's SDKs, pointed at a server."""

import contextlib

import anthropic
import openai


@contextlib.asynccontextmanager
async def sdk_clients(server):
    url, options = str(server.base_url).rstrip("/"), {"api_key": "key", "max_retries": 0}
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", **options) as oai,
        anthropic.AsyncAnthropic(base_url=url, **options) as ant,
    ):
        yield oai, ant

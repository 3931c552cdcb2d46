"""Streamed chat completions over HTTP."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable

import aiohttp
import msgspec

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.settings import Group
from aginfer.protocol import PROGRAM_HEADER
from aginfer.proxy.reply import ReplyReader, error_message

KEEP_ALIVE_S = 2.0  # Uvicorn drops an idle connection after 5 s, and a request that races with that is lost.
CONTACT_TIMEOUT_S = 15.0
DRAIN_TIMEOUT_S = 1.0
CAUSE_CHARS = 200


class ServerError(Exception):
    """The server cannot be benchmarked. The message is meant for the user."""


class _TurnFailed(Exception):
    pass


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class ChatClient:
    def __init__(self, session: aiohttp.ClientSession, api_url: str, model: str, api_key: str | None) -> None:
        self.model = model
        self._session = session
        self._url = f"{api_url}/chat/completions"
        self._api_key = api_key
        self._head = b'{"model":%b,"messages":[{"role":"user","content":"' % msgspec.json.encode(model)

    async def send(
        self,
        prompt: bytes,
        program: str | None,
        record: TurnRecord,
        clock: Callable[[], float],
        group: Group | None = None,
    ) -> None:
        """Makes one call and notes its course, failure included, in `record`. `prompt` must need no JSON escapes."""
        # Whatever varies comes after the prompt, so that a growing prompt extends the previous body.
        body = (
            b'%b%b"}],"max_tokens":%d,"temperature":0,"ignore_eos":true,'
            b'"stream":true,"stream_options":{"include_usage":true}}'
        ) % (self._head, prompt, record.output_tokens)
        headers = {"content-type": "application/json"} | ({PROGRAM_HEADER: program} if program else {})
        api_key = self._api_key
        if group and group.key:
            api_key = os.environ.get(f"AGINFER_BENCH_API_KEY_{group.key}", group.key).strip()
            headers["authorization"] = f"Bearer {api_key}"
        if group and group.traffic_class:
            headers["x-aginfer-class"] = group.traffic_class
        try:
            async with self._session.post(self._url, data=body, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    raise _TurnFailed(f"HTTP {response.status}: {error_message(await response.read())}")
                await _read_stream(response.content, record, clock)
                record.done_s = clock()
                # Only a reply that was read to its end frees its connection for the next turn.
                with contextlib.suppress(aiohttp.ClientError, OSError):
                    async with asyncio.timeout(DRAIN_TIMEOUT_S):
                        await response.read()
        except (_TurnFailed, aiohttp.ClientError, OSError) as error:
            cause = str(error) if isinstance(error, _TurnFailed) else f"{type(error).__name__}: {error}"
            # Servers quote a key that they refuse, and causes end up in the result file.
            cause = cause.replace(api_key, "***") if api_key else cause
            record.error = " ".join(cause.split())[:CAUSE_CHARS]
            record.done_s = clock()


@contextlib.asynccontextmanager
async def connect(url: str, model: str | None, api_key: str | None) -> AsyncIterator[ChatClient]:
    api_url = url.rstrip("/").removesuffix("/v1") + "/v1"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_S),
        timeout=aiohttp.ClientTimeout(total=None),
        headers={"authorization": f"Bearer {api_key}"} if api_key else None,
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=False,
    ) as session:
        yield ChatClient(session, api_url, await _find_model(session, f"{api_url}/models", model), api_key)


async def _find_model(session: aiohttp.ClientSession, url: str, model: str | None) -> str:
    """Asks even when the model is known, to learn before the run that nothing is listening."""
    try:
        async with asyncio.timeout(CONTACT_TIMEOUT_S), session.get(url, allow_redirects=False) as response:
            body = await response.read()
    except (aiohttp.ClientError, OSError) as error:
        cause = str(error) or f"no answer in {CONTACT_TIMEOUT_S:g} s"
        raise ServerError(f"Cannot reach {url}. Is the server running? ({cause})") from None
    if model:
        return model
    if response.status != 200:
        advice = "Check --api-key" if response.status in (401, 403) else "Check --url, or name the model with --model"
        raise ServerError(f"{url} answered HTTP {response.status}. {advice}.")
    try:
        return msgspec.json.decode(body, type=_Models).data[0].id
    except (ValueError, IndexError):
        raise ServerError(f"{url} lists no model. Check --url, or name the model with --model.") from None


async def _read_stream(stream: aiohttp.StreamReader, record: TurnRecord, clock: Callable[[], float]) -> None:
    reader = ReplyReader(streamed=True, parses_all=True)
    while not reader.is_done:
        chunk, token_events = await stream.readany(), reader.token_events
        # The line ends stand in for the blank line that some servers omit after their last event.
        reader.feed(chunk or b"\n\n")
        if reader.error:
            raise _TurnFailed(reader.error)
        if reader.token_events > token_events:
            record.note_token(clock())
        if not chunk and not reader.is_done:
            raise _TurnFailed("the stream ended without [DONE]")
    if not reader.token_events or (reply := reader.outcome()) is None:
        raise _TurnFailed("the stream held no token")
    record.served_prompt_tokens = reply.prompt_tokens
    record.output_tokens = reply.output_tokens or record.output_tokens
    record.cached_tokens = reply.cached_tokens if reply.reports_cached_tokens else None

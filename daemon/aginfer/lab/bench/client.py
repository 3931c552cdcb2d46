"""Streamed chat completions over HTTP."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
import msgspec

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.settings import Group
from aginfer.lab.bench.sse import EventParser
from aginfer.protocol import PROGRAM_HEADER

KEEP_ALIVE_S = 2.0  # Uvicorn drops an idle connection after 5 s, and a request that races with that is lost.
CONTACT_TIMEOUT_S = 15.0
DRAIN_TIMEOUT_S = 1.0
CAUSE_CHARS = 200


class ServerError(Exception):
    """The server cannot be benchmarked. The message is meant for the user."""


class _TurnFailed(Exception):
    pass


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None
    message: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_decode_event = msgspec.json.Decoder(_Event).decode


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
                    raise _TurnFailed(f"HTTP {response.status}: {_error_text(await response.read())}")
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
    parser = EventParser()
    while True:
        chunk = await stream.readany()
        now_s = clock()
        # The line ends stand in for the blank line that some servers omit after their last event.
        for data in parser.feed(chunk or b"\n\n"):
            if data.strip() != b"[DONE]":
                _note_event(data, record, now_s)
            elif record.first_token_s is None:
                raise _TurnFailed("the stream held no token")
            else:
                return
        if not chunk:
            raise _TurnFailed("the stream ended without [DONE]")


def _note_event(data: bytes, record: TurnRecord, now_s: float) -> None:
    try:
        event = _decode_event(data)
    except ValueError as error:
        raise _TurnFailed(f"unreadable event: {error}") from None
    if event.error is not None or event.object == "error":
        raise _TurnFailed(f"error in the stream: {_error_text(data)}")
    if event.choices:
        if (reason := event.choices[0].finish_reason) in ("abort", "error"):
            raise _TurnFailed(f"finish reason: {reason}")
        # Empty text counts: a token need not decode to any, and SGLang sends no choice before the first one exists.
        record.note_token(now_s)
    if usage := event.usage:
        record.served_prompt_tokens = usage.prompt_tokens
        record.output_tokens = usage.completion_tokens or record.output_tokens
        if usage.prompt_tokens_details:
            record.cached_tokens = usage.prompt_tokens_details.cached_tokens


def _error_text(body: bytes) -> str:
    try:
        event = _decode_event(body)
    except ValueError:
        return body.decode(errors="replace")
    message = event.error.get("message") if isinstance(event.error, dict) else event.error or event.message
    return str(message) if message else body.decode(errors="replace")

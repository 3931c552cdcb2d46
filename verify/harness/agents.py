"""Closed-loop agents that know the right answers, and accept nothing else but a clear error."""

import asyncio
import contextlib
import itertools
import json
import random
from collections import Counter

import httpx

from harness.clients import PROBED, Answer, greedy, tokens
from harness.stages import until

NEW_TOKENS = 6
_PROGRAMS, _CLIENTS = 16, 4
_MAX_TURNS = 20_000


class Agents:
    """Their prompts together are nearly three times the size of HBM."""

    def __init__(self, seed, coding_error=0.0, keys=({},)):
        """They take turns at the `keys`, each of which is a request's headers."""
        self._coding_error, self._fields = coding_error, PROBED if coding_error else {}
        self.largest_error = 0.0
        self._rng = random.Random(seed)
        system = tokens(128, f"{seed}-system")
        self.prompts = {f"agent-{n}": system + tokens(675, f"{seed}-{n}") for n in range(_PROGRAMS)}
        self.keys = dict(zip(self.prompts, itertools.cycle(keys)))
        self.endings = Counter()
        self._references, self._tasks = {}, []

    async def learn_answers(self, engine):
        for name, prompt in self.prompts.items():
            fields = self._fields | {"cache_salt": f"reference-{name}"}
            self._references[name] = await engine.turn(None, prompt, NEW_TOKENS, **fields)

    def body(self, name, stream, new_tokens=NEW_TOKENS):
        fields = {"program_id": name, "stream": stream, "return_logprob": True}
        return {"input_ids": self.prompts[name], "sampling_params": greedy(new_tokens)} | fields | self._fields

    async def ask(self, daemon, name, stream):
        try:
            reply = await daemon.post("/generate", json=self.body(name, stream), headers=self.keys[name])
        except (httpx.NetworkError, httpx.RemoteProtocolError):
            return "connection lost"
        if reply.status_code != 200:
            assert reply.status_code in (502, 503) and reply.json()["error"]["message"], reply.text
            return str(reply.status_code)
        self.check(name, reply.content, stream)
        return "right"

    def check(self, name, content, stream):
        if stream:
            *_, content, done = (line[6:] for line in content.splitlines() if line.startswith(b"data: "))
            assert done == b"[DONE]", "a cut stream looked complete"
        answer, reference = Answer.of(json.loads(content)["meta_info"]), self._references[name]
        if self._coding_error:
            self.largest_error = max(self.largest_error, answer.distance(reference))
        is_right = self.largest_error <= self._coding_error if self._coding_error else answer.same_as(reference)
        assert is_right, f"{name}: {answer} is not {reference}"

    async def are_served(self, turns=_CLIENTS + 1):
        target = self.endings["right"] + turns

        def reached():
            for task in self._tasks:
                assert not task.done() or task.result()
            return self.endings["right"] >= target

        await until(reached, "the agents are served again", 120)

    @contextlib.asynccontextmanager
    async def running(self, daemon):
        stopping = asyncio.Event()

        async def client(rng):
            for _ in range(_MAX_TURNS):
                if stopping.is_set():
                    return
                ending = await self.ask(daemon, rng.choice(list(self.prompts)), stream=rng.random() < 0.5)
                self.endings[ending] += 1
                await asyncio.sleep(0 if ending == "right" else 0.25)

        self._tasks = [asyncio.create_task(client(random.Random(self._rng.random()))) for _ in range(_CLIENTS)]
        try:
            yield
            stopping.set()
            await asyncio.gather(*self._tasks)
        finally:
            for task in self._tasks:
                task.cancel()

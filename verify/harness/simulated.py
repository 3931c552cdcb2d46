"""The simulator's engine behind the plugin's routes, so that one client drives it and the real engine alike."""

import contextlib
import math

import httpx
import msgspec

from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.request import BlockPrompt, Request
from aginfer.lab.simulator.run import POLICIES
from aginfer.lab.traces.model import to_runs
from aginfer.protocol import HintsRequest, MarksRequest, MigrateRequest
from harness.clients import Answer, EngineClient
from harness.engines import HBM_TOKENS

BLOCK_TOKENS = 16
LONG_REPLY_TOKENS = 2000


class SimulatedClient(EngineClient):
    """It has the sizes of the shared real engine. Its time passes only while a caller waits for something."""

    def __init__(self):
        super().__init__("http://simulated", transport=httpx.MockTransport(self._route))
        self._clock = Clock()
        hardware = Hardware(hbm_tokens=HBM_TOKENS, dram_tokens=2 * HBM_TOKENS, disk_tokens=1000 * HBM_TOKENS)
        self._engine = Engine(self._clock, hardware, POLICIES["aginfer"])
        self._blocks = {}

    async def turn(self, program, prompt, new_tokens=6):
        record = self._submit(program, prompt, new_tokens)
        await self.settled()
        return Answer([], [], {"any": record.cached_tokens}, httpx.Headers())

    @contextlib.asynccontextmanager
    async def decoding(self, program, prompt):
        record = self._submit(program, prompt, LONG_REPLY_TOKENS)
        self._tick_until(lambda: record.first_token_s is not None)
        yield
        await self.settled()

    async def sleep(self, seconds):
        self._clock.run_until(self._clock.now + seconds)

    async def settled(self):
        while self._clock.next_event_at < math.inf:
            self._clock.run_until(self._clock.next_event_at)

    def _tick_until(self, condition):
        while not condition():
            # With no event ahead, the engine would decode a whole reply in one step.
            self._clock.call_later(0.02, lambda: None)
            self._clock.run_until(self._clock.now + 0.01)

    def _submit(self, program, tokens, new_tokens):
        ids, chain = [], None
        for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
            ids.append(chain := self._blocks.setdefault((chain, *tokens[end - BLOCK_TOKENS : end]), len(self._blocks)))
        record = TurnRecord(program=program, prompt_tokens=len(tokens), output_tokens=new_tokens, sent_s=0.0)
        prompt = BlockPrompt(to_runs(ids), BLOCK_TOKENS, len(tokens))
        self._engine.submit(Request(record, prompt, "length", "", None, lambda: None))
        return record

    def _route(self, request):
        replies = []
        self._engine.between_steps(lambda: replies.append(self._answer(request.url.path, request.content)))
        self._tick_until(lambda: replies)
        return httpx.Response(200, content=msgspec.json.encode(replies[0]))

    def _answer(self, path, body):
        plugin = self._engine.plugin
        match path.removeprefix("/aginfer/"):
            case "state":
                return self._engine.state()
            case "hints":
                return plugin.put_hints(msgspec.json.decode(body, type=HintsRequest).hints)
            case "program_paused":
                return plugin.put_marks(msgspec.json.decode(body, type=MarksRequest).marks)
            case "migrate":
                return plugin.migrate(msgspec.json.decode(body, type=MigrateRequest).actions)
        raise NotImplementedError(path)

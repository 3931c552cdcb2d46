"""SGLang's scheduler: prefill before decode, in chunks, with control messages read between steps."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Literal

from msgspec.structs import replace

from aginfer.lab.simulator.cache import Cache
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.disk import Disk
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.plugin import Plugin
from aginfer.lab.simulator.request import Request
from aginfer.lab.simulator.tree import Node
from aginfer.protocol import EngineState, Work
from aginfer.rules import DecodePacer, next_prefill

_SWEEP_INTERVAL_S = 2.0
_MAX_READS = 8
_MATCHED_QUEUE = 128
"""SGLang refreshes the prefixes of no more requests than this, and past it `hrrn` falls back to first-come order."""
_REFRESH_INTERVAL = 32
"""In first-come order, it makes the queued prefixes recently used once in this many rounds, the head's last."""


@dataclass(frozen=True, kw_only=True)
class EngineFlags:
    write_back: bool = True
    order: Literal["fcfs", "shortest-prefill-first", "hrrn"] = "fcfs"
    aging_factor: float = 0.0
    never_evicts: bool = False
    paced: bool = False
    """While hints are live, the plugin copies ended turns to DRAM, and decodes between prefills and beside loads."""


@dataclass(eq=False, slots=True)
class _Job:
    request: Request
    tip: Node
    arrived_at_tokens: int
    """The engine's count of prefilled tokens, which is the clock that SGLang ages requests by."""
    private_tokens: int
    prefill_tokens: int = 0
    """Still to do."""
    generated_tokens: int = 0
    reads: int = 0


class Engine:
    def __init__(self, clock: Clock, hardware: Hardware, flags: EngineFlags) -> None:
        self._clock = clock
        self._hardware = hardware
        self._flags = flags
        hbm_tokens = 2**62 if flags.never_evicts else hardware.hbm_tokens
        self.cache = Cache(hbm_tokens, hardware.dram_tokens, write_back=flags.write_back)
        self.disk = Disk(clock, hardware, self.cache)
        self.plugin = Plugin(clock, self.cache, self.disk)
        if hardware.disk_tokens:
            self.cache.on_backup = self.disk.back_up
        self._inbox: list[Callable[[], None]] = []
        self._queue: list[_Job] = []
        self._chunked: _Job | None = None
        self._running: list[_Job] = []
        self._prefilled_tokens = 0
        self._pacer = DecodePacer()
        self._prefills, self._decodes = Work(), Work()
        self._busy = False
        self._sorts = count()
        self._swept_at = self._tokenizer_free_at = self._copied_at = self._loaded_at = 0.0
        self._loading: list[_Job] = []
        """Those whose loads run beside decoding. Their paths are pinned until all have landed."""
        self._stall_s = 0.0
        """What the next step waits for the evictions that made room for them."""

    def submit(self, request: Request) -> None:
        now = self._clock.now
        tokenize_s = request.prompt.tokens * self._hardware.tokenize_token_s
        self._tokenizer_free_at = max(now, self._tokenizer_free_at) + tokenize_s
        self._clock.call_later(
            self._tokenizer_free_at - now, lambda: self.between_steps(lambda: self._enqueue(request))
        )

    def between_steps(self, action: Callable[[], None]) -> None:
        self._inbox.append(action)
        if not self._busy:
            self._step()

    def state(self) -> EngineState:
        state = self.plugin.state(len(self._running), len(self._queue) + (self._chunked is not None))
        state.ranks[0].prefill, state.ranks[0].decode = copy.copy(self._prefills), copy.copy(self._decodes)
        return state

    def totals(self) -> tuple[Work, Work]:
        """Of prefill and of decoding, as SGLang gives them with no plugin."""
        return replace(self._prefills, attended=0), replace(self._decodes, attended=0)

    @property
    def _is_paced(self) -> bool:
        return self._flags.paced and bool(self.cache.priorities)

    def _enqueue(self, request: Request) -> None:
        tip = self.cache.tree.insert(request.prompt, request.context)
        tip.add_requests(1)
        private_tokens = request.prompt.tokens - tip.end + request.record.output_tokens
        job = _Job(request, tip, self._prefilled_tokens, private_tokens)
        if not self._wait_for_disk(job):
            self._queue.append(job)

    def _wait_for_disk(self, job: _Job) -> bool:
        # The daemon knows what a context that it values has on disk, and has chosen not to read it.
        if self.cache.is_valued(job.request.context) and self.plugin.has_tip_on_disk(job.request.context):
            return False
        job.reads += 1
        rejoin = partial(self.between_steps, partial(self._queue.append, job))
        return job.reads <= _MAX_READS and self.disk.read(job.tip, rejoin)

    def _step(self) -> None:
        self._busy = True
        while self._inbox:
            self._inbox.pop(0)()
        if self._clock.now - self._swept_at > _SWEEP_INTERVAL_S:
            self._swept_at = self._clock.now
            self.plugin.sweep()
        for job in [job for job in self._queue if job.request.has_left]:
            self._queue.remove(job)
            job.tip.add_requests(-1)
        if self._clock.now >= self._loaded_at:
            self._land_loads()
        if self._is_paced and self._running and self._clock.now >= self._copied_at:
            self._load_ahead()
        is_deferred = self._defers_prefill(self._clock.now) and bool(self._queue or self._chunked)
        self._busy = (not is_deferred and self._prefill()) or self._decode(is_deferred)

    def _defers_prefill(self, at: float) -> bool:
        return self._asks(self._pacer, at) and self._is_paced

    def _asks(self, pacer: DecodePacer, at: float) -> bool:
        return pacer.defers(len(self._running), is_copying=at < self._copied_at, is_loading=at < self._loaded_at)

    def _load_ahead(self) -> None:
        hardware, cache = self._hardware, self.cache
        written_before, loaded_tokens, chosen = cache.written_back_tokens, 0, []
        needs = ((job, self._tokens_to_start(job), self._missing_tokens(job)) for job in self._queue)
        chunk_tokens = hardware.chunk_tokens - (self._chunked.prefill_tokens if self._chunked else 0)
        for job in next_prefill(needs, hardware.hbm_tokens - cache.locked_tokens, chunk_tokens):
            # So that no load evicts what an earlier request needs.
            cache.pin(job.tip)
            chosen.append(job)
            if any(node.cached > node.in_hbm for node in job.tip.lineage()):
                self._note_queue()
                loaded_tokens += cache.fill(job.tip, cache.cached_tokens(job.tip))
                cache.pin(job.tip)
                self._loading.append(job)
        for job in chosen:
            cache.unpin(job.tip)
        if loaded_tokens:
            self._stall_s += (cache.written_back_tokens - written_before) * hardware.copy_token_s
            starts_at = max(self._clock.now + self._stall_s, self._loaded_at)
            self._loaded_at = starts_at + loaded_tokens * hardware.copy_token_s

    def _land_loads(self) -> None:
        self.cache.loading.clear()
        while self._loading:
            self.cache.unpin(self._loading.pop().tip)

    def _take_stall_s(self) -> float:
        stall_s, self._stall_s = self._stall_s, 0.0
        return stall_s

    def _prefill(self) -> bool:
        if not self._queue and not self._chunked:
            return False
        hardware, cache = self._hardware, self.cache
        self._sort_queue()
        self._land_loads()
        written_before, loaded_tokens = cache.written_back_tokens, 0
        batch: list[tuple[_Job, int]] = []
        budget = hardware.chunk_tokens
        if self._chunked:
            job = self._chunked
            batch.append((job, min(job.prefill_tokens, budget - self._tokens_ahead_of(job))))
            budget -= batch[0][1]
            self._chunked = job if batch[0][1] < job.prefill_tokens else None
        while self._queue and budget > 0 and self._fits(job := self._queue[0]):
            if self.disk.readable_tokens(job.tip) and self._wait_for_disk(job):
                del self._queue[0]
                continue
            job.prefill_tokens = self._missing_tokens(job)
            if job.prefill_tokens > budget:
                if self._chunked:
                    break
                self._chunked = job
            loaded_tokens += self._start(job)
            del self._queue[0]
            batch.append((job, min(job.prefill_tokens, budget)))
            budget -= batch[-1][1]
        if not batch:
            return False

        compute_s, longest, spans = hardware.prefill_base_s, 0, []
        for job, tokens in batch:
            start = job.request.prompt.tokens - job.prefill_tokens
            end = start + tokens
            cache.fill(job.tip, end)
            job.prefill_tokens -= tokens
            self._prefilled_tokens += tokens
            compute_s += hardware.compute_s(start, end)
            longest = max(longest, start)
            spans.append((start, end))
        compute_s += hardware.prefill_context_s * longest
        # A load runs layer by layer beside the forward pass, but a write-back has to finish before it.
        step_s = max(compute_s, loaded_tokens * hardware.copy_token_s)
        step_s += (cache.written_back_tokens - written_before) * hardware.copy_token_s
        step_s += max(0.0, self._copied_at - self._clock.now, self._loaded_at - self._clock.now) + self._take_stall_s()
        self._prefills.add(spans, step_s)
        is_full = bool(self._queue) and not self._chunked and not self._fits(self._queue[0])
        self._pacer.on_prefill(left_some_out=is_full)
        self._clock.call_later(step_s, lambda: self._end_prefill([job for job, _ in batch if not job.prefill_tokens]))
        return True

    def _missing_tokens(self, job: _Job) -> int:
        return max(1, job.request.prompt.tokens - self.cache.cached_tokens(job.tip))

    def _fits(self, job: _Job) -> bool:
        return self.cache.locked_tokens + self._tokens_to_start(job) <= self._hardware.hbm_tokens

    def _tokens_to_start(self, job: _Job) -> int:
        return self.cache.tokens_to_lock(job.tip) + job.private_tokens

    def _start(self, job: _Job) -> int:
        cache, record = self.cache, job.request.record
        self._note_queue()
        record.cached_tokens = record.prompt_tokens - job.prefill_tokens
        self.plugin.claim(job.request.context, job.tip)
        cache.lock(job.tip, job.private_tokens)
        return cache.fill(job.tip, record.cached_tokens)

    def _note_queue(self) -> None:
        if self.cache.priorities:
            self.cache.queued_contexts = {queued.request.context for queued in self._queue}

    def _sort_queue(self) -> None:
        order = self._flags.order
        if order == "fcfs" or (order == "hrrn" and len(self._queue) > _MATCHED_QUEUE):
            self._queue.sort(key=lambda job: job.arrived_at_tokens)
            if self._queue and next(self._sorts) % _REFRESH_INTERVAL == 0:
                self._touch(self._queue[:_MATCHED_QUEUE][::-1])
            return
        self._touch(self._queue)
        for job in self._queue:
            job.prefill_tokens = self._missing_tokens(job)
        self._queue.sort(key=self._rank)

    def _touch(self, jobs: list[_Job]) -> None:
        for job in jobs:
            self.cache.touch(job.tip)

    def _rank(self, job: _Job) -> float:
        waited_tokens = self._prefilled_tokens - job.arrived_at_tokens
        if self._flags.order == "hrrn":
            return -waited_tokens / job.prefill_tokens
        return job.prefill_tokens - self._flags.aging_factor * waited_tokens

    def _tokens_ahead_of(self, chunked: _Job) -> int:
        """Shortest-prefill-first keeps part of each chunk for the queued requests that outrank it."""
        tokens = 0
        if self._flags.order == "shortest-prefill-first":
            for job in self._queue:
                if self._rank(job) >= self._rank(chunked) or tokens + job.prefill_tokens >= self._hardware.chunk_tokens:
                    break
                tokens += job.prefill_tokens
        return tokens

    def _end_prefill(self, jobs: list[_Job]) -> None:
        self._land_loads()
        self._running += jobs
        for job in jobs:
            job.generated_tokens = 1
            job.request.record.note_token(self._clock.now)
            job.request.on_first_token()
        self._retire()

    def _decode(self, is_deferring: bool) -> bool:
        """Runs as many steps at once as nothing could come between."""
        if not self._running:
            return False
        context = sum(job.request.prompt.tokens + job.generated_tokens for job in self._running)
        step_s = self._hardware.decode_step_s(context)
        steps = min(job.request.record.output_tokens - job.generated_tokens for job in self._running)
        now, quiet_until = self._clock.now + self._take_stall_s(), self._clock.next_event_at
        if now < self._loaded_at:
            step_s, quiet_until = step_s * (1 + self._hardware.load_drag), min(quiet_until, self._loaded_at)
        if now < self._copied_at and self._queue:
            quiet_until = min(quiet_until, self._copied_at)
        if (quiet_s := quiet_until - now) < steps * step_s:
            steps = max(1, math.ceil(quiet_s / step_s))
        for step in range(1, steps):
            # The pacer is asked once a step, as in the engine. With no prefill waiting, its answer does not matter.
            if not self._asks(copy.copy(self._pacer), now + step * step_s):
                steps = step if is_deferring else steps
                break
            self._defers_prefill(now + step * step_s)
        lengths = (job.request.prompt.tokens + job.generated_tokens for job in self._running)
        self._decodes.add(((length, length + steps) for length in lengths), steps * step_s, steps)

        def end() -> None:
            for job in self._running:
                job.generated_tokens += steps
                job.request.record.note_token(now + step_s)
                job.request.record.last_token_s = self._clock.now
            self._retire()

        self._clock.call_later(now - self._clock.now + steps * step_s, end)
        return True

    def _retire(self) -> None:
        for job in [job for job in self._running if job.generated_tokens >= job.request.record.output_tokens]:
            self._running.remove(job)
            self.cache.unlock(job.tip, job.private_tokens)
            job.tip.add_requests(-1)
            if self._is_paced and self.cache.is_valued(job.request.context):
                copy_s = self.cache.write_behind(job.tip) * self._hardware.copy_token_s
                self._copied_at = max(self._copied_at, self._clock.now) + copy_s
            if not job.request.has_left:
                job.request.record.done_s = self._clock.now
                job.request.on_done()
        self._step()

"""Carries out the HTTP process's commands on one rank, between two scheduler steps."""

from typing import Any

from msgspec import msgpack
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from aginfer.protocol import MigrateReply, RankState, Skipped
from aginfer_sglang.messages import (
    Answer,
    Command,
    ControlReq,
    ControlReqOutput,
    Migrate,
    Migrated,
    RankReport,
    Report,
    Rerank,
    program_of,
)
from aginfer_sglang.rank.report import describe
from aginfer_sglang.rank.writeback import WriteBackCache

_COMMANDS = msgpack.Decoder(Command)


class RankAgent:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._cache: WriteBackCache = scheduler.tree_cache
        self._rank: int = get_parallel().dp_rank or 0
        self._audited: bool = envs.SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK.get()
        self._order = self._cache.tree_core.eviction_strategy
        self._order.queued_programs = lambda: {program_of(request) for request in scheduler.waiting_queue}

    def handle(self, request: ControlReq) -> ControlReqOutput:
        if windows := self._cache.tree_core.windows:
            windows.release_unusable()
        answer: Answer = None
        match _COMMANDS.decode(request.body):
            case Report(with_units):
                answer = self._report(with_units)
            case Rerank() as command:
                self._rerank(command)
            case Migrate() as command:
                answer = Migrated(self._migrate(command))
        return ControlReqOutput(call_id=request.call_id, body=msgpack.encode(answer))

    def _report(self, with_units: bool) -> RankReport:
        cache, scheduler = self._cache, self._scheduler
        usage, units = describe(cache.tree_core.ledger, cache.tiers, with_units=with_units)
        if self._audited:
            cache.check_ranks_agree(
                usage["hbm"], [(unit.hash, unit.tokens, unit.tiers, unit.programs) for unit in units]
            )
        running = sum(not request.finished() for request in scheduler.running_reqs)
        queued = len(scheduler.waiting_queue) + len(scheduler.chunked_reqs)
        queued += sum(not request.finished() for request in scheduler.prefill_launched_reqs)
        hits = {tier: cache.hit_tokens[tier] for tier in usage}
        state = RankState(self._rank, running, queued, usage, units, cache.prompt_tokens, hits)
        state.disk_read_token_s, state.disk_write_token_s = cache.pages.paces_s
        state.prefill, state.decode = cache.step_times.prefill, cache.step_times.decode
        return RankReport(
            cache.generation, cache.page_size, cache.tiers.bytes_per_token, state, cache.mover.take_failures()
        )

    def _rerank(self, command: Rerank) -> None:
        for program, standing in command.standings.items():
            if standing is None:
                self._order.standings.pop(program, None)
            else:
                self._order.standings[program] = standing
        for program in command.ended:
            self._cache.tree_core.ledger.release(program)

    def _migrate(self, command: Migrate) -> MigrateReply:
        actions = [action for action in command.actions if action.rank == self._rank]
        if command.generations[self._rank] != self._cache.generation:
            return MigrateReply([], [Skipped(action.hash, "stale") for action in actions])
        return self._cache.mover.start(command.batch_id, actions)

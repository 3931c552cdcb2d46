"""Migrations. Each is a generator that yields while a copy is in flight, and is resumed once a scheduler step.

The tree changes during a yield, so a job looks again after each one, and frees a source only after a last check
that its copy exists.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from aginfer.protocol import ApplyFailedEvent, MigrateReply, Migration, Refusal, Skipped, Tier
from aginfer_sglang.rank.ledger import Ledger
from aginfer_sglang.rank.nodes import Move, Node, Run, lineage, span
from aginfer_sglang.rank.runs import name_of, owned_runs, tiers_of
from aginfer_sglang.rank.tiers import Tiers


class _Refused(Exception):
    def __init__(self, reason: Refusal) -> None:
        self.reason = reason


@dataclass(eq=False)
class Job:
    batch_id: str | int
    action: Migration
    last: Node
    target: set[Tier]
    steps: Iterator[None] = field(init=False)
    move: Move = field(default_factory=Move)

    @property
    def nodes(self) -> list[Node]:
        return span(self.last, self.action.tokens)


class Mover:
    def __init__(self, tiers: Tiers, ledger: Ledger, queued_contexts: Callable[[], set[str | None]]) -> None:
        self._tiers = tiers
        self._ledger = ledger
        self._queued_contexts = queued_contexts
        self._jobs: list[Job] = []
        self._failures: list[ApplyFailedEvent] = []

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def start(self, batch_id: str | int, actions: list[Migration]) -> MigrateReply:
        """Start each action in turn. A batch can take a whole path down if it lists the leaf first."""
        runs = {name_of(run): run for run in owned_runs(self._ledger)}
        reply = MigrateReply([], [])
        for action in actions:
            if reason := self._start(batch_id, action, runs.get(action.hash)):
                reply.skipped.append(Skipped(action.hash, reason))
            else:
                reply.applied.append(action.hash)
        return reply

    def advance(self) -> None:
        for job in self._jobs:
            if reason := self._step(job):
                self._failures.append(ApplyFailedEvent(job.batch_id, job.action.rank, job.action.hash, reason))
        self._jobs = [job for job in self._jobs if not job.move.done]

    def take_failures(self) -> list[ApplyFailedEvent]:
        failures, self._failures = self._failures, []
        return failures

    def _start(self, batch_id: str | int, action: Migration, run: Run | None) -> Refusal | None:
        if run is None:
            return "unknown"
        add, remove, now = set(action.add_tiers), set(action.remove_tiers), set(tiers_of(run.nodes[0]))
        if "disk" in add and not self._tiers.has_disk:
            return "no_such_tier"
        if run.tokens != action.tokens or not run.nodes[0].tag.claims or (remove and not remove & now):
            return "stale"
        if any(node.tag.is_moving or node.is_copying for node in run.nodes):
            return "locked"
        job = Job(batch_id, action, run.nodes[0], (now | add) - remove)
        job.steps = self._migrate(job)
        for node in job.nodes:
            node.tag.move = job.move
        reason = self._step(job)
        if not job.move.done:
            self._jobs.append(job)
        return reason

    def _step(self, job: Job) -> Refusal | None:
        try:
            next(job.steps)
        except StopIteration:
            job.move.done = True
        except _Refused as refusal:
            job.move.done = True
            return refusal.reason
        return None

    def _migrate(self, job: Job) -> Iterator[None]:
        add, remove = job.action.add_tiers, job.action.remove_tiers
        if remove:
            self._check_removable(job)
        if not job.last.tag.in_tree and job.target & {"hbm", "dram"}:
            yield from self._read_from_disk(job)
        if "hbm" in add:
            self._copy_to_hbm(job)
        # A unit that is in DRAM already may still have a window that is not.
        if job.last.tag.in_tree and ("dram" in add or "disk" in add or ("hbm" in remove and "dram" in job.target)):
            yield from self._copy_to_dram(job)
            if "disk" in add:
                yield from self._copy_to_disk(job)
        if remove:
            while any(child.tag.is_moving for child in self._branches(job)):
                yield
            self._remove(job)

    def _read_from_disk(self, job: Job) -> Iterator[None]:
        ghosts = list(takewhile(lambda node: not node.tag.in_tree, lineage(job.last)))
        tokens = sum(ghost.tokens for ghost in ghosts)
        if tokens < self._tiers.shortest_disk_read_tokens:
            raise _Refused("too_short")
        self._clear_dram(tokens)
        for stretch in _stretches(ghosts):
            yield from self._read(stretch)
        run = next((run for run in owned_runs(self._ledger) if name_of(run) == job.action.hash), None)
        # A batch that waited for this read may have evicted it already.
        if run is not None and run.nodes[0].tag.in_tree:
            job.last = run.nodes[0]
        elif job.action.remove_tiers or "hbm" in job.target:
            raise _Refused("stale")

    def _read(self, ghosts: list[Node]) -> Iterator[None]:
        if not _hang_from_tree(ghosts):
            raise _Refused("stale")
        handle = self._tiers.start_read_from_disk(ghosts)
        started = self._tiers.is_reading(handle)
        while self._tiers.is_reading(handle):
            yield
        self._tiers.end_read(handle)
        if not started:
            raise _Refused("locked")
        if unread := [ghost for ghost in ghosts if ghost.tag.claims]:
            # The store has lost a page, and what lies below it is out of reach.
            self._ledger.forget(unread[-1])
            raise _Refused("copy_failed")

    def _copy_to_hbm(self, job: Job) -> None:
        tiers = self._tiers
        if tiers.is_in_hbm(job.last):
            return
        tokens = sum(node.tokens for node in takewhile(lambda node: not node.in_hbm, lineage(job.last)))
        room = tiers.hbm_capacity_tokens - self._owned_tokens("hbm")
        if tokens > room or not tiers.clear_hbm(tokens) or not tiers.copy_to_hbm(job.last):
            raise _Refused("tier_full")

    def _copy_to_dram(self, job: Job) -> Iterator[None]:
        # Clearing room can take this unit's own second copies, which then need room too.
        while nodes := self._tiers.missing_from_dram(job.nodes):
            tokens = sum(node.tokens for node in nodes if not node.in_dram)
            if tokens > self._tiers.free_dram_tokens:
                self._clear_dram(tokens)
            elif self._tiers.start_copy_to_dram(nodes):
                break
            else:
                raise _Refused("tier_full")
        while any(node.is_landing for node in job.nodes):
            yield

    def _copy_to_disk(self, job: Job) -> Iterator[None]:
        # Even pages believed to be there are written, since the store evicts without telling anyone.
        nodes = [node for node in job.nodes if node.tag.in_tree and not node.is_copying]
        for node in nodes:
            node.tag.on_disk = False
            node.tag.touch()
        self._tiers.start_copy_to_disk(nodes)
        while any(node.is_copying for node in job.nodes):
            yield
        if not all(node.tag.on_disk for node in job.nodes):
            raise _Refused("copy_failed")

    def _clear_dram(self, tokens: int) -> None:
        if tokens <= self._tiers.free_dram_tokens:
            return
        room = self._tiers.dram_capacity_tokens - self._owned_tokens("dram", unless_in="hbm")
        if tokens > room or not self._tiers.clear_dram(tokens):
            raise _Refused("tier_full")

    def _owned_tokens(self, tier: Tier, unless_in: Tier | None = None) -> int:
        return sum(run.tokens for run in owned_runs(self._ledger) if tier in run.tiers and unless_in not in run.tiers)

    def _branches(self, job: Job) -> list[Node]:
        """The nodes that hang directly off the unit."""
        nodes = job.nodes
        inside = set(nodes)
        children = (child for node in nodes for child in (*node.children.values(), *node.tag.ghosts.values()))
        return [child for child in children if child not in inside]

    def _is_awaited(self, job: Job) -> bool:
        """Whether this would take KV out of memory from under a request in the queue, which holds no lock yet."""
        if not any(tier != "disk" and tier in job.action.remove_tiers for tier in tiers_of(job.last)):
            return False
        return not self._queued_contexts().isdisjoint(claim.context for claim in job.last.tag.claims)

    def _check_removable(self, job: Job) -> list[Node]:
        """Refuse unless the unit can go. Returns the unowned nodes that must go first, leaves first."""
        if "hbm" in job.target:
            return []
        if self._tiers.is_pinned_by_request(job.nodes[-1]) or self._is_awaited(job):
            raise _Refused("locked")
        unowned, pending = [], self._branches(job)
        while pending:
            node = pending.pop()
            if not node.tag.claims:
                if node.is_copying:
                    raise _Refused("locked")
                unowned.append(node)
                pending += node.children.values()
            elif not node.tag.is_moving and not _can_hang_below(node, job.target):
                raise _Refused("not_leaf")
        return unowned[::-1]

    def _remove(self, job: Job) -> None:
        nodes, target, tiers = job.nodes, job.target, self._tiers
        if not job.last.tag.claims:
            raise _Refused("stale")
        unowned = self._check_removable(job)
        # A write to disk reads the DRAM copy, so it stands only in the way of removing that or its own result.
        if set(job.action.remove_tiers) != {"hbm"} and any(node.is_copying for node in nodes):
            raise _Refused("locked")
        fastest = next((tier for tier in ("hbm", "dram", "disk") if tier in target), None)
        if fastest and not all(fastest in tiers_of(node) for node in nodes):
            raise _Refused("copy_failed")
        if fastest == "dram" and tiers.missing_from_dram(nodes):
            raise _Refused("copy_failed")

        if "disk" in job.action.remove_tiers and tiers.has_disk:
            for node in nodes:
                tiers.erase_from_disk(node)
        for node in unowned + nodes:
            if not node.tag.in_tree:
                continue
            if "hbm" not in target and "dram" not in target:
                tiers.leave_tree(node)
            elif "hbm" not in target and node.in_hbm:
                tiers.leave_hbm(node)
            elif "dram" in job.action.remove_tiers and node.in_dram:
                tiers.drop_dram_copy(node)
        if not target:
            self._ledger.forget(nodes[-1])


def _stretches(ghosts: list[Node]) -> list[list[Node]]:
    """From the top down. A read brings the window or state at its own end only, so one ends at each that is needed."""
    stretches: list[list[Node]] = []
    for ghost in ghosts:
        is_needed = ghost.tag.resumes_on_disk and any(ghost in (claim.tip, claim.stem) for claim in ghost.tag.claims)
        if is_needed or not stretches:
            stretches.append([])
        stretches[-1].append(ghost)
    return stretches[::-1]


def _hang_from_tree(ghosts: list[Node]) -> bool:
    return ghosts[-1].parent.tag.in_tree and all(ghost.tag.claims for ghost in ghosts)


def _can_hang_below(child: Node, parent_tiers: set[Tier]) -> bool:
    """A path may only get slower towards its leaf."""
    if not child.tag.in_tree:
        return bool(parent_tiers)
    return not child.in_hbm and "dram" in parent_tiers

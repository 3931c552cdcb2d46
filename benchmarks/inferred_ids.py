"""Simulated throughput with explicit program ids, and with ids that the daemon's own code infers.

python benchmarks/inferred_ids.py --trace TRACE [--programs N] [--seeds N]
"""

import functools
import hashlib
from collections import defaultdict
from statistics import mean

import click

from aginfer.lab.bench.options import workload_options
from aginfer.lab.bench.result import Summary
from aginfer.lab.bench.score import score
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.agents import Agents, Clients
from aginfer.lab.simulator.clock import Clock
from aginfer.lab.simulator.command import SYNTHETIC
from aginfer.lab.simulator.engine import Engine
from aginfer.lab.simulator.fronts import Front
from aginfer.lab.simulator.request import Request
from aginfer.lab.simulator.run import POLICIES, Setup, front_for, run
from aginfer.proxy.naming import Directory
from aginfer.scheduler.programs import Outcome
from aginfer.scheduler.tracker import Tracker

SYSTEM_PROMPT = b"All agents begin alike. " * 800
"""Traces keep each program's blocks apart, which would make telling programs apart too easy."""


@functools.cache
def text(block: int) -> bytes:
    """As long as the 64 tokens of a recorded block."""
    return hashlib.shake_128(str(block).encode()).hexdigest(128).encode()


class Anonymous(Front):
    """Replaces each request's id by the one inferred from its body, and passes it on to the simulated daemon."""

    def __init__(self, engine: Engine, daemon: Front) -> None:
        super().__init__(engine)
        self._daemon = daemon
        self._tracker = Tracker(idle_expiry_s=3600, max_programs=10_000, target_wait_s=60)
        self._directory = Directory(self._tracker.programs)
        self.agents: dict[str, set[str]] = defaultdict(set)
        """For each inferred program, the agents whose turns it was given."""

    def send(self, request: Request) -> None:
        prompt = b"".join(text(block) for blocks in request.prompt.blocks for block in blocks)
        call = self._directory.look_up({}, b'{"prompt": "%b%b"}' % (SYSTEM_PROMPT, prompt), "/v1/completions")
        turn = self._tracker.arrive(call.program_id, call.prompt, 0)
        turn.program.key_digest = call.key_digest
        self.agents[call.program_id].add(request.program)

        def finish() -> None:
            self._tracker.finish(turn, Outcome(), 0)
            self._directory.await_continuation(turn.program)

        request.record.program = call.program_id
        request.before_done(finish)
        self._daemon.send(request)


def run_inferred(workload: Workload, setup: Setup) -> tuple[Summary, list[set[str]]]:
    clock, window = Clock(), workload.settings.window
    engine = Engine(clock, setup.hardware, POLICIES["aginfer"])
    front = Anonymous(engine, front_for("aginfer", clock, engine, setup))
    agents = Agents(clock, front, workload, Clients())
    clock.run_until(window.end_s)
    return score(agents.records, window, setup.hardware.idle_costs), list(front.agents.values())


@click.command(help=__doc__)
@workload_options(SYNTHETIC)
@click.option("--seeds", type=click.IntRange(min=1), default=10)
def main(workload: Workload, seeds: int) -> None:
    settings, setup = workload.settings, Setup()
    draws = [workload.redrawn(settings.programs, settings.seed + seed) for seed in range(seeds)]
    explicit = [run("aginfer", draw, setup) for draw in draws]
    inferred, found = zip(*(run_inferred(draw, setup) for draw in draws), strict=True)
    print(f"Simulated: {workload.source}, {settings.programs} agents, means of {seeds} seeds")
    for figure in ("turns_per_min", "output_tokens_per_s", "wait_max_s"):
        named, unnamed = ([getattr(summary, figure) for summary in arm] for arm in (explicit, inferred))
        shares = [ours / theirs for ours, theirs in zip(unnamed, named, strict=True)]
        print(
            f"{figure:20} explicit {mean(named):6.1f}  inferred {mean(unnamed):6.1f}  "
            f"{mean(unnamed) / mean(named):6.1%} (seeds: {min(shares):.0%} to {max(shares):.0%})"
        )
    agents, programs = sum(len(set().union(*each)) for each in found), [names for each in found for names in each]
    mixed = sum(len(names) > 1 for names in programs)
    print(f"{agents} agents became {len(programs)} programs, of which {mixed} mixed two agents")


if __name__ == "__main__":
    main()

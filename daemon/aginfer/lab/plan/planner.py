"""Simulates each choice for a deployment, and gathers the plan."""

import shlex
import time
from collections.abc import Callable, Iterator
from itertools import product
from statistics import fmean

from aginfer.lab.plan.choices import STOCK, Choice, choices_for
from aginfer.lab.plan.demand import Demand
from aginfer.lab.plan.deployment import Deployment
from aginfer.lab.plan.hub import name_to_serve
from aginfer.lab.plan.memory import Layout
from aginfer.lab.plan.question import Question
from aginfer.lab.plan.result import Costs, Machine, Plan, Point, Setup, Work
from aginfer.lab.plan.search import Search, close_in
from aginfer.lab.plan.trial import Trial
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S

_MOST_PROGRAMS = 10_000
"""As many as a daemon tracks by default."""
_LIGHT_LOAD, _OVERLOAD = 0.5, 1.5
"""Every choice is also tried near these multiples of what aginfer carries."""
_USUAL_TRIALS = 6


def make_plan(question: Question, deadline: float, on_progress: Callable[[float], object]) -> Plan:
    """Past the deadline, which is on the monotonic clock, no answer is refined. Progress runs from 0 to 1."""
    deployment, replicas = question.deployment, question.deployment.replicas
    choices, most_agents = {each.name: each for each in choices_for(deployment)}, _MOST_PROGRAMS // replicas
    searches = {
        name: Search(each.arm, question.demand, question.target_wait_s, most_agents)
        for name, each in choices.items()
        if each.arm
    }

    def report() -> None:
        on_progress(fmean(min(1.0, len(each.trials) / _USUAL_TRIALS) for each in searches.values()))

    close_in(list(searches.values()), deadline, report)
    base = searches["aginfer"]
    overload, light_load = (base.load_near(share * max(1, base.agents)) for share in (_OVERLOAD, _LIGHT_LOAD))
    for agents, search in product((overload, light_load), searches.values()):
        if agents == overload or time.monotonic() < deadline:
            search.trial(agents)
            report()
    setups = {name: _setup(each, searches.get(name), overload, replicas) for name, each in choices.items()}

    disk_arm = choices["disk"].arm if deployment.disk_gb else None
    chosen = setups["disk" if disk_arm and not _disk_harms(searches) else "aginfer"]
    hardware, kv, at_disk_capacity = deployment.hardware, deployment.kv, setups["disk"].at_capacity
    return Plan(
        model=question.model,
        agents=chosen.agents or 0,
        agents_without_aginfer=max(setups[name].agents or 0 for name in STOCK),
        target_wait_s=question.target_wait_s,
        disk_written_gb_per_day=at_disk_capacity.disk_written_gb_per_day if at_disk_capacity else None,
        command=_command(question, chosen.flags),
        level=deployment.support.level,
        level_reason=deployment.support.reason,
        kv_bytes_per_token=kv.bytes_per_token if kv else deployment.disk_bytes_per_token,
        kv_bytes_per_context=kv.bytes_per_context if kv else None,
        replicas=replicas,
        tier_tokens={
            "hbm": hardware.hbm_tokens * replicas,
            "dram": hardware.dram_tokens * replicas,
            "disk": disk_arm.hardware.disk_tokens * replicas if disk_arm else 0,
        },
        machine=_machine(deployment.layout) if deployment.layout else None,
        costs=_costs(deployment),
        workload=_work(question.demand),
        setups=list(setups.values()),
        notes=[*question.notes, *_notes(searches, most_agents)],
    )


def _setup(choice: Choice, search: Search | None, overload: int, replicas: int) -> Setup:
    setup = Setup(name=choice.name, label=choice.label, flags=list(choice.flags), why_not=choice.why_not)
    if search:
        setup.agents, setup.is_lower_bound = search.agents * replicas, not search.is_done
        setup.at_capacity = _point(search.trials[search.agents], replicas) if search.agents else None
        setup.in_overload = _point(search.trials[overload], replicas)
        setup.curve = [_point(search.trials[agents], replicas) for agents in sorted(search.trials)]
    return setup


def _point(trial: Trial, replicas: int) -> Point:
    return Point(
        agents=trial.agents * replicas,
        output_tokens_per_s=round(trial.output_tokens_per_s * replicas, 1),
        late_share=round(trial.late_share, 4),
        rebuild_share=round(trial.rebuild_share, 4),
        wait_max_s=round(trial.wait_max_s, 1),
        is_wait_unfinished=trial.is_wait_unfinished,
        disk_written_gb_per_day=round(trial.disk_gb_per_day * replicas, 1),
    )


def _command(question: Question, flags: list[str]) -> str | None:
    if question.model is None:
        return None
    if question.target_wait_s != DEFAULT_TARGET_WAIT_S:
        flags = [*flags, f"--target-wait-s={question.target_wait_s:g}"]
    if sglang_flags := question.deployment.sglang_flags:
        flags = [*flags, "--", *sglang_flags]
    words = [word for flag in flags for word in flag.split("=")]
    return shlex.join(["aginfer", "serve", "--model", name_to_serve(question.model), *words])


def _machine(layout: Layout) -> Machine:
    weights = layout.model.weights
    return Machine(
        gpu=layout.card.name,
        gpus=layout.gpus,
        tp_size=layout.tp_size,
        kv_copies=layout.model.kv.copies(layout.tp_size),
        weights_gb=round(weights.size_bytes / 1e9, 2),
        params_b=round(weights.params / 1e9, 2),
        active_params_b=round(weights.active_params / 1e9, 2),
    )


def _costs(deployment: Deployment) -> Costs:
    seconds = {name: getattr(deployment.hardware, name) for name in Costs.__struct_fields__ if name.endswith("_s")}
    return Costs(prefill_source=deployment.cost_sources[0], decode_source=deployment.cost_sources[1], **seconds)


def _work(demand: Demand) -> Work:
    return Work(
        source=demand.workload.source,
        programs=len(demand.workload.programs),
        longest_context_tokens=demand.peak_tokens,
        mean_context_tokens=round(demand.context_tokens),
        mean_output_tokens=round(demand.output_tokens),
        mean_gap_s=round(demand.gap_s, 2),
    )


def _disk_harms(searches: dict[str, Search]) -> bool:
    carried = searches["aginfer"].agents
    return "disk" in searches and searches["disk"].agents < carried and searches["disk"].fails_at(carried)


def _notes(searches: dict[str, Search], most_agents: int) -> Iterator[str]:
    if _disk_harms(searches):
        yield "Fewer are carried with this disk, so the command has none. Pass --disk-gb-per-s if yours is faster."
    if any(each.agents == most_agents for each in searches.values()):
        yield f"No more than {_MOST_PROGRAMS:,} agents were tried, as many as a daemon tracks."
    if not all(each.is_done for each in searches.values()):
        yield "Time ran out before every count was refined, so those marked with + may be too low."

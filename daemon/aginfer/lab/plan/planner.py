"""Simulates each choice on each deployment, and gathers the plan."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from aginfer.lab.plan import choices
from aginfer.lab.plan.choices import Choice
from aginfer.lab.plan.demand import Demand
from aginfer.lab.plan.deployment import Deployment, fp8_flag
from aginfer.lab.plan.hub import name_to_serve
from aginfer.lab.plan.memory import Layout
from aginfer.lab.plan.question import Question
from aginfer.lab.plan.result import Machine, Plan, Point, Setup, SourcedCosts, Work
from aginfer.lab.plan.search import Search
from aginfer.lab.plan.trial import Trial
from aginfer.rules import UNLIMITED
from aginfer.scheduler.costs import Costs
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S

TIE_SHARE = 0.1
_MOST_PROGRAMS = 10_000
"""As many as a daemon tracks by default."""
_OVERLOAD = 1.5
_CURVE_LOADS = 0.25, 0.5, 0.75, 1.25, _OVERLOAD
"""These are multiples of the most that is carried."""


class _Group:
    """The choices on one deployment. Each search starts from the answer of the one most like it."""

    def __init__(self, question: Question, deployment: Deployment) -> None:
        self._question, self.deployment = question, deployment
        self._choices: dict[str, Choice] = {}
        self._overloads: dict[str, Trial] = {}
        self.searches: dict[str, Search] = {}
        near = None
        for choice in (stock := choices.stock_choices(deployment)):
            near = self._search(choice, near)
        best = max(stock, key=lambda each: self.searches[each.name].agents)
        self._search(choices.default_choice(deployment), self.searches[best.name].agents)
        self._plain = list(self.searches)
        if deployment.attn_dp_size > question.deployments[0].attn_dp_size:
            return
        for choice in (choices.codec_choice(deployment), *choices.disk_choices(deployment, question.disk, best)):
            # Stock SGLang holds less than aginfer, so its disk can help when aginfer's cannot.
            beside = self.searches[best.name if choice.name.startswith("sglang") else "aginfer"]
            if choice.arm and beside.limit != "cache":
                limit = "the GPU is the limit" if beside.limit else "the largest load is carried"
                choice = replace(choice, arm=None, why_not=f"{limit}, and a larger cache adds nothing")
            self._search(choice, beside.agents)

    def _search(self, choice: Choice, near: int | None) -> int | None:
        self._choices[choice.name] = choice
        if not choice.arm:
            return None
        most_agents = max(1, _MOST_PROGRAMS * self.deployment.nodes // self.deployment.schedulers)
        self.searches[choice.name] = Search(choice.arm, self._question.demand, self._question.goal, most_agents, near)
        return self.searches[choice.name].agents

    def overload(self, *, has_curves: bool) -> None:
        """Tries stock SGLang and aginfer on one load that neither carries."""
        most = max(1, *(self.searches[name].agents for name in self._plain))
        self._overloads = {name: self.searches[name].trial_near(_OVERLOAD * most) for name in self._plain}
        for search in self.searches.values() if has_curves else ():
            for share in _CURVE_LOADS:
                search.trial_near(share * max(most, search.agents))

    def setups(self) -> dict[str, Setup]:
        return {name: self._setup(choice) for name, choice in self._choices.items()}

    def _setup(self, choice: Choice) -> Setup:
        deployment, first = self.deployment, self._question.deployments[0]
        apart = f"--attn-dp-size={deployment.attn_dp_size}"
        changes = {"fp8_kv": fp8_flag(deployment.layout)} if deployment.kv_bits != first.kv_bits else {}
        changes |= {"dp_attention": apart} if deployment.attn_dp_size != first.attn_dp_size else {}
        words = [*changes] if changes and choice.name == "aginfer" else [*changes, choice.name]
        setup = Setup(name="_".join(words), label=choice.label, flags=list(choice.flags), why_not=choice.why_not)
        setup.group = "FP8 KV" if deployment.kv_bits == 8 else "16-bit KV"
        setup.group += f", {apart.replace('=', ' ')}" * (deployment.attn_dp_size > 1)
        setup.flags += ["--"] * (bool(changes) and not setup.is_stock) + list(changes.values())
        if not choice.arm:
            return setup
        search, hardware, schedulers = self.searches[choice.name], choice.arm.hardware, deployment.schedulers
        setup.command = _command(self._question, deployment, choice, is_stock=setup.is_stock)
        setup.agents, setup.is_lower_bound = search.agents * schedulers, not search.beyond
        setup.limited_by = search.limit
        setup.tier_tokens = {
            "hbm": hardware.hbm_tokens * schedulers,
            "dram": hardware.dram_tokens * schedulers,
            "disk": hardware.disk_tokens * schedulers,
        }
        setup.at_capacity = _point(search.trials[search.agents], schedulers) if search.agents else None
        setup.in_overload = _point(trial, schedulers) if (trial := self._overloads.get(choice.name)) else None
        setup.curve = [_point(search.trials[agents], schedulers) for agents in sorted(search.trials)]
        return setup


def make_plan(question: Question, on_progress: Callable[[float], object], *, has_curves: bool = False) -> Plan:
    """Progress runs from 0 to 1."""
    groups: list[_Group] = []
    for deployment in question.deployments:
        groups.append(_Group(question, deployment))
        on_progress(len(groups) / len(question.deployments))
    groups[0].overload(has_curves=has_curves)
    tables = [group.setups() for group in groups]
    setups = [setup for table in tables for setup in table.values()]

    first, disk = question.deployments[0], tables[0]["disk"]
    alike = [table for table, group in zip(tables, groups, strict=True) if group.deployment.kv_bits == first.kv_bits]
    ours, stock = _contenders(question, alike)
    return Plan(
        model=question.model,
        agents=ours.agents or 0,
        agents_without_aginfer=stock.agents or 0,
        advice="aginfer" if beats(ours.agents, stock.agents) else "stock",
        target_wait_s=question.goal.target_wait_s,
        min_tokens_per_s=question.goal.min_tokens_per_s,
        disk_written_gb_per_day=disk.at_capacity.disk_written_gb_per_day if disk.at_capacity else None,
        command=ours.command,
        stock_command=stock.command,
        level=first.support.level,
        level_reason=first.support.reason,
        kv_bytes_per_token=first.kv.bytes_per_token if first.kv else None,
        kv_bytes_per_context=first.kv.bytes_per_context if first.kv else None,
        replicas=first.schedulers,
        tier_tokens=(disk if ours is disk else tables[0]["aginfer"]).tier_tokens,
        machine=_machine(first.layout) if first.layout else None,
        costs=_costs(first),
        workload=_work(question.demand),
        setups=setups,
        notes=[*question.notes, *_disk_notes(question, tables[0], ours, stock), *_notes(question, setups, ours)],
    )


def beats(agents: int | None, other: int | None) -> bool:
    """Whether one count is more than a tie with another. One agent is within a trial's noise."""
    return (agents or 0) > max((other or 0) * (1 + TIE_SHARE), (other or 0) + 1)


def _contenders(question: Question, tables: Sequence[dict[str, Setup]]) -> tuple[Setup, Setup]:
    """The best with aginfer and without, of those that change no number and need nothing that the user lacks."""
    disk, first = question.disk, tables[0]
    ours = first["aginfer"]
    for other in (*([first["disk"]] if disk.size_gb else []), *(table["aginfer"] for table in tables[1:])):
        ours = other if beats(other.agents, ours.agents) else ours
    may_wear_disk = disk.size_gb and "unlimited_disk" not in first
    stock = (
        each
        for table in tables
        for name, each in table.items()
        if each.is_stock and (may_wear_disk or "disk" not in name)
    )
    return ours, max(stock, key=lambda each: each.agents or 0)


def _point(trial: Trial, schedulers: int) -> Point:
    return Point(
        agents=trial.agents * schedulers,
        output_tokens_per_s=round(trial.output_tokens_per_s * schedulers, 1),
        agent_tokens_per_s=round(trial.agent_tokens_per_s, 1),
        turn_s=round(trial.turn_s, 1),
        late_share=round(trial.late_share, 4),
        rebuild_share=round(trial.rebuild_share, 4),
        wait_max_s=round(trial.wait_max_s, 1),
        is_wait_unfinished=trial.is_wait_unfinished,
        disk_written_gb_per_day=round(trial.disk_gb_per_day * schedulers, 1),
    )


def _command(question: Question, deployment: Deployment, choice: Choice, *, is_stock: bool) -> str | None:
    if question.model is None:
        return None
    flags, target_wait_s = list(choice.flags), question.goal.target_wait_s
    if is_stock:
        start, flags = "python -m sglang.launch_server --model-path", [*flags, *deployment.sglang_flags]
    else:
        start = "aginfer serve --model"
        flags += [f"--target-wait-s={target_wait_s:g}"] * (target_wait_s != DEFAULT_TARGET_WAIT_S)
        flags += ["--", *deployment.sglang_flags] * bool(deployment.sglang_flags)
    return (
        f"{start} {shlex.join([name_to_serve(question.model), *(word for flag in flags for word in flag.split('='))])}"
    )


def _machine(layout: Layout) -> Machine:
    weights = layout.model.weights
    return Machine(
        gpu=layout.card.name,
        gpus=layout.gpus,
        nodes=layout.nodes,
        tp_size=layout.tp_size,
        attn_dp_size=layout.attn_dp_size,
        kv_copies=layout.kv.parts[0].copies(layout.group_gpus),
        weights_gb=round(weights.size_bytes / 1e9, 2),
        weights_source=layout.model.weights_source,
        params_b=round(weights.params / 1e9, 2),
        active_params_b=round(weights.active_params / 1e9, 2),
    )


def _costs(deployment: Deployment) -> SourcedCosts:
    seconds = {name: getattr(deployment.hardware, name) for name in Costs.__struct_fields__}
    return SourcedCosts(prefill_source=deployment.cost_sources[0], decode_source=deployment.cost_sources[1], **seconds)


def _work(demand: Demand) -> Work:
    return Work(
        source=demand.workload.source,
        programs=len(demand.workload.programs),
        longest_context_tokens=demand.peak_tokens,
        mean_context_tokens=round(demand.context_tokens),
        mean_output_tokens=round(demand.output_tokens),
        mean_gap_s=round(demand.gap_s, 2),
    )


def _disk_notes(question: Question, setups: dict[str, Setup], ours: Setup, stock: Setup) -> Iterator[str]:
    disk, stock_disk = setups["disk"], setups.get("sglang_disk")
    if question.disk.size_gb and not disk.why_not and not beats(disk.agents, setups["aginfer"].agents):
        yield (
            "This disk adds under a tenth, so aginfer's count and command have none. "
            "See --disk-gb-per-s and --disk-write-gb-per-day."
        )
    if ours is disk and stock_disk and beats(stock_disk.agents, stock.agents):
        yield (
            "Only aginfer's count has the disk, because stock SGLang cannot keep to its limit on wear. With any wear, "
            f"stock SGLang carries {stock_disk.agents:,}. Pass --disk-write-gb-per-day {UNLIMITED} to compare them so."
        )
    if stock is stock_disk:
        yield (
            "Stock SGLang takes its disk's folder from SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR, and fills the disk "
            "unless SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE is set."
        )


def _notes(question: Question, setups: Sequence[Setup], ours: Setup) -> Iterator[str]:
    first = question.deployments[0]
    if not ours.agents:
        alone = ours.curve[0]
        yield (
            f"With nobody beside it, an agent gets {alone.agent_tokens_per_s:g} tokens a second and waits up to "
            f"{alone.wait_max_s:g} s. Pass a lower --min-tokens-per-s or a longer --target-wait-s if that will do."
        )
    if (layout := first.layout) and first.nodes > 1:
        sentences = ["The command is for each machine."]
        if layout.tp_size > layout.node_gpus:
            sentences.append("Those of one replica get the ranks from 0 up, and the address of the first.")
        if layout.tp_size < layout.gpus:
            sentences.append("Put a gateway in front that keeps each agent on one server.")
        yield " ".join(sentences)
    if any(each.is_lower_bound for each in setups):
        yield f"No more than {_MOST_PROGRAMS:,} agents a machine were tried, as many as a daemon tracks."

"""A plan for a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table

from aginfer.lab.plan.planner import beats
from aginfer.lab.plan.result import Machine, Plan, Point
from aginfer.lab.plan.search import LATE_SHARE
from aginfer.lab.plan.trial import GRACE
from aginfer.protocol import Tier

_SOURCES = {
    "estimated": "estimated",
    "fitted": "fitted by the daemon",
    "scaled": "scaled to the server's times",
    "assumed": "assumed",
    "counted": "counted from its config",
    "stated": "as the checkpoint states",
    "given": "as given",
}
_TIERS: dict[Tier, str] = {"hbm": "in HBM", "dram": "in DRAM", "disk": "on disk"}


def print_plan(plan: Plan) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    speed = f"at {plan.min_tokens_per_s:g} tokens a second each and " if plan.min_tokens_per_s else ""
    ours, stock = _count(plan, plan.agents), _count(plan, plan.agents_without_aginfer)
    console.print(
        f"Estimate: {ours} agent{'s' * (plan.agents != 1)} with aginfer and {stock} without, "
        f"{speed}within a wait of {plan.target_wait_s:g} s.\n",
        style="bold",
    )
    console.print(_facts(plan), _comparison(plan), _overload(plan))
    for line in (*_additions(plan), *plan.notes, _caveat(plan)):
        console.print(line)
    advice, command = _advice(plan)
    console.print(f"\n{advice}", style="bold")
    if command:
        console.print(f"  {command}", soft_wrap=True)


def _count(plan: Plan, agents: int) -> str:
    """It has a plus if no larger load was tried."""
    return f"{agents:,}" + "+" * any(setup.is_lower_bound for setup in plan.setups if setup.agents == agents)


def _advice(plan: Plan) -> tuple[str, str | None]:
    if plan.advice == "aginfer" and plan.command:
        return "Run:", plan.command
    if plan.advice == "aginfer":
        name = "disk" if plan.tier_tokens.get("disk") else "aginfer"
        flags = [flag for setup in plan.setups if setup.name == name for flag in setup.flags]
        return f"Run your present command with {' '.join(['--mode=active', *flags]).replace('=', ' ')}.", None
    if not (plan.agents or plan.agents_without_aginfer):
        return "No agent is carried, with aginfer or without.", None
    verdict = "carries fewer agents than" if beats(plan.agents_without_aginfer, plan.agents) else "ties with"
    advice = f"Here aginfer {verdict} stock SGLang, so it is not advised for this load."
    return (
        f"{advice} {'Run:' if plan.stock_command else 'Keep the daemon in observe mode, or do without it.'}",
        plan.stock_command,
    )


def _facts(plan: Plan) -> Table:
    table, costs, work = Table.grid(padding=(0, 2)), plan.costs, plan.workload
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    kv = f"{plan.kv_bytes_per_token:,} bytes a token" if plan.kv_bytes_per_token else "The server does not say its size"
    if plan.kv_bytes_per_context:
        kv += f", and {plan.kv_bytes_per_context / 1e6:,.1f} MB a context"
    if machine := plan.machine:
        table.add_row(
            "Model", f"{plan.model}: {machine.params_b:,.4g}B parameters, {machine.active_params_b:,.3g}B active"
        )
        table.add_row("Weights", f"{machine.weights_gb:,.4g} GB, {_SOURCES[machine.weights_source]}")
        table.add_row("GPUs", _gpus(machine))
        kv += f", of which {machine.kv_copies} ranks each hold a copy" * (machine.kv_copies > 1)
    table.add_row("KV", kv)
    tokens = ", ".join(f"{size:,} {_TIERS[tier]}" for tier, size in plan.tier_tokens.items() if size)
    if (stock_tokens := plan.setups[0].tier_tokens.get("dram")) and stock_tokens != plan.tier_tokens["dram"]:
        tokens += f". Stock SGLang holds {stock_tokens:,} in that DRAM."
    table.add_row("Tokens", tokens)
    table.add_row("Level", ": ".join(filter(None, (plan.level, plan.level_reason))))
    context = work.mean_context_tokens
    table.add_row(
        "Work",
        f"{work.source}: a mean turn has {context:,} tokens in, {work.mean_output_tokens:,} out, "
        f"and a pause of {work.mean_gap_s:.3g} s. The longest context has {work.longest_context_tokens:,}.",
    )
    prefill_s, step_s = costs.first_token_s(context, 0), costs.decode_step_s(context)
    table.add_row("Prefill", f"{prefill_s:,.3g} s for that prompt uncached, {_SOURCES[costs.prefill_source]}")
    more_s = costs.decode_step_s(2 * context) - step_s
    step = f"{1000 * step_s:,.3g} ms a token, and {1000 * more_s:.2g} more for each further reply"
    table.add_row("Decode", f"{step}, {_SOURCES[costs.decode_source]}")
    return table


def _gpus(machine: Machine) -> str:
    machines = f" in {machine.nodes} machines" * (machine.nodes > 1)
    groups = f", with {machine.attn_dp_size} groups of attention" * (machine.attn_dp_size > 1)
    return f"{machine.gpus} x {machine.gpu}{machines}, and {machine.tp_size} for each copy of the model{groups}"


def _comparison(plan: Plan) -> Table:
    table = _table("Simulated", "Agents\ncarried", "An agent's\ntok/s", "A turn's\ntime", "Output\ntok/s", "Limit")
    for group, members in groupby(plan.setups, lambda setup: setup.group):
        setups = [setup for setup in members if setup.agents is not None]
        orders = [setup for setup in setups if setup.is_stock and not setup.tier_tokens.get("disk")]
        best = max(orders, key=lambda setup: setup.agents or 0)
        table.add_row(group, style="dim")
        for setup in (setup for setup in setups if setup is best or setup not in orders):
            agents = f"{setup.agents:,}{'+' * setup.is_lower_bound}"
            table.add_row(f"  {setup.label}", agents, *_speeds(setup.at_capacity), setup.limited_by)
    return table


def _overload(plan: Plan) -> Table:
    points = {setup.label: setup.in_overload for setup in plan.setups if setup.in_overload}
    agents = next(iter(points.values())).agents
    table = _table(
        f"Overloaded, by {agents:,}", "An agent's\ntok/s", "A turn's\ntime", "Output\ntok/s", "Longest\nwait"
    )
    for label, point in points.items():
        table.add_row(f"  {label}", *_speeds(point), f"{'over ' * point.is_wait_unfinished}{point.wait_max_s:,.0f} s")
    return table


def _table(first: str, *headings: str) -> Table:
    table = Table(first, box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def _speeds(point: Point | None) -> tuple[str, str, str]:
    if point is None:
        return "-", "-", "-"
    speed = "-" if point.agent_tokens_per_s is None else f"{point.agent_tokens_per_s:,.0f}"
    return speed, "-" if point.turn_s is None else f"{point.turn_s:,.1f} s", f"{point.output_tokens_per_s:,.0f}"


def _additions(plan: Plan) -> Iterator[str]:
    """The flags that give each row, and why a row of the first group is missing."""
    missing: defaultdict[str, list[str]] = defaultdict(list)
    for setup in plan.setups:
        flags = "" if setup.is_stock else f" {' '.join(setup.flags).replace('=', ' ')}"
        written_gb = setup.at_capacity.disk_written_gb_per_day if setup.at_capacity else 0
        if setup.group != plan.setups[0].group:
            yield from [f"{setup.group}:{flags}"] * (setup.label == "aginfer")
        elif setup.why_not:
            missing[setup.why_not] += [setup.label.removeprefix("+ ")] * (setup.name in ("codec", "disk"))
        elif flags.strip() or written_gb:
            yield f"{setup.label}:{flags}" + f"{',' * bool(flags)} {written_gb:,.0f} GB written a day" * bool(
                written_gb
            )
    for why_not, labels in missing.items():
        yield from [f"aginfer was not tried with {' or '.join(labels)}, since {why_not}."] * bool(labels)


def _caveat(plan: Plan) -> str:
    speed = (
        f"its agents get {plan.min_tokens_per_s:g} tokens a second, waits included, and "
        if plan.min_tokens_per_s
        else ""
    )
    return (
        f"\nAll of this is estimated. A load is carried if {speed}at most {LATE_SHARE:.0%} of its agents have been "
        f"waiting over {GRACE * plan.target_wait_s:g} s at a time. Counts within a tenth of one another are a tie."
    )

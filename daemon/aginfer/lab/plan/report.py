"""A plan for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table

from aginfer.lab.plan.choices import STOCK
from aginfer.lab.plan.result import Plan, Point, Setup
from aginfer.lab.plan.trial import GRACE, LATE_SHARE, REBUILD_SHARE

_SOURCES = {
    "estimated": "estimated",
    "fitted": "fitted by the daemon",
    "scaled": "scaled to the server's times",
    "assumed": "assumed",
}


def print_plan(plan: Plan) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.print(
        f"Estimate: {plan.agents:,} agent{'s' * (plan.agents != 1)} within a wait of {plan.target_wait_s:g} s, "
        f"and {plan.agents_without_aginfer:,} without aginfer.\n",
        style="bold",
    )
    console.print(_facts(plan), _comparison(plan))
    for line in filter(None, (*map(_about, plan.setups), *plan.notes, _caveat(plan))):
        console.print(line)
    if plan.command:
        console.print(f"\nRun:\n  {plan.command}", soft_wrap=True)
    else:
        console.print("\nRun your present command with --mode active, and the flags of a row above if you choose one.")


def _facts(plan: Plan) -> Table:
    table, costs, work = Table.grid(padding=(0, 2)), plan.costs, plan.workload
    table.add_column(style="dim")
    table.add_column(overflow="fold")
    kv = f"{plan.kv_bytes_per_token:,} bytes a token" if plan.kv_bytes_per_token else "The server does not say its size"
    if plan.kv_bytes_per_context:
        kv += f", and {plan.kv_bytes_per_context / 1e6:,.1f} MB a context"
    if machine := plan.machine:
        params = f"{machine.params_b:,.4g}B parameters, {machine.active_params_b:,.3g}B active"
        table.add_row("Model", f"{plan.model}: {params}, {machine.weights_gb:,.4g} GB")
        replicas = f"{plan.replicas} replica{'s' * (plan.replicas > 1)}"
        table.add_row("GPUs", f"{machine.gpus} x {machine.gpu}, as {replicas} of {machine.tp_size}")
        kv += f", in {machine.kv_copies} copies" * (machine.kv_copies > 1)
    table.add_row("KV", kv)
    names = {"hbm": "in HBM", "dram": "in DRAM", "disk": "on disk"}
    table.add_row("Tokens", ", ".join(f"{size:,} {names[tier]}" for tier, size in plan.tier_tokens.items() if size))
    table.add_row("Level", ": ".join(filter(None, (plan.level, plan.level_reason))))
    tokens = work.mean_context_tokens
    table.add_row(
        "Work",
        f"{work.source}: a mean turn has {tokens:,} tokens in, {work.mean_output_tokens:,} out, "
        f"and a pause of {work.mean_gap_s:.3g} s. The longest context has {work.longest_context_tokens:,}.",
    )
    prefill_s = costs.prefill_base_s + tokens * (costs.prefill_token_s + tokens * costs.prefill_square_s)
    table.add_row("Prefill", f"{prefill_s:,.3g} s for that prompt uncached, {_SOURCES[costs.prefill_source]}")
    step_ms = 1000 * (costs.decode_base_s + tokens * costs.decode_context_s)
    step = f"{step_ms:,.3g} ms a step, and {1000 * tokens * costs.decode_context_s:.2g} for each further reply"
    table.add_row("Decode", f"{step}, {_SOURCES[costs.decode_source]}")
    return table


def _comparison(plan: Plan) -> Table:
    base = next(setup for setup in plan.setups if setup.name == "aginfer")
    overload = base.in_overload.agents if base.in_overload else 0
    table = Table("Simulated", box=box.SIMPLE, pad_edge=False, collapse_padding=True)
    for heading in ("Agents\ncarried", "Adds", "Output\ntok/s", f"With {overload:,}:\ntok/s", "Longest\nwait"):
        table.add_column(heading, justify="right")
    for setup in plan.setups:
        if setup.agents is not None and setup.in_overload:
            table.add_row(
                setup.label,
                f"{setup.agents:,}{'+' * setup.is_lower_bound}",
                "" if setup is base or setup.name in STOCK else _gain(setup, base),
                f"{setup.at_capacity.output_tokens_per_s:,.0f}" if setup.at_capacity else "-",
                f"{setup.in_overload.output_tokens_per_s:,.0f}",
                _wait(setup.in_overload),
            )
    return table


def _gain(setup: Setup, base: Setup) -> str:
    agents = (setup.agents or 0) - (base.agents or 0)
    return f"+{agents:,}" if agents > 0 else "?" if setup.is_lower_bound else "none"


def _wait(point: Point) -> str:
    return f"{'over ' * point.is_wait_unfinished}{point.wait_max_s:,.0f} s"


def _about(setup: Setup) -> str | None:
    if setup.why_not:
        return f"{setup.label}: not tried, since {setup.why_not}."
    if not setup.flags:
        return None
    line = f"{setup.label}: {' '.join(setup.flags).replace('=', ' ')}"
    if setup.name == "fp8_kv":
        return f"{line}. SGLang has this without aginfer too."
    if setup.name == "disk" and (point := setup.at_capacity):
        return f"{line}. With {point.agents:,} agents, {point.disk_written_gb_per_day:,.0f} GB a day are written to it."
    return line


def _caveat(plan: Plan) -> str:
    return (
        f"\nAll of this is estimated. A load is carried if at most {LATE_SHARE:.0%} of its agents have been waiting "
        f"over {GRACE * plan.target_wait_s:g} s at a time, and at most {REBUILD_SHARE:.0%} of the GPU's time goes to "
        "recomputing evicted KV. Counts within a tenth of one another are a tie."
    )

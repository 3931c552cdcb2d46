"""A plan's curves: output and the longest wait, against load."""

from pathlib import Path

from aginfer.lab.plan.choices import STOCK
from aginfer.lab.plan.result import Plan


def save_plot(plan: Plan, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    output, waits = figure.subplots(1, 2, sharex=True)
    for setup in (setup for setup in plan.setups if setup.curve):
        loads, style = [point.agents for point in setup.curve], ".--" if setup.name in STOCK else ".-"
        [line] = output.plot(loads, [point.output_tokens_per_s for point in setup.curve], style, label=setup.label)
        waits.plot(loads, [point.wait_max_s for point in setup.curve], style, color=line.get_color())
        if carried := setup.at_capacity:
            for axes, value in ((output, carried.output_tokens_per_s), (waits, carried.wait_max_s)):
                axes.plot(carried.agents, value, "o", color=line.get_color(), markersize=8)
    waits.axhline(plan.target_wait_s, color="gray", linestyle=":", label="The target wait")
    output.set(xlabel="Agents", ylabel="Output tokens a second", ylim=(0, None))
    waits.set(xlabel="Agents", ylabel="Longest wait, s", yscale="log")
    output.set_xlim(left=0)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(f"Simulated, with {plan.workload.source}. A large dot is the most carried.", parse_math=False)
    figure.savefig(path)

"""A plan's curves: output, an agent's speed and the longest wait, against load. They are those of its first group."""

from pathlib import Path

from aginfer.lab.plan.result import Plan


def save_plot(plan: Plan, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 4), layout="constrained")
    output, speeds, waits = figure.subplots(1, 3, sharex=True)
    for setup in (setup for setup in plan.setups if setup.curve and setup.group == plan.setups[0].group):
        loads, style = [point.agents for point in setup.curve], ".--" if setup.is_stock else ".-"
        for axes, name in ((output, "output_tokens_per_s"), (speeds, "agent_tokens_per_s"), (waits, "wait_max_s")):
            values = [getattr(point, name) for point in setup.curve]
            [line] = axes.plot(loads, values, style, label=setup.label if axes is output else None)
            if carried := setup.at_capacity:
                axes.plot([carried.agents], [getattr(carried, name)], "o", color=line.get_color(), markersize=8)
    if plan.min_tokens_per_s:
        speeds.axhline(plan.min_tokens_per_s, color="gray", linestyle=":")
    waits.axhline(plan.target_wait_s, color="gray", linestyle=":", label="The limits")
    output.set(xlabel="Agents", ylabel="Output tokens a second", ylim=(0, None))
    speeds.set(xlabel="Agents", ylabel="An agent's tokens a second", ylim=(0, None))
    waits.set(xlabel="Agents", ylabel="Longest wait, s", yscale="log")
    output.set_xlim(left=0)
    figure.legend(loc="outside right center", frameon=False)
    figure.suptitle(f"Simulated, with {plan.workload.source}. A large dot is the most carried.", parse_math=False)
    figure.savefig(path)

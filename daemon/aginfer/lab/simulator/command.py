"""`aginfer simulate`."""

from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import get_args

import click
from msgspec.structs import replace
from rich.console import Console
from rich.progress import track
from rich.text import Text

from aginfer.classes_file import read_classes
from aginfer.lab.bench.options import check_outputs, workload_options
from aginfer.lab.bench.report import print_breakdowns
from aginfer.lab.bench.settings import STANDARD
from aginfer.lab.bench.workload import Workload
from aginfer.lab.simulator.agents import Clients
from aginfer.lab.simulator.daemon import Lever
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.options import hardware_options, read_loads
from aginfer.lab.simulator.report import Run, figures_table, save_plot, sweep_chart, to_json
from aginfer.lab.simulator.run import POLICIES, Setup, run
from aginfer.option_types import SECONDS, TARGET_WAIT, FiniteRange
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S, PolicySettings

SYNTHETIC = replace(STANDARD, token_divisor=1, time_divisor=1.0, synthetic_tokens=10_000, synthetic_turns=16)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


@click.command()
@click.option(
    "--policy",
    "policies",
    type=click.Choice(list(POLICIES)),
    multiple=True,
    default=["aginfer", "stock", "tuned-stock", "hrrn", "unlimited"],
    help="Repeatable.",
)
@click.option(
    "--programs",
    "loads",
    multiple=True,
    default=[str(STANDARD.programs)],
    callback=read_loads,
    metavar="N[,N...]",
    help="Programs running at once. Give several for a sweep.",
)
@workload_options(SYNTHETIC, omit=("programs",))
@click.option("--seeds", type=click.IntRange(min=1), default=1, help="Run this many seeds, counting up from --seed.")
@click.option(
    "--target-wait-s", type=TARGET_WAIT, default=DEFAULT_TARGET_WAIT_S, help="The wait that aginfer aims for."
)
@click.option("--max-wait-s", type=SECONDS, help="Its hard limit on holding a request.  [default: none]")
@click.option("--classes", type=click.Path(path_type=Path), help="The daemon's classes, which --group can name.")
@click.option("--unstreamed", is_flag=True, help="The daemon sees no reply until it has ended.")
@click.option(
    "--without", type=click.Choice(get_args(Lever)), multiple=True, help="Turn off a lever of aginfer. Repeatable."
)
@click.option("--reveal-stops", is_flag=True, help="Show the daemon stop reasons, tools and parents, as agents do.")
@click.option("--aging-factor", type=FiniteRange(min=0), default=Setup.aging_factor, help="For aged-stock.")
@hardware_options
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, readable=False, writable=True, path_type=Path),
    help="Draw the sweep to a PNG, SVG or PDF file. It needs matplotlib.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a list with each run's figures, and no tables.")
def simulate(
    *,
    workload: Workload,
    hardware: Hardware,
    policies: tuple[str, ...],
    loads: list[int],
    seeds: int,
    target_wait_s: float,
    max_wait_s: float | None,
    classes: Path | None,
    unstreamed: bool,
    without: tuple[Lever, ...],
    reveal_stops: bool,
    aging_factor: float,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Replay agent traces in virtual time, against a model of the engine. No GPU is needed.

    With --trace, the defaults are the standard benchmark on an H200. Without it, the programs are synthetic.
    """
    if (peak_tokens := workload.peak_context_tokens) > hardware.hbm_tokens:
        raise click.UsageError(
            f"A turn of {peak_tokens:,} tokens cannot run in --hbm-tokens {hardware.hbm_tokens}. "
            "Raise that, or lower --max-context-tokens."
        )
    if plot:
        check_plot(plot)
    by_name = read_classes(classes).by_name if classes else {}
    for group in workload.settings.group if classes else ():
        if group.traffic_class not in (None, *by_name):
            raise click.UsageError(f"--group names the class {group.traffic_class}, which {classes} does not have.")
    setup = Setup(
        hardware=hardware,
        policy_settings=PolicySettings(target_wait_s, max_wait_s),
        levers_off=without,
        clients=Clients(reveal_stops=reveal_stops, streamed=not unstreamed, classes=by_name),
        aging_factor=aging_factor,
    )
    first_seed, status = workload.settings.seed, Console(stderr=True)
    loads = loads[:1] if workload.open_loop else loads
    plan = list(product(dict.fromkeys(policies), loads, range(first_seed, first_seed + seeds)))
    runs = [
        Run(policy, None if workload.open_loop else load, seed, run(policy, workload.redrawn(load, seed), setup))
        for policy, load, seed in track(
            plan, "Simulating", console=status, transient=True, disable=not status.is_terminal
        )
    ]

    title = f"Simulated: {workload.source}, {runs[0].summary.window_s:.4g} s, {seeds} seed{'s' * (seeds > 1)}"
    if as_json:
        click.echo(to_json(runs), nl=False)
    else:
        Console(highlight=False).print(Text(title, "bold"), figures_table(runs))
        for each in runs:
            print_breakdowns(Console(highlight=False), each.summary, f"{each.policy}, seed {each.seed}")
        if len(loads) > 1:
            Console().print(sweep_chart(runs))
    if plot:
        save_plot(runs, title, plot)


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.UsageError(f"The name for --plot must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    check_outputs([path], ())
    if find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: install aginfer with its `plot` extra.")

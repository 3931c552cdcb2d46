"""`aginfer simulate`."""

import dataclasses
import functools
from collections.abc import Callable
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, get_args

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
from aginfer.lab.simulator.gateway import Fleet, FleetSummary, Rule
from aginfer.lab.simulator.hardware import Hardware
from aginfer.lab.simulator.report import Run, figures_table, fleet_table, job_table, save_plot, sweep_chart, to_json
from aginfer.lab.simulator.run import POLICIES, Setup, replay_fleet, summarise
from aginfer.option_types import SECONDS, TARGET_WAIT, FiniteRange
from aginfer.protocol import CODECS
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S, PolicySettings

_STEP = FiniteRange(min=1e-4)
_HARDWARE: dict[str, tuple[Any, str]] = {
    "hbm_tokens": (click.IntRange(min=1), "KV that the GPU holds."),
    "dram_tokens": (click.IntRange(min=1), "KV that host memory holds."),
    "disk_tokens": (click.IntRange(min=0), "KV that the disk holds. With 0 there is no disk tier."),
    "kv_bytes_per_token": (click.IntRange(min=1), "Uncoded. It serves to count what the disk is written."),
    "disk_write_gb_per_day": (FiniteRange(min=0), "A limit on that.  [default: none]"),
    "chunk_tokens": (click.IntRange(min=64), "The most that one step prefills."),
    "prefill_base_s": (_STEP, "Cost of a prefill step."),
    "prefill_token_s": (SECONDS, "Cost of each token prefilled."),
    "prefill_square_s": (SECONDS, "Times n^2 - c^2, to prefill from c tokens to n."),
    "prefill_context_s": (SECONDS, "GPU time for each cached token of the longest context in a prefill step."),
    "tokenize_token_s": (SECONDS, "CPU time for each prompt token, cached or not."),
    "decode_base_s": (_STEP, "Cost of a decode step."),
    "decode_context_s": (SECONDS, "Its cost for each token of context in the batch."),
    "copy_token_s": (SECONDS, "Time to copy a token between HBM and DRAM."),
    "disk_read_token_s": (SECONDS, "Time to read a token from disk."),
    "disk_write_token_s": (SECONDS, "Time to write one."),
    "control_delay_s": (SECONDS, "From an event to the policy's pass, and from the pass to the engine."),
}
SYNTHETIC = replace(STANDARD, token_divisor=1, time_divisor=1.0, synthetic_tokens=10_000, synthetic_turns=16)
_MAX_REPLICAS = 1024
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _hardware_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command receives them as `hardware`, and as `coded` under the codec."""

    @functools.wraps(command)
    def with_hardware(**values: Any) -> None:
        hardware = Hardware(**{name: values.pop(name) for name in _HARDWARE})
        command(hardware=hardware, coded=hardware.coded(values.pop("kv_codec"), int(values.pop("kv_bits"))), **values)

    about = "For aginfer and oracle, as for the engine. The sizes and costs of DRAM and disk are given uncoded."
    click.option("--kv-codec", type=click.Choice(CODECS), default="auto", help=about)(with_hardware)
    click.option("--kv-bits", type=click.Choice(["16", "8"]), default="16", help="Of the KV in HBM.")(with_hardware)
    for name, (kind, text) in reversed(_HARDWARE.items()):
        flag = "--" + name.replace("_", "-")
        click.option(flag, type=kind, default=getattr(Hardware(), name), help=text)(with_hardware)
    return with_hardware


def _read_loads(_context: click.Context, _param: click.Parameter, given: tuple[str, ...]) -> list[int]:
    try:
        loads = sorted({int(word) for text in given for word in text.split(",")})
    except ValueError:
        loads = [0]
    if loads[0] < 1:
        raise click.BadParameter("expected whole numbers from 1 up, such as 48 or 12,24,48")
    return loads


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
    callback=_read_loads,
    metavar="N[,N...]",
    help="Programs running at once, on all replicas together. Give several for a sweep.",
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
@click.option("--replicas", type=click.IntRange(1, _MAX_REPLICAS), default=1, help="Engines behind SGLang's gateway.")
@click.option(
    "--placement",
    type=click.Choice(get_args(Rule)),
    default=Fleet.rule,
    help="`room` is the rule of deploy/gateway/launch. `requests` goes by open requests, and moves nobody.",
)
@click.option("--join-s", type=SECONDS, help="The last replica joins at this time.  [default: at the start]")
@click.option("--fail-s", type=SECONDS, help="The first replica dies at this time.  [default: never]")
@_hardware_options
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
    coded: Hardware,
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
    replicas: int,
    placement: Rule,
    join_s: float | None,
    fail_s: float | None,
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
    if replicas <= (join_s is not None) + (fail_s is not None):
        raise click.UsageError("--join-s and --fail-s each take a replica, and one more must serve. Raise --replicas.")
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
        fleet=Fleet(replicas=replicas, rule=placement, join_s=join_s, fail_s=fail_s),
    )
    first_seed, status = workload.settings.seed, Console(stderr=True)
    loads = loads[:1] if workload.open_loop else loads
    plan = list(product(dict.fromkeys(policies), loads, range(first_seed, first_seed + seeds)))
    # Only the plugin has a codec.
    with_plugin = dataclasses.replace(setup, hardware=coded)
    runs = [
        _run(policy, workload.redrawn(load, seed), with_plugin if POLICIES[policy].paced else setup)
        for policy, load, seed in track(
            plan, "Simulating", console=status, transient=True, disable=not status.is_terminal
        )
    ]

    job_s = workload.settings.job_s
    length = f"a job of {job_s:g} s" if job_s else f"{runs[0].summary.window_s:.4g} s"
    title = f"Simulated: {workload.source}, {length}, {seeds} seed{'s' * (seeds > 1)}"
    title += f", {replicas} replicas" * (replicas > 1)
    if as_json:
        click.echo(to_json(runs), nl=False)
    else:
        Console(highlight=False).print(Text(title, "bold"), figures_table(runs))
        if job_s:
            Console(highlight=False).print(job_table(runs))
        if replicas > 1:
            Console(highlight=False).print(fleet_table(runs))
        for each in runs:
            print_breakdowns(Console(highlight=False), each.summary, f"{each.policy}, seed {each.seed}")
        if len(loads) > 1:
            Console().print(sweep_chart(runs))
    if plot:
        save_plot(runs, title, plot)


def _run(policy: str, workload: Workload, setup: Setup) -> Run:
    replayed, settings, replicas = replay_fleet(policy, workload, setup), workload.settings, setup.fleet.replicas
    programs = None if workload.open_loop else settings.programs
    fleet = FleetSummary.of(replayed.stays, replicas) if replicas > 1 else None
    return Run(policy, programs, settings.seed, summarise(replayed, workload, setup), fleet)


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise click.UsageError(f"The name for --plot must end in one of {', '.join(_PLOT_SUFFIXES)}.")
    check_outputs([path], ())
    if find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: install aginfer with its `plot` extra.")

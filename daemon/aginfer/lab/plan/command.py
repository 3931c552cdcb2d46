"""`aginfer plan`."""

from pathlib import Path
from typing import Any

import click
import msgspec
from rich.console import Console
from rich.progress import Progress

from aginfer.lab.plan import cards
from aginfer.lab.plan.choices import DISK_GB_PER_S
from aginfer.lab.plan.live import daemon_url
from aginfer.lab.plan.memory import DRAFT_TOKENS
from aginfer.lab.plan.planner import make_plan
from aginfer.lab.plan.plot import save_plot
from aginfer.lab.plan.question import KV_BITS, LONGEST_TARGET_S, MIN_TOKENS_PER_S, Options, question_of
from aginfer.lab.plan.report import print_plan
from aginfer.lab.simulator.command import check_plot
from aginfer.option_types import FiniteRange, Limit, secret
from aginfer.protocol import TOKEN_VARIABLE
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S

_AMOUNT = FiniteRange(min=1e-3, max=1e7)
_COUNT = click.IntRange(1, 1024)
_NEEDS = {
    **dict.fromkeys(("gpu", "kv_bytes_per_token", "weights_gb", "active_params_b"), "model"),
    **dict.fromkeys(("gpus", "nodes", "ram_gb", "tp_size", "attn_dp_size", "speculative_accept_length"), "gpu"),
    **dict.fromkeys(("attention_backend", "gpu_gib", "gpu_tb_per_s", "gpu_tflops"), "gpu"),
}


@click.command()
@click.option("--model", help="A Hugging Face name, a folder or a config.json. No weights are read.")
@click.option("--gpu", help=f"{cards.NAMES}, or another with its figures.")
@click.option("--gpus", type=_COUNT, help="How many there are, in all machines.  [default: 1]")
@click.option("--nodes", type=_COUNT, help="The machines that they are in.  [default: one for each 8]")
@click.option("--tp-size", type=_COUNT, help="GPUs for each copy of the model.  [default: what holds the most KV]")
@click.option(
    "--attn-dp-size",
    type=_COUNT,
    help="Groups of data-parallel attention in each copy.  [default: 1, and it is compared where it may help]",
)
@click.option(
    "--kv-cache-dtype",
    type=click.Choice(list(KV_BITS)),
    help="Plan for this alone.  [default: the checkpoint's, and FP8 is compared]",
)
@click.option(
    "--speculative-accept-length",
    type=FiniteRange(min=1, max=DRAFT_TOKENS),
    help=f"Plan for speculative decoding that gains this many of {DRAFT_TOKENS} tokens a step, as SGLang logs it.",
)
@click.option("--ram-gb", type=_AMOUNT, help="Each machine's memory.")
@click.option("--disk-gb", type=FiniteRange(min=0, max=1e7), help="Each machine's disk tier.  [default: none]")
@click.option("--disk-gb-per-s", type=_AMOUNT, help=f"How fast it reads.  [default: the daemon's, or {DISK_GB_PER_S}]")
@click.option("--disk-write-gb-per-day", type=Limit(min=0), help="A limit on its wear.  [default: its size]")
@click.option("--attention-backend", type=click.Choice(["triton"]), help="If SGLang's default kernels are not used.")
@click.option(
    "--target-wait-s",
    type=FiniteRange(min=1, max=LONGEST_TARGET_S),
    help=f"The longest wait for a first token that is accepted.  [default: the daemon's, or {DEFAULT_TARGET_WAIT_S:g}]",
)
@click.option(
    "--min-tokens-per-s",
    type=FiniteRange(min=0.1, max=10_000),
    default=MIN_TOKENS_PER_S,
    show_default=True,
    help="The least speed at which an agent counts as carried: its output, over the time of its turns.",
)
@click.option(
    "--trace",
    type=click.Path(exists=True, path_type=Path),
    multiple=True,
    help="A recording or a WEKA trace: a file or a folder, repeatable.  [default: synthetic coding agents]",
)
@click.option("--url", type=daemon_url, metavar="URL", help="Take sizes and fitted costs from this daemon.")
@click.option(
    "--token",
    type=secret,
    metavar="TEXT",
    envvar=TOKEN_VARIABLE,
    show_envvar=True,
    help="Its token.  [default: this host's, if the daemon is on it]",
)
@click.option("--gpu-gib", type=_AMOUNT, help="For another card: its memory.")
@click.option("--gpu-tb-per-s", type=_AMOUNT, help="For another card: its memory's bandwidth.")
@click.option("--gpu-tflops", type=_AMOUNT, help="For another card: its dense BF16 arithmetic.")
@click.option("--kv-bytes-per-token", type=click.IntRange(1, 10**9), help="For another architecture: over all layers.")
@click.option("--weights-gb", type=_AMOUNT, help="For another architecture: the size of its files.")
@click.option("--active-params-b", type=_AMOUNT, help="For another architecture: the billions that a token uses.")
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, readable=False, writable=True, path_type=Path),
    help="Draw the curves to a PNG, SVG or PDF file. It needs matplotlib.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON, and nothing else.")
def plan(plot: Path | None, as_json: bool, **given: Any) -> None:
    """Estimate how many agents a machine will carry, and what would add to that. It needs no GPU and no weights.

    Pass --model, --gpu and --ram-gb, or the --url of a running daemon with as many of them as you know.
    """
    _check_complete(given)
    if plot:
        check_plot(plot)
    question = question_of(Options(**given), lambda warning: click.echo(f"Warning: {warning}", err=True))

    status = Console(stderr=True)
    with Progress(console=status, transient=True, disable=not status.is_terminal) as progress:
        task = progress.add_task("Simulating", total=1.0)
        result = make_plan(question, lambda share: progress.update(task, completed=share), has_curves=bool(plot))
    if as_json:
        click.echo(msgspec.json.format(msgspec.json.encode(result)))
    else:
        print_plan(result)
    if plot:
        save_plot(result, plot)


def _check_complete(given: dict[str, Any]) -> None:
    if not given["url"] and (missing := [_flag(name) for name in ("model", "gpu", "ram_gb") if not given[name]]):
        raise click.UsageError(f"Without the --url of a daemon, a plan needs {', '.join(missing)}.")
    for name, needed in _NEEDS.items():
        if given[name] and not given[needed]:
            raise click.UsageError(f"{_flag(name)} is of no use without {_flag(needed)}.")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")

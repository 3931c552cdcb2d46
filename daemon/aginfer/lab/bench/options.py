"""The command-line options of every command that replays a workload."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from aginfer.lab.bench.settings import STANDARD, SYNTHETIC, Group, Settings
from aginfer.lab.bench.workload import Workload
from aginfer.lab.traces.load import load_trace
from aginfer.lab.traces.model import TraceError
from aginfer.lab.traces.synthetic import synthetic_trace
from aginfer.option_types import SECONDS, FiniteRange

_COUNT = click.IntRange(min=1)
_POSITIVE = FiniteRange(min=0, min_open=True)

_MOST_INTERVALS = 10_000


class _GroupType(click.ParamType[Group]):
    name = "N[,class=NAME][,key=NAME][,from=S][,until=S]"
    _FIELDS = {"class": "traffic_class", "key": "key", "from": "from_s", "until": "until_s"}

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Group:
        programs, *pairs = value.split(",")
        fields: dict[str, Any] = {"programs": _COUNT.convert(programs, param, ctx)}
        for name, _, text in (pair.strip().partition("=") for pair in pairs):
            if (field := self._FIELDS.get(name)) is None or not re.fullmatch(r"[\w.-]+", text, re.ASCII):
                self.fail(f"expected {self.name}, with names of letters, digits, dots and dashes", param, ctx)
            fields[field] = SECONDS.convert(text, param, ctx) if field.endswith("_s") else text
        group = Group(**fields)
        if group.until_s is not None and group.until_s <= group.from_s:
            self.fail("`until` must be later than `from`", param, ctx)
        return group


_OPTIONS: dict[str, tuple[Any, str]] = {
    "programs": (_COUNT, "Programs running at once, each in a closed-loop slot."),
    "ramp_s": (SECONDS, "Time over which the slots start."),
    "warmup_s": (SECONDS, "Time before the measured window, the ramp included."),
    "window_s": (_POSITIVE, "Length of the measured window."),
    "job_s": (_POSITIVE, "Run a fixed job and no window: each slot's turns would take this long on an idle engine."),
    "seed": (click.INT, "Seed of the draws."),
    "token_divisor": (_COUNT, "Divide token counts by this. It must divide the trace's block size."),
    "time_divisor": (_POSITIVE, "Divide gaps and arrival times by this."),
    "gap_cap_s": (SECONDS, "Cap gaps at this before dividing them."),
    "max_context_tokens": (_COUNT, "Keep programs whose prompt plus output stays under this, before dividing."),
    "half": (click.Choice(["all", "even", "odd"]), "Use every other program: tune on one half, report on the other."),
    "subagents": (click.BOOL, "Also replay subagents, each as its own program, while the parent waits."),
    "synthetic_tokens": (_COUNT, "Without a trace: the mean size of a first prompt."),
    "synthetic_turns": (_COUNT, "Without a trace: the mean number of turns in a program."),
    "group": (_GroupType(), "N more programs, with their own figures. Times count from the start. Repeatable."),
    "interval_s": (_POSITIVE, "Also report the output in each interval of this length."),
}


def workload_options(
    synthetic: Settings = SYNTHETIC, omit: tuple[str, ...] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds the options to a command, which receives them as one argument, `workload`.

    `synthetic` holds the defaults for a run without a trace. The command declares those in `omit` itself.
    """
    options = {name: option for name, option in _OPTIONS.items() if name not in omit}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_workload(trace: tuple[Path, ...], **values: Any) -> None:
            given = {name: value for name in options if (value := values.pop(name)) is not None}
            if "job_s" in given and given.keys() & {"warmup_s", "window_s"}:
                raise click.UsageError("--job-s measures the whole run, so --warmup-s and --window-s do not apply.")
            try:
                workload = _build(trace, replace(STANDARD if trace else synthetic, **given))
            except TraceError as error:
                raise click.ClickException(str(error)) from None
            command(workload=workload, **values)

        for name, (kind, text) in reversed(options.items()):
            if kind is click.BOOL:
                click.option(_flag(name), is_flag=True, default=None, help=text)(with_workload)
            else:
                text += _defaults(name, synthetic)
                click.option(_flag(name), type=kind, multiple=name == "group", help=text)(with_workload)
        return click.option(
            "--trace",
            type=click.Path(exists=True, path_type=Path),
            multiple=True,
            help="A recording, or a WEKA or Mooncake trace: a file or a folder, repeatable.  [default: synthetic]",
        )(with_workload)

    return decorate


def command_words(context: click.Context, omit: tuple[str, ...] = ()) -> list[str]:
    """The running command as the user gave it, fit to publish: paths are cut to their last part."""
    words = ["aginfer", context.command.name or ""]
    for param in context.command.params:
        name = param.name or ""
        if name in omit or context.get_parameter_source(name) in (None, click.core.ParameterSource.DEFAULT):
            continue
        given = context.params[name]
        for value in given if isinstance(given, tuple) else (given,):
            if value is True:
                words.append(param.opts[0])
            elif value is not False:
                words += [param.opts[0], value.absolute().name if isinstance(value, Path) else str(value)]
    return words


def check_outputs(outputs: list[Path], traces: tuple[Path, ...]) -> None:
    """Leaves an existing file as it is, in case the run never ends."""
    taken = {trace.resolve() for trace in traces}
    for path in outputs:
        if path.resolve() in taken:
            raise click.UsageError(f"{path} is already used as a trace or as the other output.")
        taken.add(path.resolve())
        try:
            if not path.exists():
                path.touch()
                path.resolve().unlink()
        except OSError as error:
            raise click.UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _build(paths: tuple[Path, ...], settings: Settings) -> Workload:
    length, length_s = ("--job-s", settings.job_s) if settings.job_s else ("--window-s", settings.window_s)
    if settings.interval_s and not 1 <= length_s / settings.interval_s <= _MOST_INTERVALS:
        raise click.UsageError(f"--interval-s must fit in {length} from 1 to {_MOST_INTERVALS:,} times.")
    if not paths and settings.synthetic_tokens and settings.synthetic_turns:
        return Workload(synthetic_trace(settings.seed, settings.synthetic_tokens, settings.synthetic_turns), settings)
    if settings.synthetic_tokens or settings.synthetic_turns:
        raise click.UsageError("--synthetic-tokens and --synthetic-turns do not apply to a --trace.")
    return Workload(load_trace(paths, lambda warning: click.echo(f"Warning: {warning}", err=True)), settings)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _defaults(name: str, synthetic: Settings) -> str:
    with_trace, without = getattr(STANDARD, name), getattr(synthetic, name)
    if without in (None, ()):
        return ""
    if with_trace in (None, without):
        return f"  [default: {without}]"
    return f"  [default: {with_trace:g}; synthetic: {without:g}]"

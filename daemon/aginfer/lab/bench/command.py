"""`aginfer bench`."""

import asyncio
import re
import secrets
import shlex
from pathlib import Path
from typing import Any

import click
import msgspec
import uvloop
from rich.console import Console

from aginfer.lab.bench.client import ServerError, connect
from aginfer.lab.bench.options import check_outputs, command_words, workload_options
from aginfer.lab.bench.probe import probe_idle_costs
from aginfer.lab.bench.records import TurnRecord
from aginfer.lab.bench.replay import Replay
from aginfer.lab.bench.report import print_result, show_progress
from aginfer.lab.bench.result import Result, WorkloadInfo, read_idle_costs
from aginfer.lab.bench.score import score_run
from aginfer.lab.bench.workload import Workload
from aginfer.option_types import SECONDS, http_url, secret
from aginfer.scheduler.costs import Costs

_INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
_OUTPUT = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)


class _Options(msgspec.Struct, kw_only=True):
    url: str
    model: str | None
    api_key: str | None
    salt: str
    probe_s: float
    idle_costs: Path | None
    label: str | None
    hardware: str | None
    out: Path | None
    turns_out: Path | None
    as_json: bool


def _publishable_url(text: str) -> str:
    """The URL is written to the result, so it must have no place for a secret."""
    if any(mark in http_url(text) for mark in "@?#"):
        raise click.BadParameter("it must have no user, password or query; pass a key with --api-key")
    return text


def _check_salt(_context: click.Context, _param: click.Parameter, salt: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,32}", salt):
        raise click.BadParameter("use 1 to 32 letters, digits, dots, dashes or underscores")
    return salt


def _load_idle_costs(path: Path) -> Costs:
    try:
        return read_idle_costs(path)
    except (OSError, ValueError) as error:
        raise click.UsageError(f"{path} is not a result with idle costs: {error}") from None


@click.command()
@click.option("--url", required=True, type=_publishable_url, metavar="URL", help="The server, with or without /v1.")
@click.option("--model", help="The model to ask for.  [default: the first in /v1/models]")
@click.option(
    "--api-key", type=secret, metavar="TEXT", envvar="AGINFER_BENCH_API_KEY", show_envvar=True, help="A bearer token."
)
@workload_options()
@click.option(
    "--salt",
    default=lambda: secrets.token_hex(4),
    callback=_check_salt,
    help="Varies prompt text and program ids, but not the draws.  [default: random, so no run hits another's cache]",
)
@click.option(
    "--probe-s",
    type=SECONDS,
    default=10.0,
    show_default=True,
    help="Time allowed for measuring the idle server. 0 skips that, and so the slowdowns.",
)
@click.option("--idle-costs", type=_INPUT, help="Take the idle costs from this earlier result, and do not probe.")
@click.option("--label", help="A name for this run, kept in the result.")
@click.option("--hardware", help="What the server runs on, kept in the result.")
@click.option("--out", type=_OUTPUT, help="Write the result to this file, as JSON.")
@click.option("--turns-out", type=_OUTPUT, help="Write every turn to this file, as JSON lines.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, and the tables on stderr.")
def bench(workload: Workload, **values: Any) -> None:
    """Replay agent traces against an OpenAI-style server.

    With --trace, the defaults are the standard benchmark. Without it, a small synthetic workload runs for 30 s.
    The exit status is 1 if any request failed.
    """
    context = click.get_current_context()
    options = _Options(**values)
    check_outputs([path for path in (options.out, options.turns_out) if path], context.params["trace"])
    command = shlex.join(command_words(context, omit=("api_key",)))
    records: list[TurnRecord] = []
    try:
        result = uvloop.run(_measure(workload, options, command, records))
    except ServerError as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        # A run that was cut short has no figures to compare, but its turns show how far it got.
        _write(options.turns_out if records else None, msgspec.json.Encoder().encode_lines(records))
        raise

    # Files go first, so that a closed pipe loses nothing, and a full disk still leaves the figures on the screen.
    try:
        _write(options.out, result.to_json())
        _write(options.turns_out, msgspec.json.Encoder().encode_lines(records))
    finally:
        print_result(Console(stderr=options.as_json, highlight=False), result)
        if options.as_json:
            click.echo(result.to_json(), nl=False)
    if result.summary.failed_requests:
        context.exit(1)


def _write(path: Path | None, content: bytes) -> None:
    try:
        if path:
            path.write_bytes(content)
    except OSError as error:
        raise click.ClickException(f"Cannot write the output: {error}") from None


async def _measure(workload: Workload, options: _Options, command: str, records: list[TurnRecord]) -> Result:
    console = Console(stderr=True)
    idle = _load_idle_costs(options.idle_costs) if options.idle_costs else None
    async with connect(options.url, options.model, options.api_key) as client:
        if idle is None and options.probe_s:
            with console.status("Probing the idle server"):
                idle = await probe_idle_costs(client, options.salt, workload.peak_prompt_tokens, options.probe_s)
        replay = Replay(workload, client, options.salt, records)
        async with asyncio.TaskGroup() as tasks:
            progress = tasks.create_task(show_progress(console, replay))
            window = await replay.run()
            progress.cancel()
    return Result(
        command=command,
        label=options.label,
        hardware=options.hardware,
        url=options.url,
        model=Path(client.model).name if client.model.startswith("/") else client.model,
        salt=options.salt,
        workload=WorkloadInfo.of(workload),
        settings=workload.settings,
        idle_costs=idle,
        summary=score_run(records, workload.settings, window, idle),
    )

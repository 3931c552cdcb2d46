"""The flags of the long-running commands. Each has a variable: --max-wait-s is AGINFER_MAX_WAIT_S."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from aginfer.cli.launch.engine import DEFAULT_MODEL
from aginfer.option_types import TARGET_WAIT, FiniteRange, Folders, Limit, http_url, secret
from aginfer.protocol import CODECS, DEFAULT_THRESHOLDS, EXIT_CONFIG, SUPPORT_LEVELS
from aginfer.scheduler.settings import DEFAULT_TARGET_WAIT_S

F = TypeVar("F", bound=Callable[..., Any])


class ServiceCommand(click.Command):
    """A bad setting exits with the status that stops a supervisor from restarting."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.exit_code = EXIT_CONFIG  # type: ignore[misc]
            raise


def variable(flag: str) -> str:
    return "AGINFER_" + flag.removeprefix("--").removeprefix("aginfer-").replace("-", "_").upper()


def option(flag: str, kind: Any, default: object, about: str, **extra: Any) -> Callable[[F], F]:
    if default is not None:
        extra["default"] = default
    return click.option(flag, type=kind, help=about, envvar=variable(flag), show_envvar=True, **extra)


def _together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(command: F) -> F:
        for add in reversed(options):
            command = add(command)
        return command

    return apply


def _drain_s(context: click.Context, _: click.Parameter, given: float | None) -> float:
    """Behind a gateway, other replicas serve meanwhile, so there is no hurry."""
    if given is not None:
        return given
    return 300.0 if context.params.get("gateway_url") else 20.0


PORT = click.IntRange(1, 65535)
_COUNT = click.IntRange(min=1)
_AMOUNT = FiniteRange(min=0)
_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)

daemon_options = _together(
    option("--host", str, "127.0.0.1", "The address to listen on."),
    option("--port", PORT, 8300, "The port for agents."),
    option("--mode", click.Choice(["active", "observe"]), "active", "`observe` relays and reports, and no more."),
    option(
        "--target-wait-s",
        TARGET_WAIT,
        DEFAULT_TARGET_WAIT_S,
        "The wait that some output is given up to keep under. Overload stretches waits past it.",
    ),
    option("--max-wait-s", _AMOUNT, None, "A hard limit on holding, kept whatever it costs.  [default: none]"),
    option("--program-idle-s", FiniteRange(min=0, min_open=True), 3600.0, "A program idle for this long has ended."),
    option("--theta-lo", _AMOUNT, DEFAULT_THRESHOLDS.theta_lo, "Migrations bring a tier down to this share."),
    option("--theta-hi", _AMOUNT, DEFAULT_THRESHOLDS.theta_hi, "Migrations start above this share."),
    option("--theta-crit", _AMOUNT, DEFAULT_THRESHOLDS.theta_crit, "Cold turns wait while more of HBM is locked."),
    option("--migrate-freshness-ms", _AMOUNT, 30000.0, "An older migration is dropped unsent. 0 turns this off."),
    option("--sustained-escalate-fails", _COUNT, 100, "The daemon exits after this many failures in a row..."),
    option("--sustained-escalate-age-s", _AMOUNT, 300.0, "...if undelivered work is also this old."),
    option("--dump-dir", _FOLDER, Path(tempfile.gettempdir()), "Where it then leaves a dump."),
    option("--record", _FILE, None, "Append a trace of the traffic, without its text, to this file."),
    option("--classes", _FILE, None, "A TOML file of traffic classes and their keys. It is reread when it changes."),
    option("--keepalive-after-s", _AMOUNT, 45.0, "A stream that waits this long gets keep-alives. 0 turns them off."),
    option(
        "--gateway-url",
        http_url,
        None,
        "SGLang's gateway, if it is in front. Programs are then handed to replicas that have more room.",
        metavar="URL",
        is_eager=True,
    ),
    option(
        "--drain-s",
        _AMOUNT,
        None,
        "On SIGTERM, how long replies in flight may go on.  [default: 20, or 300 with --gateway-url]",
        callback=_drain_s,
    ),
    option("--max-programs", _COUNT, 10000, "Past this, the longest-idle program of the key with the most is ended."),
    option("--max-held", _COUNT, 4096, "Past this many held requests, a cold one gets 429."),
    option("--max-held-mib", _COUNT, 2048, "The same, for the size of their bodies."),
    option("--max-upload-mib", _COUNT, 256, "Past this much of bodies still arriving, the largest gets 429."),
    option("--upload-timeout-s", FiniteRange(min=0, min_open=True), 60.0, "A slower body gets 408."),
    option("--log-level", click.Choice(["debug", "info", "warning", "error"]), "info", "The least that is logged."),
    option(
        "--allow-origins",
        str,
        None,
        "Web origins, with commas between them, that may call without a key. Local ones always may.",
        metavar="ORIGINS",
    ),
    option(
        "--token",
        secret,
        None,
        "Guards /aginfer/ on both sides. Prefer the variable.  [default: the host's, which `aginfer token` prints]",
        metavar="TEXT",
    ),
    option("--engine-api-key", secret, None, "SGLang's --api-key. Agents then need a key too.", metavar="TEXT"),
)

engine_options = _together(
    option("--model", str, DEFAULT_MODEL, "A Hugging Face name or a folder."),
    option("--device", click.Choice(["auto", "gpu", "cpu"]), "auto", "`auto` takes a GPU where there is one."),
    option("--disk-gb", _AMOUNT, 0.0, "The size of the disk tier, or 0 for none."),
    option(
        "--disk-write-gb-per-day",
        Limit(min=0),
        None,
        "A limit on its wear, for the whole host.  [default: the size of its file system]",
    ),
    option(
        "--disk-dir",
        Folders(file_okay=False, path_type=Path),
        None,
        "Its folder. Repeat it for several drives.  [default: ~/.cache/aginfer/kv]",
        multiple=True,
    ),
    option(
        "--kv-codec",
        click.Choice(CODECS),
        "auto",
        "How KV is stored in DRAM and on disk. `exact` loses nothing, and `auto` uses it wherever it can. "
        "The others lose a little.",
    ),
    click.option(
        "--one-copy/--no-one-copy",
        default=True,
        envvar=variable("--one-copy"),
        show_envvar=True,
        help="Keep one copy a host of the KV that tensor-parallel ranks hold alike, so that the same memory holds "
        "more tokens.",
    ),
    option("--require-level", click.Choice(SUPPORT_LEVELS), None, "Refuse to serve at a lower level than this."),
    click.argument("sglang_flags", nargs=-1, type=click.UNPROCESSED, metavar="[-- SGLANG_FLAGS]"),
)

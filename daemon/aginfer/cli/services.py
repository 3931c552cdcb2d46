"""`aginfer serve`, `daemon`, `engine`, `doctor` and `token`."""

import asyncio
import os
import signal
import sys
from dataclasses import fields
from functools import partial
from typing import Any

import click
import structlog
import uvloop
from yarl import URL

from aginfer.classes_file import read_classes
from aginfer.cli.daemon import run_daemon
from aginfer.cli.doctor.checks import Plan, all_checks, preflight
from aginfer.cli.doctor.network import check_engine
from aginfer.cli.launch.engine import EngineOptions, engine_command, known_support
from aginfer.cli.launch.host import raise_file_limit
from aginfer.cli.launch.summary import summary
from aginfer.cli.launch.supervisor import Child, supervise
from aginfer.cli.options import PORT, ServiceCommand, daemon_options, engine_options, option, variable
from aginfer.control_token import chosen_token, own_token
from aginfer.errors import DeploymentError
from aginfer.option_types import http_url, secret
from aginfer.protocol import EXIT_CONFIG, TOKEN_VARIABLE
from aginfer.proxy.gateway import NOTICE_LIMIT_S
from aginfer.settings import Settings
from aginfer.status.logs import configure_logging

log = structlog.get_logger()

_LOOPBACK = "127.0.0.1"
_ENGINE_GRACE_S = 5.0


@click.command(cls=ServiceCommand)
@option("--engine-url", http_url, None, "The engine to schedule for.", required=True, metavar="URL")
@option("--engine-kind", click.Choice(["aginfer", "stock"]), "aginfer", "`stock` is any server without the plugin.")
@option("--cache-tokens", click.IntRange(1, 10**12), None, "A stock engine's cache.  [default: what it reports]")
@daemon_options
def daemon(**options: Any) -> None:
    """Run the sidecar alone, under a supervisor of your own."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    settings = Settings(**options)
    if settings.cache_tokens and settings.engine_kind != "stock":
        raise DeploymentError("--cache-tokens is for --engine-kind stock. The plugin reports the size.")
    configure_logging(settings.log_level)
    raise_file_limit()
    sys.exit(uvloop.run(run_daemon(settings)))


@click.command(cls=ServiceCommand)
@option("--aginfer-notify-url", http_url, None, "The daemon's address.", required=True, metavar="URL")
@click.option("--host", default=_LOOPBACK, help="The address to listen on.")
@click.option("--port", type=PORT, default=30000, help="The engine's port.")
@engine_options
def engine(aginfer_notify_url: str, **options: Any) -> None:
    """Run patched SGLang alone. Flags after `--` go to SGLang, and override aginfer's defaults."""
    command, env = engine_command(EngineOptions(notify_url=aginfer_notify_url, **options))
    # The plugin would find the same token, but a fault in that is better met before the model has loaded.
    own_token(chosen_token())
    os.execve(command[0], command, env)


@click.command(cls=ServiceCommand)
@engine_options
@option("--engine-port", PORT, 30000, "The engine's port, on loopback.")
@daemon_options
def serve(engine_port: int, **options: Any) -> None:
    """Run the engine and the daemon, and restart either if it dies. Flags after `--` go to SGLang."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if options["classes"]:
        read_classes(options["classes"])
    preflight(_plan(engine_port=engine_port, **options))
    daemon_settings = {field.name: options.pop(field.name, None) for field in fields(Settings)}
    daemon_settings["engine_url"] = engine_url = f"http://{_LOOPBACK}:{engine_port}"
    is_token_chosen = bool(daemon_settings["token"])
    daemon_settings["token"] = token = own_token(daemon_settings["token"])
    daemon_settings["engine_api_key"] = daemon_settings["engine_api_key"] or _api_key_among(options["sglang_flags"])
    settings = Settings(**daemon_settings)
    configure_logging(settings.log_level)
    reachable_at = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)
    url = str(URL.build(scheme="http", host=reachable_at, port=settings.port))

    command, env = engine_command(EngineOptions(host=_LOOPBACK, port=engine_port, notify_url=url, **options))
    if known_support().level == "gated":
        daemon_settings["engine_kind"] = "stock"
    log.info("live_page", url=f"{url}/")
    # Settings travel as variables, which keeps the secrets out of the process list.
    variables = {variable(name): str(value) for name, value in daemon_settings.items() if value is not None}
    engine_child = Child("engine", command, env | {TOKEN_VARIABLE: token}, f"{engine_url}/ready", _ENGINE_GRACE_S)
    daemon_command = [sys.executable, "-m", "aginfer", "daemon"]
    daemon_grace_s = NOTICE_LIMIT_S + settings.drain_s + 3
    daemon_child = Child("daemon", daemon_command, os.environ | variables, f"{url}/health", daemon_grace_s)
    sys.exit(asyncio.run(supervise(engine_child, daemon_child, url, partial(summary, url, token, is_token_chosen))))


@click.command(cls=ServiceCommand)
@engine_options
@option("--host", str, _LOOPBACK, "The address that the daemon will listen on.")
@option("--port", PORT, 8300, "The daemon's port.")
@option("--engine-port", PORT, 30000, "The engine's port, on loopback.")
@option("--engine-url", http_url, None, "Check this running engine, and not the machine.", metavar="URL")
@option("--token", secret, None, "Its token, if it is not this host's. Prefer the variable.", metavar="TEXT")
@option("--engine-api-key", secret, None, "Its --api-key, if it has one.", metavar="TEXT")
def doctor(engine_url: str | None, token: str | None, engine_api_key: str | None, **options: Any) -> None:
    """Say why `aginfer serve` will or will not start here with these flags, and what to do about it."""
    failed = False
    plan = _plan(**options)
    findings = [check_engine(engine_url, token, engine_api_key, plan.require_level)] if engine_url else all_checks(plan)
    for finding in findings:
        click.echo(finding)
        failed |= finding.level == "FAIL"
    sys.exit(EXIT_CONFIG if failed else 0)


@click.command()
def token() -> None:
    """Print the token that the live page and the routes under /aginfer/ ask for.

    It is AGINFER_TOKEN if that is set, and otherwise this user's token on this host. Run it as the daemon's user.
    """
    click.echo(own_token(chosen_token()))


def _plan(**options: Any) -> Plan:
    return Plan(**{field.name: options[field.name] for field in fields(Plan)})


def _api_key_among(flags: tuple[str, ...]) -> str | None:
    words = [word for flag in flags for word in (flag.split("=", 1) if flag.startswith("--") else [flag])]
    return words[words.index("--api-key") + 1] if "--api-key" in words[:-1] else None

"""`aginfer serve`, `daemon` and `engine`."""

import asyncio
import os
import secrets
import sys
from dataclasses import fields
from typing import Any

import click
import uvloop
from yarl import URL

from aginfer.cli.options import PORT, ServiceCommand, daemon_options, engine_options, http_url, option, variable
from aginfer.control.daemon import Daemon
from aginfer.control.settings import Settings
from aginfer.launch.engine import EngineOptions, engine_command
from aginfer.launch.host import listen, raise_file_limit
from aginfer.launch.supervisor import Child, supervise
from aginfer.telemetry.logs import configure_logging

_LOOPBACK = "127.0.0.1"
_ENGINE_GRACE_S = 5.0


@click.command(cls=ServiceCommand)
@option("--engine-url", http_url, None, "The patched SGLang to schedule for.", required=True, metavar="URL")
@daemon_options
def daemon(**options: Any) -> None:
    """Run the sidecar alone, under a supervisor of your own."""
    settings = Settings(**options)
    configure_logging(settings.log_level)
    raise_file_limit()
    sys.exit(uvloop.run(Daemon(settings).run()))


@click.command(cls=ServiceCommand)
@option("--aginfer-notify-url", http_url, None, "The daemon's address.", required=True, metavar="URL")
@click.option("--host", default=_LOOPBACK, help="The address to listen on.")
@click.option("--port", type=PORT, default=30000, help="The engine's port.")
@engine_options
def engine(aginfer_notify_url: str, **options: Any) -> None:
    """Run patched SGLang alone. Flags after `--` go to SGLang, and override aginfer's defaults."""
    command, env = engine_command(EngineOptions(notify_url=aginfer_notify_url, **options))
    os.execve(command[0], command, env)


@click.command(cls=ServiceCommand)
@engine_options
@option("--engine-port", PORT, 30000, "The engine's port, on loopback.")
@daemon_options
def serve(engine_port: int, **options: Any) -> None:
    """Run the engine and the daemon, and restart either if it dies. Flags after `--` go to SGLang."""
    daemon_settings = {field.name: options.pop(field.name, None) for field in fields(Settings)}
    daemon_settings["engine_url"] = engine_url = f"http://{_LOOPBACK}:{engine_port}"
    daemon_settings["token"] = token = daemon_settings["token"] or secrets.token_urlsafe()
    daemon_settings["engine_api_key"] = daemon_settings["engine_api_key"] or _api_key_among(options["sglang_flags"])
    settings = Settings(**daemon_settings)
    configure_logging(settings.log_level)
    reachable_at = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(settings.host, settings.host)
    url = str(URL.build(scheme="http", host=reachable_at, port=settings.port))

    command, env = engine_command(EngineOptions(host=_LOOPBACK, port=engine_port, notify_url=url, **options))
    with listen(_LOOPBACK, engine_port), listen(settings.host, settings.port):
        pass  # Both ports are free, which is better learned now than after the model has loaded.
    # Settings travel as variables, which keeps the secrets out of the process list.
    variables = {variable(name): str(value) for name, value in daemon_settings.items() if value is not None}
    engine_child = Child("engine", command, env | {"AGINFER_TOKEN": token}, f"{engine_url}/ready", _ENGINE_GRACE_S)
    daemon_command = [sys.executable, "-m", "aginfer", "daemon"]
    daemon_child = Child("daemon", daemon_command, os.environ | variables, f"{url}/health", settings.drain_s + 3)
    sys.exit(asyncio.run(supervise(engine_child, daemon_child, url)))


def _api_key_among(flags: tuple[str, ...]) -> str | None:
    words = [word for flag in flags for word in (flag.split("=", 1) if flag.startswith("--") else [flag])]
    return words[words.index("--api-key") + 1] if "--api-key" in words[:-1] else None

"""The `aginfer` command."""

from pkgutil import resolve_name

import click

_COMMANDS = {
    **dict.fromkeys(("serve", "daemon", "engine", "doctor", "token"), "aginfer.cli.services"),
    "files": "aginfer.cli.files",
    "plan": "aginfer.lab.plan.command",
    "bench": "aginfer.lab.bench.command",
    "simulate": "aginfer.lab.simulator.command",
}


class _Commands(click.Group):
    """Imports only the command that is run, so that the daemon never loads the offline tools."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(f"{_COMMANDS[cmd_name]}:{cmd_name}") if cmd_name in _COMMANDS else None


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 110})
@click.version_option(package_name="aginfer")
def main() -> None:
    """A KV-cache scheduler for LLM agents on SGLang."""

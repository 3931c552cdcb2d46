"""Checks of the command's own options, all made before the first request."""

import re
from pathlib import Path

import click

from aginfer.lab.bench.costs import IdleCosts
from aginfer.lab.bench.result import read_idle_costs
from aginfer.option_types import http_url


def publishable_url(text: str) -> str:
    """The URL is written to the result, so it must have no place for a secret."""
    if any(mark in http_url(text) for mark in "@?#"):
        raise click.BadParameter("it must have no user, password or query; pass a key with --api-key")
    return text


def check_salt(_context: click.Context, _param: click.Parameter, salt: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,32}", salt):
        raise click.BadParameter("use 1 to 32 letters, digits, dots, dashes or underscores")
    return salt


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


def load_idle_costs(path: Path) -> IdleCosts:
    try:
        return read_idle_costs(path)
    except (OSError, ValueError) as error:
        raise click.UsageError(f"{path} is not a result with idle costs: {error}") from None

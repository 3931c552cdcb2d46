"""Option types that several commands share. A message never repeats a value that may hold a secret."""

import math
import os
from collections.abc import Sequence
from typing import Any

import click
from yarl import URL

from aginfer.rules import UNLIMITED


class FiniteRange(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class Limit(FiniteRange):
    """`unlimited` is infinity."""

    name = f"number|{UNLIMITED}"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        return math.inf if value == UNLIMITED else super().convert(value, param, ctx)


class Folders(click.Path):
    """For an option that repeats. Its variable lists them with colons between, unless all of it names one."""

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        paths = [path for path in rv.split(os.pathsep) if path]
        return paths if all(map(os.path.isabs, paths)) and not os.path.isdir(rv) else [rv]


SECONDS = FiniteRange(min=0)
TARGET_WAIT = FiniteRange(min=0.1, max=1e6)


def http_url(text: str) -> str:
    try:
        url = URL(text)
        valid = url.scheme in ("http", "https") and url.host and url.port != 0 and text.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise click.BadParameter("it is not a URL such as http://127.0.0.1:30000")
    return text


def secret(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise click.BadParameter("it must be printable ASCII, with no line break at its end")
    return text.strip()

"""Option types that several commands share. Their messages never repeat the value, which may hold a secret."""

import click
from yarl import URL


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

"""Checks a command line that a file in deploy/ holds, without running it."""

from aginfer.cli import main as cli


def parse(arguments):
    """The settings that the real command line makes of some arguments. It raises on any that it does not know."""
    name, *rest = arguments
    return cli.get_command(None, name).make_context(name, rest).params

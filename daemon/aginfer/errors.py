import click

from aginfer.protocol import EXIT_CONFIG


class DeploymentError(click.ClickException):
    """A fault that no restart can cure: one message, then the exit status that tells a supervisor so."""

    exit_code = EXIT_CONFIG

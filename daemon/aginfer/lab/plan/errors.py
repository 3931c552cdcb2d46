import click


class PlanError(click.ClickException):
    """The message says what to pass or change."""


class UnknownArchitecture(Exception):
    """The message says what in the config cannot be sized."""

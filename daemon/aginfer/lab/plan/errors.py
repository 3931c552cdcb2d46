import click


class PlanError(click.ClickException):
    """The message says what to pass or change."""


class Unsizable(Exception):
    """The message says what in the config stands in the way."""

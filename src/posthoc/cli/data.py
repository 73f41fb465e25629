"""`posthoc data`: check, pack and encode data sets."""

import click


@click.group("data")
def command() -> None:
    """Check, pack or encode a data set."""

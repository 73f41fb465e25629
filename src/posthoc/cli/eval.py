"""`posthoc eval`."""

import click


@click.command("eval")
def command() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")

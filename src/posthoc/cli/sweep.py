"""`posthoc sweep`."""

import click


@click.command("sweep")
def command() -> None:
    """Not built yet."""
    raise click.ClickException("not built yet")


def sweep_and_print(run_path: object) -> None:
    raise click.ClickException("not built yet")

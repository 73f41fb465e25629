"""`posthoc export`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.options import model_options, open_chosen_model
from posthoc.cli.terminal import say


@click.command("export")
@click.argument("name", metavar="MODEL")
@click.option("--to", "form", type=click.Choice(["safetensors"]), required=True, help="The format.")
@click.option(
    "--out", type=click.Path(path_type=Path), required=True, help="A folder, or one file NAME.safetensors."
)
@model_options
def command(name: str, form: str, out: Path, **choice: Any) -> None:
    """Write a model for use elsewhere, with a model card."""
    from posthoc import distributed
    from posthoc.integrations.export import export

    model = open_chosen_model(name, **choice)
    card = distributed.on_rank0(lambda: export(model, form, out))
    say(f"Wrote {out}\nModel card: {card}")

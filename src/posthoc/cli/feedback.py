"""`posthoc feedback`."""

from pathlib import Path

import click

from posthoc.cli import train
from posthoc.cli.terminal import say

_KEPT = 10


@click.command("feedback")
@click.argument("run", type=click.Path(path_type=Path))
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--prompts", required=True, type=click.Path(path_type=Path), help="A file of things to draw.")
@click.option(
    "--out", required=True, type=click.Path(path_type=Path, file_okay=False), help="The round's folder."
)
@click.option("--each", type=click.IntRange(min=1), default=8, show_default=True, help="Candidates a prompt.")
@click.option("--keep", type=click.IntRange(min=1), help=f"How many to select by score. [default: {_KEPT}]")
@click.option(
    "--by-hand", is_flag=True, help="Stop after drawing; the same command again trains on what is left."
)
@click.pass_context
def command(
    context: click.Context,
    run: Path,
    overrides: tuple[str, ...],
    prompts: Path,
    out: Path,
    each: int,
    keep: int | None,
    by_hand: bool,
) -> None:
    """Train a style again on the best of its own samples.

    RUN is a run of `posthoc train style`. The round writes candidates/, selected/ and the new run/ into
    --out, and the same command again continues it. Overrides change the new run's config.
    """
    from posthoc.feedback import next_round

    keep = keep or (None if by_hand else _KEPT)
    changes = next_round(run, prompts, out, each, keep, by_hand)
    if changes is None:
        say("Delete the pictures that you do not want, then run the same command again.")
        return
    recipe = str(run / "config.yaml")
    context.invoke(train.command, recipe=recipe, overrides=(*changes, *overrides), out=out / "run")

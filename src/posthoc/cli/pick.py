"""`posthoc pick`."""

from pathlib import Path

import click

from posthoc.cli.terminal import say


@click.command("pick")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Default: any that is free.")
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
@click.option("--undo", is_flag=True, help="Show no page, and go back to the sweep's own winner.")
def command(folder: Path, port: int, no_browser: bool, undo: bool) -> None:
    """Choose among a LoRA sweep's finalists by eye.

    A page on this machine shows their pictures in blind pairs. About a dozen choices settle the winner,
    which replaces the best model in DIR.
    """
    from posthoc.search.loras.pick_page import pick

    record = pick(folder, port=port, browser=not no_browser, undo=undo)
    say(f"Winner: {record['winner']['label']}\nBest model: {folder / record['best']}")

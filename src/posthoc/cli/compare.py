"""`posthoc compare`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.terminal import say, say_json, say_table

_FILE = click.Path(path_type=Path, dir_okay=False)


@click.command("compare")
@click.argument("models", nargs=-1, required=True, metavar="MODEL MODEL...")
@click.option("--ref", required=True, metavar="IMAGES|STATS", help="Real images, or statistics (.npz, .pkl).")
@click.option("--images", metavar="N", help="Samples from each model. Default: 1,000.")
@click.option("--ref-images", metavar="N", help="How many real images to use. Default: as a sweep does.")
@click.option("--calls", type=click.IntRange(min=1), help="For sweeps: each one's best within this cost.")
@click.option("--base", metavar="PIPELINE", help="The pipeline that the LoRAs among them go on.")
@click.option("--metric", default="auto", metavar="NAME", help="mmd, frechet, kid, or FILE.py:NAME.")
@click.option(
    "--features", default="auto", metavar="NAME", help="As for `posthoc eval`. Default: a small DINOv2."
)
@click.option(
    "--feature-size", type=click.IntRange(min=1), metavar="PX", help="The size that their network sees."
)
@click.option("--feature-weights", metavar="PATH", help="Its weights: a file, a folder or a Hub name.")
@click.option("--csv", type=_FILE, help="Write the table, for a spreadsheet.")
@click.option("--plot", type=_FILE, help="Draw the scores, as .png, .svg or .pdf.")
@click.option("--batch", type=click.IntRange(min=1), help="Samples at once on each device.")
@click.option("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
def command(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score several runs, models, LoRAs or folders of pictures on the same seeds.

    A run stands for its sweep's winner, or before a sweep its latest average. Differences are paired seed by
    seed. One that lies within its 95% interval is a tie.
    """
    from posthoc.scoring.compare import compare

    (say_json if as_json else _print)(compare(models, **options))


def _print(record: dict[str, Any]) -> None:
    from posthoc.report.tables import comparison_table

    direction = "Lower" if record["metric"]["lower_is_better"] else "Higher"
    say(
        f"{record['samples']:,} samples each, on the same seeds, with 95% intervals. {direction} is better.\n"
    )
    say_table(*comparison_table(record))
    if real := record["figures"].get("agreement", {}).get("of_real"):
        say(f"\nAgreement is the share that shows its class or prompt. Real images: {real:.0%}.")
    for note in record["notes"]:
        say(note)

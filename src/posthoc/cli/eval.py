"""`posthoc eval`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.options import MODEL_CHOICES, model_options, open_chosen_model
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.errors import PosthocError

_FEATURES = (
    "auto, pixels, random-conv, random-clip, random-video, dinov2, dinov2-small, dinov2-clip, dinov2-video, "
    "resnet18, inception, or FILE.py:NAME"
)


@click.command("eval")
@click.argument("name", metavar="IMAGES|MODEL")
@click.option(
    "--ref", required=True, metavar="IMAGES|STATS", help="Real images, a run's, or statistics (.npz, .pkl)."
)
@click.option("--base", metavar="PIPELINE", help="The pipeline that a LoRA goes on.")
@click.option("--sources", metavar="FOLDER", help="The pictures that go with --ref. Default: those, shrunk.")
@click.option("--features", default="auto", metavar="NAME", help=_FEATURES)
@click.option(
    "--feature-size", type=click.IntRange(min=1), metavar="PX", help="The size that their network sees."
)
@click.option("--feature-weights", metavar="PATH", help="Its weights: a file, a folder or a Hub name.")
@click.option("--images", metavar="N", help="How many to score. Default: all images, or 1,000 from a model.")
@click.option("--ref-images", metavar="N", help="How many real images to use. Default: all.")
@click.option("--resolution", help="Resize and crop IMAGES to this first, as in 64 or 36x64.")
@click.option("--frames", type=click.IntRange(min=1), help="Score clips of this length.")
@click.option(
    "--save-stats", type=click.Path(path_type=Path, dir_okay=False), help="Write the reference's .npz."
)
@click.option("--batch", type=click.IntRange(min=1), help="Samples at once on each device.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
@model_options
def command(name: str, as_json: bool, **options: Any) -> None:
    """Score a folder, a zip or a model against real images.

    Gives the Frechet distance, KID, MMD, precision and recall, agreement with the classes or captions,
    and a check for copies of the real images. For clips it adds colour similarity over time.
    """
    from posthoc.models.open import is_model
    from posthoc.scoring.evaluation import evaluate

    choice = {key: options.pop(key) for key in (*MODEL_CHOICES, "base")}
    subject: Any = name
    if is_model(name):
        subject = open_chosen_model(name, **choice)
    elif given := [key for key, value in choice.items() if key != "device" and value not in (None, ())]:
        flag = given[0].replace("changes", "set").replace("_", "-")
        raise PosthocError(f"--{flag} is for models, and {name} is not one.")
    (say_json if as_json else _print)(evaluate(subject, device=choice["device"], **options))


def _print(scores: dict[str, Any]) -> None:
    real = (
        f"{scores['reference_samples']:,} real ones" if scores["reference_samples"] else "stored statistics"
    )
    say(f"{scores['samples']:,} samples against {real}, in {scores['features']} features.")
    titles = {
        "frechet": scores["frechet_name"],
        "kid": "KID",
        "mmd": "conditional MMD" if scores["conditional"] else "MMD",
        "fit": "fit to the source",
        "precision": "precision",
        "recall": "recall",
    }
    told_below = ("agreement", "copies", "detail")
    titles |= {name: name for name in scores["margins"] if name not in (*titles, *told_below)}
    rows = [
        [title, f"{scores[key]:.5g}", f"+/- {margin:.2g}" if (margin := scores["margins"].get(key)) else ""]
        for key, title in titles.items()
        if scores[key] is not None
    ]
    rows[1:1] = [[f"  of {name} alone", f"{value:.5g}", ""] for name, value in scores["parts"].items()]
    say_table(["metric", "value", "95% interval"], rows)
    if scores["agreement"] is not None:
        say(
            f"Agreement with the class or caption: {scores['agreement']:.1%} of the samples "
            f"(real images: {scores['of_real']['agreement']:.1%})."
        )
    if copies := scores["copies"]:
        say(
            f"Copies of {copies['searched']:,} real images: {copies['share']:.1%} of the samples "
            f"(real images among themselves: {copies['real_share']:.1%}).\n"
            f"Median distance to the nearest: {copies['median_distance']:.3g} "
            f"(among themselves: {copies['real_median_distance']:.3g})."
        )
    else:
        say(
            "Copies were not looked for: that needs the real pictures, and samples drawn without a given one."
        )
    if scores["detail"] is not None:
        say(f"Fine detail: {scores['detail']:.0%} of the real images'.")
    if colours := scores["colour_similarity"]:
        from posthoc.report.tables import colour_table, colour_verdict

        say("\nColour similarity to the first frame, with its deviation among clips:")
        say_table(*colour_table(colours))
        say(colour_verdict(colours))

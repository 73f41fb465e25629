"""`posthoc sample`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from posthoc.cli.options import model_options, open_chosen_model, parse_seeds
from posthoc.cli.terminal import say
from posthoc.errors import PosthocError
from posthoc.limits import MAX_IN_GRID, check_count
from posthoc.units import parse_count

_USUAL_SEEDS = "0-63"


@click.command("sample")
@click.argument("name", metavar="MODEL")
@click.option(
    "--seeds", help="One sample a seed, as in 1,5,7. Default: 0-63, or one for each file of --image."
)
@click.option(
    "--out", type=click.Path(path_type=Path, file_okay=False), help="The folder for 000000.png, ..."
)
@click.option("--grid", type=click.Path(path_type=Path, dir_okay=False), help="One picture or video of all.")
@click.option(
    "--class", "label", help="A class's name, or else its number. By default, seeds take the classes in turn."
)
@click.option("--prompt", help="The text to draw.")
@click.option(
    "--prompts", type=click.Path(path_type=Path), help="A file of prompts, which seeds take in turn."
)
@click.option(
    "--image",
    type=click.Path(path_type=Path),
    help="An image or video to start from or to draw from, or a folder of them for the seeds in turn.",
)
@click.option(
    "--mask",
    type=click.Path(path_type=Path),
    help="White where the image is to be redrawn; or a folder of masks.",
)
@click.option(
    "--strength", type=float, help="How much of the image to change, up to 1. Default: 0.5, or 1 with a mask."
)
@click.option(
    "--interpolate",
    "between",
    type=click.IntRange(min=1),
    metavar="N",
    help="Add N pictures from each seed to the next. --grid may then be a .gif or an .mp4.",
)
@click.option("--style-guidance", type=float, help="A style adapter's weight; 0 is its base.")
@click.option("--base", metavar="MODEL", help="The model that a LoRA or a style adapter goes on.")
@click.option("--force-base", is_flag=True, help="Use a base that the adapter was not trained on.")
@click.option("--frames", metavar="N", help="The length of clips. By default, that in training.")
@click.option("--fps", type=float, help="Their frame rate. Default: the given clip's, the data's, or 25.")
@click.option(
    "--format", "kind", type=click.Choice(["mp4", "gif"]), help="Of the clips in --out. Default: mp4."
)
@click.option("--batch", type=click.IntRange(min=1), help="Samples at once. Default: what suits the device.")
@model_options
def command(
    name: str,
    seeds: str | None,
    out: Path | None,
    grid: Path | None,
    label: str | None,
    prompt: str | None,
    prompts: Path | None,
    image: Path | None,
    mask: Path | None,
    strength: float | None,
    between: int | None,
    frames: str | None,
    fps: float | None,
    kind: str | None,
    batch: int | None,
    **choice: Any,
) -> None:
    """Draw samples from a run, a model folder, a diffusers pipeline or a published pickle."""
    numbers: Sequence[int] = parse_seeds(seeds or _USUAL_SEEDS)
    if out is None and grid is None:
        raise PosthocError("say where the samples go: --out DIR, --grid FILE or both.")
    if grid:
        count = len(numbers) + (len(numbers) - 1) * (between or 0)
        check_count("the number of samples in --grid", count, MAX_IN_GRID, "Use --out for so many.")
    if prompt is not None and prompts is not None:
        raise PosthocError("give --prompt or --prompts, not both.")
    length = None if frames is None else parse_count(frames)

    from posthoc.data.prompts import read_prompts
    from posthoc.tasks.pictures import count_of
    from posthoc.tasks.request import SampleRequest
    from posthoc.tasks.sample_files import SampleFiles

    texts = read_prompts(prompts) if prompts else prompt
    model = open_chosen_model(name, **choice)
    if seeds is None and image and image.is_dir():
        numbers = list(range(count_of(image, model.task)))
    request = SampleRequest(numbers, label, texts, image, mask, strength, interpolate=between)
    numbers, condition = request.for_task(model.task, model.settings)
    files = SampleFiles(model, numbers, condition, batch, out, grid, between, image)
    files.write(length, fps, kind, inputs=[image, mask, prompts])
    if out:
        say(f"Wrote {len(numbers):,} {'sample' if len(numbers) == 1 else 'samples'} to {out}")
    if grid:
        say(f"Wrote {grid}")

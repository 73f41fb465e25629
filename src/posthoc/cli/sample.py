"""`posthoc sample`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.options import model_options, open_chosen_model, parse_seeds
from posthoc.cli.terminal import say
from posthoc.errors import PosthocError


@click.command("sample")
@click.argument("name", metavar="MODEL")
@click.option("--seeds", default="0-63", show_default=True, help="One sample a seed, as in 0-63 or 1,5,7.")
@click.option(
    "--out", type=click.Path(path_type=Path, file_okay=False), help="The folder for 000000.png, ..."
)
@click.option("--grid", type=click.Path(path_type=Path, dir_okay=False), help="One file with all samples.")
@click.option(
    "--class", "label", help="A class's number or name. By default, seeds take the classes in turn."
)
@click.option("--prompt", help="The text to draw.")
@click.option(
    "--prompts", type=click.Path(path_type=Path), help="A file of prompts, which seeds take in turn."
)
@click.option("--image", type=click.Path(path_type=Path), help="An image to fill in, or to reconstruct.")
@click.option("--mask", type=click.Path(path_type=Path), help="White where the image is to be filled in.")
@click.option("--style-guidance", type=float, help="A style adapter's weight; 0 is its base.")
@click.option("--base", metavar="MODEL", help="The model that a style adapter goes on.")
@click.option("--force-base", is_flag=True, help="Use a base that the adapter was not trained on.")
@click.option("--batch", type=click.IntRange(min=1), default=64, show_default=True)
@model_options
def command(
    name: str,
    seeds: str,
    out: Path | None,
    grid: Path | None,
    label: str | None,
    prompt: str | None,
    prompts: Path | None,
    image: Path | None,
    mask: Path | None,
    batch: int,
    **choice: Any,
) -> None:
    """Draw samples from a model folder, a run or an EDM2 pickle."""
    numbers = parse_seeds(seeds)
    if out is None and grid is None:
        raise PosthocError("say where the samples go: --out DIR, --grid FILE or both.")
    if prompt is not None and prompts is not None:
        raise PosthocError("give --prompt or --prompts, not both.")

    import torch

    from posthoc import distributed, media
    from posthoc.data.prompts import read_prompts
    from posthoc.tasks.pictures import picture_condition

    texts = read_prompts(prompts) if prompts else prompt
    model = open_chosen_model(name, **choice)
    rank, ranks = distributed.rank(), distributed.world_size()
    own = numbers[len(numbers) * rank // ranks : len(numbers) * (rank + 1) // ranks]
    kept = []
    start = picture_condition(model.task.image_shape, len(own), image, mask)
    for part, samples in model.batches(own, model.condition(own, label, texts) | start, batch):
        if out:
            for seed, sample in zip(part, samples, strict=True):
                media.save_image(sample, out / f"{seed:06d}.png")
        if grid:
            kept.append(samples)
    gathered = [samples for parts in distributed.gather_objects(kept) for samples in parts]
    if out:
        say(f"Wrote {len(numbers):,} samples to {out}")
    if grid and rank == 0:
        media.save_image_grid(torch.cat(gathered), grid)
        say(f"Wrote {grid}")

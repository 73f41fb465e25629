"""`posthoc sample`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posthoc.cli.options import model_options, open_chosen_model, parse_seeds
from posthoc.cli.terminal import say
from posthoc.errors import PosthocError, warn
from posthoc.units import parse_count

if TYPE_CHECKING:
    from torch import Tensor

    from posthoc.data.types import Batch
    from posthoc.tasks.model import Model


@click.command("sample")
@click.argument("name", metavar="MODEL")
@click.option("--seeds", default="0-63", show_default=True, help="One sample a seed, as in 0-63 or 1,5,7.")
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
    help="An image to start from or to draw from, or a folder whose images the seeds take in turn.",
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
@click.option("--base", metavar="MODEL", help="The model that a style adapter goes on.")
@click.option("--force-base", is_flag=True, help="Use a base that the adapter was not trained on.")
@click.option("--frames", metavar="N", help="The length of clips. By default, that in training.")
@click.option("--fps", type=float, help="Their frame rate. Default: the training data's, or else 25.")
@click.option(
    "--format", "kind", type=click.Choice(["mp4", "gif"]), help="Of the clips in --out. Default: mp4."
)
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
    strength: float | None,
    between: int | None,
    frames: str | None,
    fps: float | None,
    kind: str | None,
    batch: int,
    **choice: Any,
) -> None:
    """Draw samples from a model folder, a run, or a pickle of EDM or EDM2."""
    numbers = parse_seeds(seeds)
    if out is None and grid is None:
        raise PosthocError("say where the samples go: --out DIR, --grid FILE or both.")
    if prompt is not None and prompts is not None:
        raise PosthocError("give --prompt or --prompts, not both.")
    length = None if frames is None else parse_count(frames)

    from posthoc.data.prompts import read_prompts
    from posthoc.tasks.interpolation import interpolated
    from posthoc.tasks.pictures import start_condition

    texts = read_prompts(prompts) if prompts else prompt
    model = open_chosen_model(name, **choice)
    condition = model.condition(numbers, label, texts)
    condition |= start_condition(model.task, model.settings, numbers, image, mask, strength)
    if between:
        numbers, condition = interpolated(model.task, numbers, condition, between)
    job = _Job(model, numbers, condition, batch, out, grid, between)
    if not model.task.spec.frames and (length, None if job.is_film else fps, kind) != (None, None, None):
        raise PosthocError(f"--frames, --fps and --format are for video models, and {name} makes images.")
    job.check_outputs((kind or "mp4") if model.task.spec.frames else "png", [image, mask, prompts])
    if fps is None:
        fps = _own_rate(model, gif=kind == "gif" or bool(grid and grid.suffix.lower() == ".gif"))
    if model.task.spec.frames:
        job.write_clips(model.usual_frames(condition) if length is None else length, fps, kind or "mp4")
    else:
        job.write_images(fps)
    if out:
        say(f"Wrote {len(numbers):,} samples to {out}")
    if grid:
        say(f"Wrote {grid}")


def _own_rate(model: "Model", gif: bool) -> float:
    from posthoc.media.video import FASTEST_GIF

    if gif and model.fps > FASTEST_GIF:
        warn(f"a GIF cannot keep this model's {model.fps:.4g} frames a second. These play at {FASTEST_GIF}.")
        return FASTEST_GIF
    return model.fps


@dataclass
class _Job:
    """Every rank has the whole job, and writes the files of its share of the seeds."""

    model: "Model"
    seeds: Sequence[int]
    condition: "Batch"
    batch: int
    out: Path | None
    grid: Path | None
    between: int | None
    """The number of interpolated pictures from each seed to the next."""

    @property
    def is_film(self) -> bool:
        return bool(self.between and self.grid and self.grid.suffix.lower() in (".gif", ".mp4"))

    @property
    def numbers(self) -> Sequence[int]:
        """What the samples' files are named by."""
        return range(len(self.seeds)) if self.between else self.seeds

    def _part(self, places: range) -> "tuple[Sequence[int], Batch]":
        part = slice(places.start, places.stop)
        return self.seeds[part], {key: value[part] for key, value in self.condition.items()}

    def _file(self, seed: int, ending: str = "") -> Path:
        assert self.out
        return self.out / f"{seed:06d}{ending}"

    def check_outputs(self, suffix: str, inputs: Sequence[Path | None]) -> None:
        """Before anything is drawn: earlier samples may be replaced, and nothing else."""
        from posthoc import distributed, progress
        from posthoc.media.images import is_marked
        from posthoc.storage.replacing import check_output
        from posthoc.tasks.pictures import WritesFiles

        task = self.model.last.task.picture_task
        endings = task.file_endings if isinstance(task, WritesFiles) else [f".{suffix}"]

        def check() -> None:
            files = {self._file(seed, end): "--out" for seed in self.numbers if self.out for end in endings}
            if self.grid in files:
                raise PosthocError(f"{self.grid} is also the file of a sample. Choose another --grid.")
            files |= {self.grid: "--grid"} if self.grid else {}
            folders = [path for path in inputs if path and path.is_dir()]
            for parent, flag in {path.parent: flag for path, flag in files.items()}.items():
                if parent.exists() and any(map(parent.samefile, folders)):
                    raise PosthocError(f"{parent} is a folder of inputs. Choose another {flag}.")
            present = [path for path in files if path.exists()]
            for path in present:
                check_output(path, is_marked, inputs={*inputs} - {*folders}, flag=files[path])
            if present:
                more = f" and {len(present) - 1:,} more" if present[1:] else ""
                progress.message(f"Replacing the earlier {present[0]}{more}.")

        distributed.on_rank0(check)

    def write_images(self, fps: float) -> None:
        import torch

        from posthoc import distributed, media, progress
        from posthoc.tasks.pictures import WritesFiles

        task, kept = self.model.last.task.picture_task, []

        def write(sample: "Tensor", source: "Tensor | None", number: int) -> None:
            if isinstance(task, WritesFiles):
                task.write_files(sample, source, self._file(number))
            else:
                media.save_image(sample, self._file(number, ".png"))

        def write_share() -> None:
            share = distributed.share_of(len(self.seeds))
            numbers = iter(self.numbers[share.start : share.stop])
            with progress.bar("Sampling", len(self.seeds)) as bar:
                for seeds, sources, samples in self.model.sourced_batches(*self._part(share), self.batch):
                    for place, sample in enumerate(samples if self.out else ()):
                        write(sample, None if sources is None else sources[place], next(numbers))
                    if self.grid:
                        kept.append(samples)
                    bar.advance(len(seeds) * distributed.world_size())

        distributed.together(write_share)
        gathered = [samples for parts in distributed.gather_objects(kept) for samples in parts]
        if grid := self.grid:
            distributed.on_rank0(lambda: self._write_grid(torch.cat(gathered), grid, fps))

    def _write_grid(self, images: "Tensor", grid: Path, fps: float) -> None:
        from posthoc import media

        if self.is_film:
            media.save_video_grid(images.transpose(0, 1)[None], grid, fps)
        elif self.between:
            # A row runs from one seed to the next, which also begins the row below.
            rows = images.unfold(0, self.between + 2, self.between + 1).movedim(-1, 1)
            media.save_image_grid(rows.flatten(0, 1), grid, len(rows))
        else:
            media.save_image_grid(images, grid)

    def write_clips(self, frames: int, fps: float, kind: str) -> None:
        """Each file's frames are drawn as it is written, so memory does not grow with their number."""
        from posthoc import distributed, media, progress

        def segments(places: range) -> "Iterator[Tensor]":
            seeds, condition = self._part(places)
            with progress.bar("Frames", frames) as bar:
                for segment in self.model.segments(seeds, frames, condition, self.batch):
                    yield segment
                    bar.advance(segment.shape[2])

        if self.grid and distributed.rank() == 0:
            media.save_video_grid(segments(range(len(self.seeds))), self.grid, fps)
        if self.out:
            share = distributed.share_of(len(self.seeds))
            for place in progress.each(share, "Sampling", len(share)):
                media.save_video_grid(
                    segments(range(place, place + 1)), self._file(self.seeds[place], f".{kind}"), fps
                )

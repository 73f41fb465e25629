"""Drawing a model's samples into files: one for each seed, a grid of all, or both."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from posthoc import distributed, media, progress
from posthoc.data.types import Batch
from posthoc.errors import PosthocError, first_few, warn
from posthoc.limits import MAX_GRID_PIXELS, check_count
from posthoc.media.images import is_marked
from posthoc.media.video import FASTEST_GIF
from posthoc.storage.replacing import check_output, make_way
from posthoc.storage.written import note_written
from posthoc.tasks.capabilities import HasOwnFiles
from posthoc.tasks.model import Model
from posthoc.tasks.pictures import picture_task
from posthoc.tasks.source_clips import frame_rate


@dataclass
class SampleFiles:
    """Every rank has all the seeds, and writes the files of its share of them."""

    model: Model
    seeds: Sequence[int]
    condition: Batch
    batch: int | None
    out: Path | None
    grid: Path | None
    between: int | None
    """The number of interpolated pictures from each seed to the next."""
    image: Path | None = None
    """What the condition's pictures were read from. Enlarged clips keep the first one's frame rate."""

    def write(
        self, frames: int | None, fps: float | None, kind: str | None, inputs: Sequence[Path | None]
    ) -> None:
        """`kind` is mp4 or gif. What is None is as the model has it. No file of `inputs` is replaced."""
        makes_clips = self.model.task.spec.frames
        if not makes_clips and (frames, None if self._is_film else fps, kind) != (None, None, None):
            raise PosthocError(
                "--frames, --fps and --format are for video models, and this one makes images."
            )
        kind = (kind or "mp4") if makes_clips else "png"
        if self.grid:
            spec = self.model.last.task.spec
            pixels = len(self.seeds) * spec.height * spec.width
            check_count("the number of pixels in --grid", pixels, MAX_GRID_PIXELS, "Use --out for so many.")
        self._check_outputs(kind, inputs)
        fps = self._own_rate(kind) if fps is None else fps
        if makes_clips:
            frames = self.model.usual_frames(self.condition) if frames is None else frames
            self._write_clips(frames, fps, kind)
        else:
            self._write_images(fps)

    def _own_rate(self, kind: str) -> float:
        task, fps = self.model.task, self.model.fps
        if self.image and task.source_shape and task.spec.frames:
            fps = frame_rate(self.image, self.seeds[0]) or fps
        is_gif = kind == "gif" or (self.grid and self.grid.suffix.lower() == ".gif")
        if is_gif and fps > FASTEST_GIF:
            warn(f"a GIF cannot keep {fps:.4g} frames a second. These play at {FASTEST_GIF}.")
            return FASTEST_GIF
        return fps

    @property
    def _is_film(self) -> bool:
        return bool(self.between and self.grid and self.grid.suffix.lower() in (".gif", ".mp4"))

    @property
    def _numbers(self) -> Sequence[int]:
        """What the samples' files are named by."""
        return range(len(self.seeds)) if self.between else self.seeds

    def _part(self, places: range) -> tuple[Sequence[int], Batch]:
        part = slice(places.start, places.stop)
        return self.seeds[part], {key: value[part] for key, value in self.condition.items()}

    def _file(self, seed: int, ending: str = "") -> Path:
        assert self.out
        return self.out / f"{seed:06d}{ending}"

    def _check_outputs(self, suffix: str, inputs: Sequence[Path | None]) -> None:
        """Before anything is drawn: earlier samples may be replaced, and nothing else."""
        task = picture_task(self.model.last.task)
        endings = task.file_endings if isinstance(task, HasOwnFiles) else [f".{suffix}"]

        def check() -> None:
            files = {self._file(seed, end): "--out" for seed in self._numbers if self.out for end in endings}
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
            for parent in {path.parent for path in present}:
                make_way([path for path in present if path.parent == parent])
            if present := [path for path in present if path.exists()]:
                progress.message(f"Replacing the earlier {first_few(present)}.")

        distributed.on_rank0(check)

    def _write_images(self, fps: float) -> None:
        task, kept = picture_task(self.model.last.task), []

        def write(sample: Tensor, source: Tensor | None, number: int) -> None:
            if isinstance(task, HasOwnFiles):
                task.write_files(sample, source, self._file(number))
            else:
                media.save_image(sample, self._file(number, ".png"))
            for ending in task.file_endings if isinstance(task, HasOwnFiles) else [".png"]:
                note_written(self._file(number, ending))

        def write_share() -> None:
            share = distributed.share_of(len(self.seeds))
            numbers = iter(self._numbers[share.start : share.stop])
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

    def _write_grid(self, images: Tensor, grid: Path, fps: float) -> None:
        if self._is_film:
            media.save_video_grid(images.transpose(0, 1)[None], grid, fps)
        elif self.between:
            # A row runs from one seed to the next, which also begins the row below.
            rows = images.unfold(0, self.between + 2, self.between + 1).movedim(-1, 1)
            media.save_image_grid(rows.flatten(0, 1), grid, len(rows))
        else:
            media.save_image_grid(images, grid)
        note_written(grid)

    def _write_clips(self, frames: int, fps: float, kind: str) -> None:
        """Each file's frames are drawn as it is written, so memory does not grow with their number."""

        def segments(places: range) -> Iterator[Tensor]:
            seeds, condition = self._part(places)
            with progress.bar("Frames", frames) as bar:
                for segment in self.model.segments(seeds, frames, condition, self.batch):
                    yield segment
                    bar.advance(segment.shape[2])

        if self.grid and distributed.rank() == 0:
            media.save_video_grid(segments(range(len(self.seeds))), self.grid, fps)
            note_written(self.grid)
        if self.out:
            share = distributed.share_of(len(self.seeds))
            for place in progress.each(share, "Sampling", len(share)):
                file = self._file(self.seeds[place], f".{kind}")
                media.save_video_grid(segments(range(place, place + 1)), file, fps)
                note_written(file)

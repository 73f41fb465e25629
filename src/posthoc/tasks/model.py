"""A task with its weights and settings, ready to sample."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from posthoc.allocator import keep_freed_memory
from posthoc.data.types import Batch
from posthoc.devices import DTYPES, Precision, autocast, is_sharded
from posthoc.errors import PosthocError, suggestion
from posthoc.limits import MAX_FRAMES, check_count
from posthoc.methods.magnitude import fixed_weights
from posthoc.methods.pixels import NotFinite
from posthoc.schema import Section
from posthoc.storage.hashing import digest, weights_fingerprint
from posthoc.tasks.base import Task
from posthoc.tasks.batches import in_batches, usual_batch
from posthoc.tasks.chain import check_link, handed_on
from posthoc.tasks.labels import Label
from posthoc.tasks.model_folder import write_model
from posthoc.tasks.pictures import Pictures
from posthoc.tasks.request import SampleRequest
from posthoc.tasks.streaming import stream

_THEN = "then."
_USUAL_FPS = 25


@dataclass
class Model:
    """What `posthoc.load` returns."""

    task: Task
    settings: Section
    """The sampler's settings, guidance among them."""
    blueprint: dict[str, Any]
    """Plain values from which the task can be built again."""
    origin: dict[str, Any] = field(default_factory=dict)
    """Plain values on where the weights came from: `std`, `samples`, and a sweep's scores."""
    guide: "Model | None" = None
    precision: Precision = "fp32"
    """What the networks, the guide's too, compute in while sampling. Weights and the sampler stay float32."""
    then: "Model | None" = None
    """The next stage of a chain. This model's samples are its sources, and its samples are the result."""

    def __post_init__(self) -> None:
        if self.precision not in DTYPES:
            raise PosthocError(f"there is no precision '{self.precision}'.{suggestion('', DTYPES)}")

    @property
    def last(self) -> "Model":
        return self.then.last if self.then else self

    @property
    def fps(self) -> float:
        """The frames a second of the clips that it was trained on, or 25 where that is not known."""
        return self.task.spec.fps or (self.then.fps if self.then else _USUAL_FPS)

    def followed_by(self, stage: "Model") -> "Model":
        """A chain that hands this model's samples on to `stage`, such as an enlarger."""
        if self.then:
            return replace(self, then=self.then.followed_by(stage))
        check_link(self.task, self.settings, stage.task)
        return replace(self, then=stage)

    def sample(
        self,
        seeds: Sequence[int],
        *,
        label: Label | Sequence[Label] | None = None,
        prompt: str | Sequence[str] | None = None,
        image: Pictures | None = None,
        mask: Pictures | None = None,
        strength: float | None = None,
        noise: Tensor | None = None,
        interpolate: int | None = None,
        frames: int | None = None,
        batch: int | None = None,
        **settings: Any,
    ) -> Tensor:
        """One uint8 image (C, H, W) or clip (C, T, H, W) a seed, stacked, on the CPU.

        `label` is one class, or one for each seed. Without it or `prompt`, seeds take the classes in turn.
        `settings` override the stored ones.
        `image` is kept where `mask` is black. Each is a file or tensor, one for each seed, or a folder.
        A denoising model changes `image` by `strength`, above 0 and up to 1, can start from a given unit
        `noise`, and adds `interpolate` pictures on the way from each seed to the next.
        A model that draws from a picture, such as an enlarger, takes that as `image`.
        Clips are as long as in training or as the given ones, or `frames` long.
        """
        # A task's own setting may have one of these names.
        own: dict[str, Any] = {"strength": strength, "noise": noise, "interpolate": interpolate}
        taken = {key: own.pop(key) for key in own.keys() & type(self.settings).model_fields}
        settings |= {key: value for key, value in taken.items() if value is not None}
        request = SampleRequest(seeds, label, prompt, image, mask, **own)
        seeds, condition = request.for_task(self.task, self.with_settings(**settings).settings)
        if frames is not None or (self.task.spec.frames and "source" in condition):
            frames = self.usual_frames(condition) if frames is None else frames
            return torch.cat([*self.segments(seeds, frames, condition, batch, **settings)], 2)
        return torch.cat([images for _, images in self.batches(seeds, condition, batch, **settings)])

    def usual_frames(self, condition: Batch) -> int:
        return condition["source"].shape[2] if "source" in condition else self.task.spec.frames or 0

    @property
    def calls(self) -> int:
        """The network passes that one sample costs at these settings, the guide's and later stages' too."""
        with self.sampling():
            return self.task.calls(self.settings) + (self.then.calls if self.then else 0)

    def fingerprint(self) -> str:
        """Of the weights and the settings that its samples depend on, the guide's too."""
        weights = [weights_fingerprint(self.task.networks[name]) for name in self.task.sampled_names]
        guide = self.guide and self.guide.fingerprint()
        # Without the defaults, a setting that a later release adds changes nothing.
        settings = self.settings.model_dump(mode="json", exclude_defaults=True)
        own = digest(weights, sorted(settings.items()), self.precision, guide)
        return digest(own, self.then.fingerprint()) if self.then else own

    def with_settings(self, **changes: Any) -> "Model":
        """The same networks with some sampler settings, or the `precision`, changed.

        `then.KEY` is a setting of the next stage. The precision is for all stages.
        """
        then = self.then
        if then:
            later = {key.removeprefix(_THEN): changes.pop(key) for key in [*changes] if key.startswith(_THEN)}
            shared = {key: changes[key] for key in changes.keys() & {"precision"}}
            then = then.with_settings(**shared | later)
        precision = changes.pop("precision", self.precision)
        known = type(self.settings).model_fields
        if unknown := changes.keys() - known.keys():
            raise PosthocError(
                f"this model has no setting '{min(unknown)}'.{suggestion(min(unknown), known)}"
            )
        return replace(self, settings=self.settings.replace(**changes), precision=precision, then=then)

    @property
    def usual_batch(self) -> int:
        return usual_batch(self.last.task.spec, self.task.device)

    def batches(
        self, seeds: Sequence[int], condition: Batch | None = None, batch: int | None = None, **settings: Any
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """The seeds and samples of one batch after another."""
        for part, _, samples in self.with_settings(**settings).sourced_batches(seeds, condition, batch):
            yield part, samples

    def sourced_batches(
        self, seeds: Sequence[int], condition: Batch | None, batch: int | None
    ) -> Iterator[tuple[Sequence[int], Tensor | None, Tensor]]:
        """`batches`, and between seeds and samples the sources that the last stage drew from, if any."""
        condition = self._checked(seeds, condition, batch)

        def draw(part: slice) -> tuple[Sequence[int], Tensor | None, Tensor]:
            return seeds[part], *self._draw(seeds[part], _part_of(condition, part))

        return in_batches(self.task, len(seeds), batch or self.usual_batch, draw)

    def _draw(self, seeds: Sequence[int], condition: Batch) -> tuple[Tensor | None, Tensor]:
        if self.then and self.task.spec.frames:
            return None, torch.cat([*stream(self, seeds, condition, self.usual_frames(condition))], 2).cpu()
        with self.sampling():
            samples = self.task.sample(seeds, condition, self.settings).cpu()
        if self.then is None:
            return condition.get("source"), samples
        seeds, condition = handed_on(self.task, self.then.task, seeds, condition)
        return self.then._draw(seeds, condition | {"source": samples})

    def segments(
        self,
        seeds: Sequence[int],
        frames: int,
        condition: Batch | None = None,
        batch: int | None = None,
        **settings: Any,
    ) -> Iterator[Tensor]:
        """All seeds' clips, one (N, C, T, H, W) after another in time, as `save_video_grid` takes them."""
        if not self.task.spec.frames:
            raise PosthocError("this model makes images, so it takes no number of frames.")
        if frames < 1:
            raise PosthocError(f"frames is {frames}, but it should be at least 1.")
        check_count("the number of frames", frames, MAX_FRAMES)
        chosen, condition = self.with_settings(**settings), self._checked(seeds, condition, batch)
        size = batch or self.usual_batch
        parts = [slice(start, start + size) for start in range(0, len(seeds), size)]
        streams = [stream(chosen, seeds[part], _part_of(condition, part), frames) for part in parts]
        for pieces in zip(*streams, strict=True):
            yield torch.cat([piece.cpu() for piece in pieces])

    def _checked(self, seeds: Sequence[int], condition: Batch | None, batch: int | None) -> Batch:
        """The condition, by default the task's own, once it is clear that this model can draw."""
        if batch is not None and batch < 1:
            raise PosthocError(f"batch is {batch}, but it should be at least 1.")
        self.check_weights()
        guide = self.guide
        if guide and (guide.then or not self.task.takes_guide or type(guide.task) is not type(self.task)):
            raise PosthocError("this kind of model cannot be guided by that one.")
        return self.task.condition(seeds) if condition is None else condition

    def check_weights(self) -> None:
        """Refuse NaN and infinity, here or in the guide. They would give black pictures."""
        for name in self.task.sampled_names:
            network = self.task.networks[name]
            # Ranks would disagree on shards. A buffer, such as an attention mask, may be infinite on purpose.
            fine = {key: p.isfinite().all() for key, p in network.named_parameters() if not is_sharded(p)}
            fine |= {key: ~buffer.isnan().any() for key, buffer in network.named_buffers()}
            finite = torch.stack([*fine.values()]).tolist() if fine else []
            if not all(finite):
                raise NotFinite(
                    f"the weight '{name}.{list(fine)[finite.index(False)]}' holds NaN or infinity. "
                    "Training diverged, or the file is damaged. Choose another model, or an earlier time."
                )
        for other in filter(None, (self.guide, self.then)):
            other.check_weights()

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Use the task as sampling does: with its guide, in `precision`, and with weights that stay put."""
        self.task.guide = self.guide.task if self.guide else None
        if self.task.device.type == "cpu":
            keep_freed_memory()
        tasks = filter(None, (self.task, self.task.guide))
        networks = [network for task in tasks for network in task.networks.values()]
        with torch.no_grad(), autocast(self.task.device, self.precision), fixed_weights(networks):
            yield

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a model folder, replacing the model that is there."""
        write_model(self, folder)


def _part_of(condition: Batch, part: slice) -> Batch:
    return {key: value[part] for key, value in condition.items()}

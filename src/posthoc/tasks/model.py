"""A task with its weights and settings, ready to sample."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from posthoc.data.types import Batch
from posthoc.devices import DTYPES, Precision, autocast, is_sharded
from posthoc.errors import PosthocError, suggestion
from posthoc.methods.magnitude import fixed_weights
from posthoc.methods.pixels import NotFinite
from posthoc.schema import Section
from posthoc.storage.hashing import digest, weights_fingerprint
from posthoc.tasks.base import Task
from posthoc.tasks.chain import check_link, handed_on
from posthoc.tasks.interpolation import interpolated
from posthoc.tasks.labels import Label, class_numbers, with_prompts
from posthoc.tasks.model_folder import write_model
from posthoc.tasks.pictures import Pictures, start_condition
from posthoc.tasks.streaming import stream
from posthoc.training.allocator import keep_freed_memory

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
        batch: int = 64,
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
        if len(seeds) == 0:
            raise PosthocError("there are no seeds to sample. Give some, as in range(16).")
        condition = self.condition(seeds, label, prompt)
        # A task's own setting may have one of these names.
        own: dict[str, Any] = {"strength": strength, "noise": noise, "interpolate": interpolate}
        taken = {key: own.pop(key) for key in own.keys() & type(self.settings).model_fields}
        settings |= {key: value for key, value in taken.items() if value is not None}
        chosen = self.with_settings(**settings).settings
        condition |= start_condition(
            self.task, chosen, seeds, image, mask, own.get("strength"), own.get("noise")
        )
        if own.get("interpolate") is not None:
            seeds, condition = interpolated(self.task, seeds, condition, own["interpolate"])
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

    def condition(
        self,
        seeds: Sequence[int],
        label: Label | Sequence[Label] | None = None,
        prompt: str | Sequence[str] | None = None,
    ) -> Batch:
        """The condition of each seed. Several prompts take turns, as classes do."""
        if label is not None and prompt is not None:
            raise PosthocError("give a class or a prompt, not both.")
        if label is not None:
            # A seed equal to the class's number has that class's turn.
            numbers = class_numbers(self.task.spec.classes, label, len(seeds))
            if not (condition := self.task.condition(numbers)) and seeds:
                hint = " Give a prompt." if self.task.takes_prompts else ""
                raise PosthocError(f"this model takes no class.{hint}")
            return condition
        if self.task.source_shape and self.task.spec.classes:
            raise PosthocError("this model must be told the class of its picture. Give --class.")
        if prompt is None:
            return self.task.condition(seeds)
        if not self.task.takes_prompts:
            raise PosthocError("this model was not trained on text, so it takes no prompt.")
        return with_prompts({}, seeds, [prompt] if isinstance(prompt, str) else prompt)

    def batches(
        self, seeds: Sequence[int], condition: Batch | None = None, batch: int = 64, **settings: Any
    ) -> Iterator[tuple[Sequence[int], Tensor]]:
        """The seeds and samples of one batch after another."""
        for part, _, samples in self.with_settings(**settings).sourced_batches(seeds, condition, batch):
            yield part, samples

    def sourced_batches(
        self, seeds: Sequence[int], condition: Batch | None, batch: int
    ) -> Iterator[tuple[Sequence[int], Tensor | None, Tensor]]:
        """`batches`, and between seeds and samples the sources that the last stage drew from, if any."""
        for part, own in self._split(seeds, condition, batch):
            yield part, *self._draw(part, own)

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
        batch: int = 64,
        **settings: Any,
    ) -> Iterator[Tensor]:
        """All seeds' clips, one (N, C, T, H, W) after another in time, as `save_video_grid` takes them."""
        if not self.task.spec.frames:
            raise PosthocError("this model makes images, so it takes no number of frames.")
        if frames < 1:
            raise PosthocError(f"frames is {frames}, but it should be at least 1.")
        chosen, parts = self.with_settings(**settings), self._split(seeds, condition, batch)
        for pieces in zip(*(stream(chosen, *part, frames) for part in parts), strict=True):
            yield torch.cat([piece.cpu() for piece in pieces])

    def _split(
        self, seeds: Sequence[int], condition: Batch | None, batch: int
    ) -> Iterator[tuple[Sequence[int], Batch]]:
        condition = self.task.condition(seeds) if condition is None else condition
        if batch < 1:
            raise PosthocError(f"batch is {batch}, but it should be at least 1.")
        self.check_weights()
        guide = self.guide
        if guide and (guide.then or not self.task.takes_guide or type(guide.task) is not type(self.task)):
            raise PosthocError("this kind of model cannot be guided by that one.")
        for start in range(0, len(seeds), batch):
            part = slice(start, start + batch)
            yield seeds[part], {key: value[part] for key, value in condition.items()}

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

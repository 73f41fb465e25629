"""Features from published networks."""

import io
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.types import DataSpec
from posthoc.devices import DTYPES
from posthoc.errors import PosthocError, require
from posthoc.metrics.features.extractor import Extractor, Settings, at_moments, mean_by_clip, with_channels
from posthoc.metrics.features.long_range import LongRange
from posthoc.metrics.features.networks import POSITION_OFFSET, Dinov2Network, ResNet18Network
from posthoc.metrics.features.untrained import RandomClip
from posthoc.metrics.precision import computing_in
from posthoc.storage.hashing import weights_hash
from posthoc.storage.remote import file_of, localise
from posthoc.storage.text import read_json
from posthoc.weights.pretrained import pretrained_tensors
from posthoc.weights.tensors import read_tensors

PATCH = 14
BY_OFFSET, BY_SIZE = "resized by a factor, offset 0.1", "resized to the grid"
"""DINOv2's position embeddings: as published, or as in transformers."""
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
Network = Callable[[Tensor], Tensor]


class _Pretrained(Extractor):
    """A network that reads square colour pictures. A clip's features are the mean over a few frames."""

    default_weights: ClassVar[str]
    bears_16_bits = True
    MOMENTS = 3

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        self.edge, source = self.size or 224, self.weights or self.default_weights
        # On a CPU, batches that fit the processor's cache are the fastest.
        pixels = 64 * 56**2 if self.device.type == "cpu" else 128 * 224**2
        self.batch = max(4, min(1024, pixels // self.edge**2) // (self.MOMENTS if spec.frames else 1))
        self._mean = torch.tensor(_IMAGENET_MEAN, device=self.device).view(3, 1, 1)
        self._std = torch.tensor(_IMAGENET_STD, device=self.device).view(3, 1, 1)
        try:
            self._network, self._hash = self._load(source)
        except KeyError as error:
            raise PosthocError(f"'{source}' is not a model for '{self.name}': it lacks {error}.") from error

    @abstractmethod
    def _load(self, source: str) -> tuple[Network, str]:
        """The network, and the hash of its weights."""

    def describe(self) -> dict[str, Any]:
        return {"size": self.edge, "resize": "bicubic, antialiased", "weights_hash": self._hash}

    def extract(self, samples: Tensor) -> Tensor:
        frames = at_moments(samples, self.MOMENTS) if self.spec.frames else samples
        x = F.interpolate(
            with_channels(frames, 3) / 255, (self.edge, self.edge), mode="bicubic", antialias=True
        )
        return mean_by_clip(self._network((x - self._mean) / self._std), len(samples))


class Dinov2(_Pretrained):
    """The class token of DINOv2 ViT-L/14, as Stein et al. (2023) use it."""

    name = "dinov2"
    default_weights = "facebook/dinov2-large"

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        if settings.size and settings.size % PATCH:
            raise PosthocError(
                f"DINOv2 reads patches of {PATCH} px, so its size cannot be {settings.size}. Try 56 or 224."
            )
        self._positions = BY_SIZE if settings.positions == BY_SIZE else BY_OFFSET
        super().__init__(spec, settings)

    def _load(self, source: str) -> tuple[Network, str]:
        config = read_json(file_of(source, "config.json"))
        if not isinstance(config, dict) or config.get("model_type") != "dinov2":
            raise PosthocError(f"'{source}' is not a DINOv2 model: its config.json names another kind.")
        tensors = {
            name.removeprefix("dinov2."): tensor.float()
            for name, tensor in pretrained_tensors(source).items()
            if not name.startswith("classifier.")
        }
        offset = POSITION_OFFSET if self._positions == BY_OFFSET else 0.0
        network = Dinov2Network(tensors, config, self.edge, offset, self.device, DTYPES[self.precision])
        return network, weights_hash(tensors)

    def describe(self) -> dict[str, Any]:
        # A record without this key means BY_SIZE.
        return super().describe() | ({"positions": BY_OFFSET} if self._positions == BY_OFFSET else {})


class Dinov2Small(Dinov2):
    name = "dinov2-small"
    default_weights = "facebook/dinov2-small"


class Dinov2Clip(Dinov2Small):
    """What frames show, by DINOv2, beside how they change, by `random-clip`."""

    name = "dinov2-clip"
    takes = ("clips",)
    MOTION_GAIN = 4.0
    """Gives the two parts a similar spread."""

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        moves = spec.frames != 1
        self._changes = RandomClip(spec, replace(settings, size=None, weights=None)) if moves else None
        self.parts = {"appearance": slice(0, -256), "motion": slice(-256, None)} if moves else {}
        super().__init__(spec, settings)

    def extract(self, samples: Tensor) -> Tensor:
        appearance = super().extract(samples)
        if self._changes is None:
            return appearance
        with computing_in("fp32", self.device):
            return torch.cat([appearance, self.MOTION_GAIN * self._changes.motion(samples)], 1)


class Dinov2Video(Dinov2Clip):
    """`dinov2-clip`, and how the clip develops from its first frame to its last."""

    name = "dinov2-video"
    LONG_RANGE_GAIN = 4.0
    """A loop then scores about as badly as shuffled frames, and grain still shows."""

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        if spec.frames == 1:
            raise PosthocError(f"'{self.name}' features need clips of 2 frames or more.")
        super().__init__(spec, settings)
        self._long_range = LongRange(spec, self.device)
        motion, last = -256 - self._long_range.width, -self._long_range.width
        self.parts = {
            "appearance": slice(0, motion),
            "motion": slice(motion, last),
            "long range": slice(last, None),
        }

    def extract(self, samples: Tensor) -> Tensor:
        short_range = super().extract(samples)
        with computing_in("fp32", self.device):
            return torch.cat([short_range, self.LONG_RANGE_GAIN * self._long_range(samples)], 1)


class ResNet18(_Pretrained):
    """The pooled third stage of an ImageNet classifier: parts and textures, more than classes."""

    name = "resnet18"
    takes = ("images", "clips")
    default_weights = "timm/resnet18.a1_in1k"

    def _load(self, source: str) -> tuple[Network, str]:
        tensors = {name: tensor.float() for name, tensor in pretrained_tensors(source).items()}
        if "layer1.2.conv1.weight" in tensors:
            raise PosthocError(f"'{source}' is a deeper network than a ResNet-18.")
        return ResNet18Network(tensors, self.device, DTYPES[self.precision]), weights_hash(tensors)


class Inception(Extractor):
    """The 2015-12-05 Inception graph with TensorFlow's resizing, through torch-fidelity."""

    name = "inception"
    distance_name = "FID"

    def __init__(self, spec: DataSpec, settings: Settings) -> None:
        super().__init__(spec, settings)
        if self.size not in (None, 299):
            raise PosthocError(f"FID is defined at 299 px, so the features' size cannot be {self.size}.")
        library = require("torch_fidelity.feature_extractor_inceptionv3", "fid", "Inception features")
        source = self.weights or library.URL_INCEPTION_V3
        tensors = read_tensors(localise(source))
        # The library unpickles whatever file it is given, so it gets one that holds only tensors.
        checked = io.BytesIO()
        torch.save(dict(tensors), checked)
        checked.seek(0)
        try:
            self.network = library.FeatureExtractorInceptionV3("inception", ["2048"], checked).to(self.device)
        except RuntimeError as error:
            raise PosthocError(
                f"{source} does not hold the FID Inception's weights. They are at {library.URL_INCEPTION_V3}"
            ) from error
        # The same arithmetic in half the time: each normalisation is folded into its convolution.
        for layer in self.network.modules():
            if isinstance(layer, library.BasicConv2d):
                layer.conv, layer.bn = (
                    torch.nn.utils.fuse_conv_bn_eval(layer.conv, layer.bn),
                    torch.nn.Identity(),
                )
        self.network.to(memory_format=torch.channels_last)
        self.batch = 4 if self.device.type == "cpu" else 64
        self._hash = weights_hash({name: t for name, t in tensors.items() if t.is_floating_point()})

    def describe(self) -> dict[str, Any]:
        return {"size": 299, "resize": "bilinear, as TensorFlow 1", "weights_hash": self._hash}

    def extract(self, samples: Tensor) -> Tensor:
        return self.network(with_channels(samples, 3))[0]

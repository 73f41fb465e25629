"""Features from published networks."""

import io
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError, require
from posthoc.metrics.extractor import Extractor, weights_hash, with_channels
from posthoc.storage.remote import localise
from posthoc.storage.tensors import read_tensors

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Dinov2(Extractor):
    """The class token of DINOv2 ViT-L/14, as Stein et al. (2023) use it."""

    name = "dinov2"
    default_weights = "facebook/dinov2-large"

    def __init__(self, spec: DataSpec, size: int | None, weights: str | None, device: torch.device) -> None:
        super().__init__(spec, size, weights or self.default_weights, device)
        self.edge = size or 224
        if self.edge % 14:
            raise PosthocError(
                f"DINOv2 reads patches of 14 px, so its size cannot be {self.edge}. Try 56 or 224."
            )
        self.batch = max(16, 64 * 56**2 // self.edge**2) * (8 if device.type == "cuda" else 1)
        self.network = self._load().to(device).eval()
        self._hash = weights_hash(self.network.state_dict())

    def _load(self) -> Any:
        transformers = require("transformers", "transformers", "DINOv2 features")
        transformers.utils.logging.disable_progress_bar()
        try:
            network, report = transformers.Dinov2Model.from_pretrained(
                self.weights, dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            cause = str(error).strip().splitlines()[0]
            raise PosthocError(f"cannot load DINOv2 from '{self.weights}': {cause}") from error
        if missing := sorted(report["missing_keys"]):
            raise PosthocError(f"'{self.weights}' is not a DINOv2 model: it lacks '{missing[0]}'.")
        return network

    def describe(self) -> dict[str, Any]:
        return {"size": self.edge, "resize": "bicubic, antialiased", "weights_hash": self._hash}

    def extract(self, samples: Tensor) -> Tensor:
        x = F.interpolate(
            with_channels(samples, 3) / 255, (self.edge, self.edge), mode="bicubic", antialias=True
        )
        mean, std = (x.new_tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_STD))
        return self.network(pixel_values=(x - mean) / std).pooler_output


class Dinov2Small(Dinov2):
    name = "dinov2-small"
    default_weights = "facebook/dinov2-small"


class Inception(Extractor):
    """The 2015-12-05 Inception graph with TensorFlow's resizing, through torch-fidelity."""

    name = "inception"
    distance_name = "FID"
    batch = 64

    def __init__(self, spec: DataSpec, size: int | None, weights: str | None, device: torch.device) -> None:
        super().__init__(spec, size, weights, device)
        if size not in (None, 299):
            raise PosthocError(f"FID is defined at 299 px, so the features' size cannot be {size}.")
        library = require("torch_fidelity.feature_extractor_inceptionv3", "fid", "Inception features")
        source = weights or library.URL_INCEPTION_V3
        tensors = read_tensors(localise(source))
        # The library unpickles whatever file it is given, so it gets one that holds only tensors.
        checked = io.BytesIO()
        torch.save(dict(tensors), checked)
        checked.seek(0)
        try:
            self.network = library.FeatureExtractorInceptionV3("inception", ["2048"], checked).to(device)
        except RuntimeError as error:
            raise PosthocError(
                f"{source} does not hold the FID Inception's weights. They are at {library.URL_INCEPTION_V3}"
            ) from error
        self._hash = weights_hash({name: t for name, t in tensors.items() if t.is_floating_point()})

    def describe(self) -> dict[str, Any]:
        return {"size": 299, "resize": "bilinear, as TensorFlow 1", "weights_hash": self._hash}

    def extract(self, samples: Tensor) -> Tensor:
        return self.network(with_channels(samples, 3))[0]

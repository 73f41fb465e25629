"""The second stage that LongVideoGAN pickled: a `VideoGenerator` with a child `SG3`."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.importing import Source
from posthoc.families.long_video.enlarger import AliasFreeGenerator, Layer
from posthoc.families.long_video.generator import OUTPUT_SCALE
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights
from posthoc.weights.nvidia_pickles import Network

_LAYER = r"SG3\.synthesis\.L(\d+)_(\d+)_(\d+)_\d+"
"""Its number, and the width and height of its output."""
_TRAINED_FRAMES = 4
FPS = 30
"""Upstream's rate for both stages, which a pickle does not hold."""
_NO_DISCRIMINATOR = {"channels": [1] * 7}
"""A pickle holds none, so the task gets a tiny one."""
# The mean style serves only truncation. Our network makes its own filters, which are compared with these.
_NOT_LOADED = re.compile(r"SG3\.mapping\.w_avg|.*filter")


def log_magnitude(mean_square: Tensor, path: Path) -> Tensor:
    """Their running magnitude as `Magnitude` stores it."""
    if not mean_square > 0:
        raise PosthocError(
            f"{path} has a running magnitude of {mean_square:.3g}, which must be above 0. "
            "If it is an average of checkpoints, make one whose weights are not negative, as --last does."
        )
    return mean_square.float().log() / 2


def second_stage(network: Network, source: Source) -> Model:
    path = source.path
    if network.modules[""].numbers.get("fourfeats"):
        raise PosthocError(
            f"{path} was trained with fourfeats, a learned input that posthoc's network lacks. "
            "The released models have none."
        )
    layers = [found for name in network.modules if (found := re.fullmatch(_LAYER, name))]
    _check_sizes(network, layers, path)
    model = source.build(_blueprint(network, [layer[0] for layer in layers]), path)
    generator = model.task.main
    assert isinstance(generator, AliasFreeGenerator)
    load_weights(generator, _our_tensors(network, path), path)
    _check_resampling(generator, network, layers, path)
    return model


def _check_sizes(network: Network, layers: list[re.Match[str]], path: Path) -> None:
    """Before anything is built: sizes that the stored layers lack could ask for any amount of memory."""
    stated = [network.modules[""].numbers[key] for key in ("hr_width", "hr_height")]
    if stated != [int(layers[-1][2]), int(layers[-1][3])]:
        raise PosthocError(
            f"{path} says that it draws {stated[0]:.0f}x{stated[1]:.0f}, and its last layer does not."
        )
    for before, layer in pairwise(found[0] for found in layers):
        if network.tensors[f"{layer}.weight"].shape[1] <= len(network.tensors[f"{before}.weight"]):
            raise PosthocError(f"the layer {layer} of {path} takes fewer channels than it is given.")


def _blueprint(network: Network, layers: list[str]) -> dict[str, Any]:
    numbers = network.modules[""].numbers
    *widths, colors = (network.tensors[f"{layer}.weight"].shape[0] for layer in layers)
    style_dim, latent_dim = network.tensors["SG3.mapping.fc0.weight"].shape
    context = int(numbers["temporal_context"])
    return {
        "task": "video-super-resolution",
        "model": {
            "latent_dim": latent_dim,
            "context": context,
            "generator": {"widths": widths, "style_dim": style_dim, "margin": int(numbers["margin_size"])},
            "discriminator": _NO_DISCRIMINATOR,
        },
        "loss": {"adaptive": True},
        "data": {
            "channels": colors,
            "height": int(numbers["hr_height"]),
            "width": int(numbers["hr_width"]),
            "frames": _TRAINED_FRAMES + 2 * context,
            "source": [colors, int(numbers["lr_height"]), int(numbers["lr_width"])],
            "fps": FPS,
        },
        "facts": {},
    }


def _our_tensors(network: Network, path: Path) -> dict[str, Tensor]:
    tensors = {}
    for theirs, tensor in network.tensors.items():
        name = re.sub(_LAYER, r"layers.\1", theirs).replace("SG3.mapping.fc", "mapping.layers.")
        if name.endswith(".magnitude_ema"):
            tensors[name.replace("magnitude_ema", "log_magnitude")] = log_magnitude(tensor, path)
        elif not _NOT_LOADED.fullmatch(name):
            tensors[name] = tensor
    return tensors


def _same(ours: Tensor | None, theirs: Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    # A file in 16 bits has rounded filters.
    return ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), rtol=1e-2, atol=1e-5)


def _check_resampling(
    generator: AliasFreeGenerator, network: Network, layers: list[re.Match[str]], path: Path
) -> None:
    """Refuse what the weights would fit although it computes something else."""
    if network.modules["SG3.synthesis"].numbers.get("output_scale") != OUTPUT_SCALE:
        raise PosthocError(f"{path} has an output_scale other than LongVideoGAN's {OUTPUT_SCALE}.")
    for number, (ours, found) in enumerate(zip(generator.layers, layers, strict=True)):
        assert isinstance(ours, Layer)
        filters = {f"SG3.resamples.{number}.filter": ours.condition.filter}
        size = generator.size
        if activation := ours.activation:
            filters[f"{found[0]}.up_filter"] = activation.up_filter
            filters[f"{found[0]}.down_filter"] = activation.down_filter
            size = activation.size
        alike = all(_same(taps, network.tensors.get(name)) for name, taps in filters.items())
        if not alike or size != (int(found[3]), int(found[2])):
            raise PosthocError(
                f"the layer {found[0]} of {path} has another size or other filters than LongVideoGAN's "
                "design gives it."
            )

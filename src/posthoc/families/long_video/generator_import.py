"""LongVideoGAN's pickles, `*-G-ema.pkl`, of either stage. Sizes are read off the tensors."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.importing import Format, Source
from posthoc.families.long_video.enlarger_import import FPS, log_magnitude, second_stage
from posthoc.families.long_video.generator import BILINEAR, OUTPUT_SCALE
from posthoc.methods.sizes import MAX_EDGE
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights
from posthoc.weights.layout import DamagedFile
from posthoc.weights.nvidia_pickles import Network, pickled_classes, read_module

_GENERATOR = "VideoGenerator"
_TRAINED_FRAMES = 128
"""Upstream's settings, which a pickle does not hold."""
_NO_DISCRIMINATOR = {"channels": [1, 1], "head": 1}
"""A pickle holds none, so the task gets the smallest."""
_RENAMED = (
    (r"^latent_mapping\.layer_", "mapping.layers."),
    (r"^temporal_downsample_latent\.filter$", "halving"),
    (r"^w_to_temp_input\.", "from_style."),
    (r"^to_rgb\.", "to_colors."),
    (r"\.weight_skip$", ".skip"),
    (r"\.bias_0$", ".first_bias"),
    (r"\.bias_1$", ".second_bias"),
    (r"\.(weight|affine|input_magnitude_ema)_0\b", r".first.\1"),
    (r"\.(weight|affine|input_magnitude_ema)_1\b", r".second.\1"),
    (r"\.input_magnitude_ema\.magnitude_ema$", ".log_magnitude"),
)


def _is_long_video(source: Source) -> bool:
    with suppress(DamagedFile):  # The next format says what is wrong with it.
        return source.path.suffix == ".pkl" and _GENERATOR in pickled_classes(source.path)
    return False


def _open(source: Source) -> Model:
    network = read_module(source.path)
    if network.class_name != _GENERATOR:
        raise PosthocError(
            f"{source.name} holds the state of LongVideoGAN's training. Open a *-G-ema.pkl of that run."
        )
    try:
        return (second_stage if "SG3" in network.modules else _first_stage)(network, source)
    except (ArithmeticError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise PosthocError(f"{source.name} is not a whole LongVideoGAN generator: {error!r}.") from None


LONG_VIDEO_PICKLE = Format("a LongVideoGAN pickle", _is_long_video, _open)


def _first_stage(network: Network, source: Source) -> Model:
    temporal, spatial = (
        [name for name in network.modules if re.fullmatch(rf"{kind}_layers\.\d+", name)]
        for kind in ("temporal", "spatial")
    )
    blocks = temporal + spatial
    height, width = _size(network, blocks, source.path)
    doubling = [name for name in blocks if network.modules[name].values["temporal_up"]]
    if doubling != temporal[:-1] or network.modules[""].values["output_scale"] != OUTPUT_SCALE:
        raise PosthocError(f"{source.name} doubles time or scales its output otherwise than LongVideoGAN.")

    _check_widths(network, blocks, source.path)

    def widths(names: list[str]) -> list[int]:
        return [len(network.tensors[f"{name}.bias_1"]) for name in names]

    filters = network.tensors["temporal_emb.blur_filters"]
    noise = {
        "channels": network.modules["temporal_emb"].values["noise_channels"],
        "filters": len(filters),
        "shortest": int(filters[0].count_nonzero()),
        "longest": filters.shape[-1],
    }
    generator = {
        "noise": noise,
        "style_dim": len(network.tensors["latent_mapping.layer_1.bias"]),
        "temporal": widths(temporal),
        "spatial": widths(spatial),
        "enlarging": [at for at, name in enumerate(blocks) if network.modules[name].values["spatial_up"]],
    }
    data = {"channels": len(network.tensors["to_rgb.bias"]), "height": height, "width": width}
    data |= {"frames": _TRAINED_FRAMES, "fps": FPS}
    networks = {"generator": generator, "discriminator": _NO_DISCRIMINATOR}
    model = source.build({"task": "long-video", "model": networks, "data": data, "facts": {}}, source.path)
    load_weights(model.task.main, _our_tensors(network, blocks, source.path), source.path)
    return model


def _check_widths(network: Network, blocks: list[str], path: Path) -> None:
    """Before anything is built: widths that the stored weights lack could ask for any amount of memory."""
    widths = [len(network.tensors[f"{name}.bias_1"]) for name in blocks]
    for name, inputs, outputs in zip(blocks, [widths[0], *widths], widths, strict=False):
        shapes = [network.tensors[f"{name}.weight_{number}"].shape[:2] for number in (0, 1)]
        if shapes != [(inputs, inputs), (outputs, inputs)]:
            raise PosthocError(f"the weights of '{name}' in {path} are not of its width, {outputs:,}.")


def _size(network: Network, blocks: list[str], path: Path) -> list[int]:
    """The frames' height and width, if each block gives the size that ours derives from those."""
    sizes = list(network.tensors["spatial_input"].shape[-2:])
    for name in [*blocks, ""]:
        values: dict[str, Any] = network.modules[name].values
        factor = 2 if values.get("spatial_up") else 1
        for axis, key in enumerate(("out_height", "out_width")):
            size = int(values[key] or sizes[axis] * factor)
            if math.ceil(size / factor) != sizes[axis]:
                raise PosthocError(f"{path} crops '{name or 'video'}' otherwise than LongVideoGAN.")
            sizes[axis] = size
    if max(sizes) > MAX_EDGE:
        raise PosthocError(f"{path} draws {sizes[1]}x{sizes[0]}, and the most is {MAX_EDGE:,} each way.")
    return sizes


def _our_tensors(network: Network, blocks: list[str], path: Path) -> dict[str, Tensor]:
    theirs = dict(network.tensors)
    filters, scales = (theirs.pop(f"temporal_emb.{name}") for name in ("blur_filters", "output_scale"))
    ours = {
        "filters": filters[:, 0] * scales[0],
        "constant": theirs.pop("spatial_input")[0, :, 0].movedim(0, -1),
    }
    for name, tensor in theirs.items():
        if name.endswith("_upsample.filter"):
            if not tensor.flatten().float().allclose(torch.tensor(BILINEAR), rtol=1e-2):
                raise PosthocError(f"'{name}' of {path} is not LongVideoGAN's filter, [1, 3, 3, 1].")
            continue
        block = ".".join(name.split(".")[:2])
        new = name.replace(block, f"blocks.{blocks.index(block)}") if block in blocks else name
        for pattern, replacement in _RENAMED:
            new = re.sub(pattern, replacement, new)
        if new.endswith((".skip", "to_colors.weight")):
            ours[new] = tensor.flatten(1)
        else:
            ours[new] = log_magnitude(tensor, path) if new.endswith(".log_magnitude") else tensor
    return ours

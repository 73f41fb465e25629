"""Networks that EDM pickled. They do not list their sizes, so those are read off the tensors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.families.diffusion.edm_unet import FAMILIES, Block, EdmUNet
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights
from posthoc.weights.nvidia_pickles import Network

_UNET = "model"
# Our networks make their own filters, and the augmentation's label is zero when sampling.
_UNUSED = re.compile(r"model\.(map_augment\.weight|.*\.resample_filter)")
_OTHER_SIDE_PATH = re.compile(r"_(aux_(?:down|skip|up))\b")
_USUAL_HEAD = 64


def is_edm(network: Network) -> bool:
    """EDM2 calls the same part `unet`."""
    return _UNET in network.modules


def our_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A pickle's tensors as our denoiser names them. EDM2's need no change."""
    used = {name: tensor for name, tensor in tensors.items() if not _UNUSED.fullmatch(name)}
    return {re.sub(r"^model\.", "unet.", name): tensor for name, tensor in used.items()}


def edm_blueprint(network: Network, path: Path) -> dict[str, Any]:
    if network.class_name != "EDMPrecond":
        raise PosthocError(
            f"{path} has the preconditioner {network.class_name}. Of EDM's, posthoc opens only EDMPrecond, "
            "which all the released edm-*.pkl have."
        )
    if other := _OTHER_SIDE_PATH.search(" ".join(network.modules)):
        raise PosthocError(f"the U-Net of {path} has '{other[1]}' layers, which DDPM++ and NCSN++ lack.")
    try:
        return _blueprint(network, _family(network, path))
    except (ArithmeticError, LookupError, TypeError) as error:
        raise PosthocError(f"{path} is not a whole EDM network: it lacks a usable {error}.") from None


def _family(network: Network, path: Path) -> str:
    kind = network.modules[_UNET].class_name
    if kind == "DhariwalUNet":
        return "adm"
    if kind == "SongUNet":
        return "ncsn++" if "model.map_noise.freqs" in network.tensors else "ddpm++"
    raise PosthocError(f"the network of {path} is a {kind}. posthoc opens SongUNet and DhariwalUNet.")


def _heads(network: Network) -> dict[str, int]:
    """Of each block that attends."""
    heads = {name: module.numbers.get("num_heads") for name, module in network.modules.items()}
    return {name.removeprefix("model."): int(count) for name, count in heads.items() if count}


def _blueprint(network: Network, family: str) -> dict[str, Any]:
    def shape(layer: str) -> torch.Size:
        return network.tensors[f"model.{layer}.weight"].shape

    outer, heads = network.modules[""].numbers, _heads(network)
    size = int(outer["img_resolution"])
    top = f"enc.{size}x{size}"
    halved = (size >> level for level in range(size.bit_length()))
    sides = [side for side in halved if f"model.dec.{side}x{side}_block0" in network.modules]
    embedding, features = shape("map_layer0")[0], shape("map_layer0")[1]
    channels = features if family == "adm" else shape(f"{top}_conv")[0]
    model = {
        "architecture": family,
        "channels": channels,
        "multipliers": [shape(f"dec.{side}x{side}_block0.conv0")[0] // channels for side in sides],
        "blocks": sum(bool(re.fullmatch(rf"model\.{top}_block\d+", name)) for name in network.modules),
        "attention": [side for side in sides if any(f".{side}x{side}_block" in name for name in heads)],
        "head_channels": min((shape(f"{b}.proj")[0] // n for b, n in heads.items()), default=_USUAL_HEAD),
        "noise_channels": features,
        "embedding_channels": embedding,
        "sigma_data": outer["sigma_data"],
    }
    loss = {"log_sigma_mean": network.loss.get("P_mean"), "log_sigma_std": network.loss.get("P_std")}
    loss["label_dropout"] = network.modules[_UNET].numbers.get("label_dropout")
    classes = [str(number) for number in range(shape("map_label")[1] if outer["label_dim"] else 0)]
    return {
        "task": "diffusion",
        "model": model,
        "loss": {key: value for key, value in loss.items() if value is not None},
        "data": {"channels": shape(f"{top}_conv")[1], "height": size, "width": size, "classes": classes},
        "facts": {},
    }


def load_edm(model: Model, network: Network, path: Path) -> None:
    """Load the weights, and refuse what they would fit although it computes something else."""
    denoiser = model.task.main
    unet = denoiser.unet
    assert isinstance(unet, EdmUNet)
    family = next(name for name, known in FAMILIES.items() if known == unet.family).upper()
    # EDM learns no uncertainty. Zeros say so, and make every import of a file the same.
    unlearned = {k: torch.zeros_like(v) for k, v in denoiser.state_dict().items() if k.startswith("logvar_")}
    load_weights(denoiser, unlearned | our_names(network.tensors), path)
    heads = {
        name: block.heads for name, block in unet.named_modules() if isinstance(block, Block) and block.heads
    }
    if heads != _heads(network):
        raise PosthocError(f"{path} divides its attention into heads otherwise than {family} does.")
    filters = [
        tensor.float() for name, tensor in network.tensors.items() if name.endswith(".resample_filter")
    ]
    expected = unet.family.filter
    if not all(one.shape == expected.shape and one.allclose(expected, rtol=1e-2) for one in filters):
        raise PosthocError(f"{path} has a resampling filter other than {family}'s {list(unet.family.taps)}.")

"""Pickles of EDM2 and of EDM, which share one kind of file, and the sizes of EDM2's networks."""

from pathlib import Path
from typing import Any

import numpy as np

from posthoc.data.readers.listing import MAX_CLASSES
from posthoc.errors import PosthocError
from posthoc.families.diffusion.edm_import import edm_blueprint, is_edm, load_edm
from posthoc.families.importing import Format, Source
from posthoc.methods.latents import EDM2_MEAN, EDM2_STD, EDM2_VAE
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights
from posthoc.weights.nvidia_pickles import read_network

_RENAMED = {
    "model_channels": "channels",
    "channel_mult": "multipliers",
    "num_blocks": "blocks",
    "attn_resolutions": "attention",
    "channels_per_head": "head_channels",
    "res_balance": "residual_balance",
    "attn_balance": "attention_balance",
    "clip_act": "clip",
    **{
        name: name for name in ("dropout", "label_balance", "concat_balance", "sigma_data", "logvar_channels")
    },
}
_MULTIPLES = {"channel_mult_noise": "noise_channels", "channel_mult_emb": "embedding_channels"}
_VAE_FACTOR = 8
_NO_EFFECT = ("use_fp16", "dout_resolutions")  # on what the network computes when sampling
_STUDENT_GRID = {"S": "steps", "rho": "rho", "sigma_min": "sigma_min", "sigma_max": "sigma_max"}
_SNAPSHOT_NAMES = ("*-[0-9]*-[0-9].[0-9]*.pkl", "network-snapshot-[0-9]*.pkl")


def snapshot_pickles(folder: Path) -> list[Path]:
    """Those of a run of EDM or EDM2."""
    return sorted({path for pattern in _SNAPSHOT_NAMES for path in folder.glob(pattern)})


def open_pickle(source: Source) -> Model:
    network = read_network(source.path)
    blueprint = (edm_blueprint if is_edm(network) else edm2_blueprint)(network, source.path)
    if _STUDENT_GRID.keys() <= network.loss.keys():
        # Only its loss tells a consistency student from the teacher that it was copied from.
        grid = {ours: network.loss[theirs] for theirs, ours in _STUDENT_GRID.items()}
        blueprint |= {"task": "few-step", "sample": grid}
    model = source.build(blueprint, source.path)
    if is_edm(network):
        load_edm(model, network, source.path)
    else:
        load_weights(model.task.main, network.tensors, source.path)
    return model


EDM2_PICKLE = Format("an EDM or EDM2 pickle", lambda source: source.path.suffix == ".pkl", open_pickle)


def edm2_blueprint(network: Any, path: Path) -> dict[str, Any]:
    arguments = {key: value for key, value in network.init_kwargs.items() if key not in _NO_EFFECT}
    if not {"img_resolution", "img_channels", "label_dim"} <= arguments.keys():
        raise PosthocError(
            f"{path} does not hold an EDM2 denoiser: it does not say its resolution and classes."
        )
    size, channels, classes = (arguments.pop(key) for key in ("img_resolution", "img_channels", "label_dim"))
    if list(arguments.pop("resample_filter", [1, 1])) != [1, 1]:
        raise PosthocError(f"{path} has a resampling filter other than [1, 1], which our U-Net lacks.")
    model = {ours: arguments.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in arguments}
    for theirs, ours in _MULTIPLES.items():
        if multiple := arguments.pop(theirs, None):
            model[ours] = multiple * model.get("channels", 192)
    if arguments:
        raise PosthocError(f"{path} was built with '{min(arguments)}', which our U-Net does not have.")
    if type(classes) is not int or classes > MAX_CLASSES:
        raise PosthocError(f"{path} states {classes!r} classes, and the limit is {MAX_CLASSES:,}.")
    names = [str(number) for number in range(classes)]
    data = {"channels": channels, "height": size, "width": size, "classes": names}
    if network.encoder_name in (None, "StandardRGBEncoder"):
        return {"task": "diffusion", "model": model, "data": data, "facts": {}}
    model |= _latent_space(network, model.get("sigma_data", 0.5), path)
    data |= {"channels": 3, "height": size * _VAE_FACTOR, "width": size * _VAE_FACTOR}
    facts = {"latent_shape": [channels, size, size]}
    return {"task": "diffusion", "model": model, "data": data, "facts": facts}


def _latent_space(network: Any, sigma_data: float, path: Path) -> dict[str, Any]:
    """EDM2 maps `raw_mean` and `raw_std` to `final_mean` and `final_std`; we map to 0 and `sigma_data`."""
    if network.encoder_name != "StabilityVAEEncoder":
        raise PosthocError(f"{path} was trained with the encoder {network.encoder_name}, which we lack.")
    given = network.encoder_kwargs
    if unknown := given.keys() - {"vae_name", "raw_mean", "raw_std", "final_mean", "final_std", "batch_size"}:
        raise PosthocError(
            f"the encoder of {path} was built with '{min(unknown)}', which ours does not have."
        )
    scale = np.asarray(given.get("raw_std", EDM2_STD), float) / given.get("final_std", 0.5)
    mean = np.asarray(given.get("raw_mean", EDM2_MEAN), float) - scale * given.get("final_mean", 0)
    vae = given.get("vae_name", EDM2_VAE)
    return {"vae": vae, "latent_mean": mean.tolist(), "latent_std": (scale * sigma_data).tolist()}

"""The blueprint of a network that EDM2 pickled."""

from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError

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


def edm2_blueprint(network: Any, path: Path) -> dict[str, Any]:
    arguments = dict(network.init_kwargs)
    if not {"img_resolution", "img_channels", "label_dim"} <= arguments.keys():
        raise PosthocError(
            f"{path} does not hold an EDM2 denoiser: it does not say its resolution and classes."
        )
    size, channels, classes = (arguments.pop(key) for key in ("img_resolution", "img_channels", "label_dim"))
    arguments.pop("use_fp16", None)
    if list(arguments.pop("resample_filter", [1, 1])) != [1, 1]:
        raise PosthocError(f"{path} has a resampling filter other than [1, 1], which our U-Net lacks.")
    model = {ours: arguments.pop(theirs) for theirs, ours in _RENAMED.items() if theirs in arguments}
    for theirs, ours in _MULTIPLES.items():
        if multiple := arguments.pop(theirs, None):
            model[ours] = multiple * model.get("channels", 192)
    if arguments:
        raise PosthocError(f"{path} was built with '{min(arguments)}', which our U-Net does not have.")
    names = [str(number) for number in range(classes)]
    data = {"channels": channels, "height": size, "width": size, "classes": names}
    return {"task": "diffusion", "model": model, "data": data, "facts": {}}

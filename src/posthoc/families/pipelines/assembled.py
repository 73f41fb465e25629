"""diffusers' own pipeline around a network that is being fine-tuned, so that its code draws the samples."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.files import library
from posthoc.families.pipelines.kinds.base import Text
from posthoc.families.pipelines.pipeline import Pipeline
from posthoc.weights.pretrained import quiet

_ARGUMENTS = {"text": "prompt_embeds", "pooled": "pooled_prompt_embeds"}
_FEATURES = ("pooled_projections", "text_embeds")
"""The network's inputs with two axes that are not positions or sizes."""


class _InFloat32(nn.Module):
    """A network as the pipeline sees it: latents stay float32 between steps, whatever it computes in."""

    dtype = torch.float32

    def __init__(self, network: nn.Module, computes_in: torch.dtype) -> None:
        super().__init__()
        self.network, self.computes_in = network, computes_in

    def __getattr__(self, name: str) -> Any:
        network = self._modules["network"]
        return network if name == "network" else getattr(network, name)

    def _cast(self, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._cast(key, item) for key, item in value.items()}
        is_features = isinstance(value, Tensor) and (value.ndim > 2 or name in _FEATURES)
        return value.to(self.computes_in) if is_features else value

    def forward(self, *arguments: Any, **options: Any) -> Any:
        output = self.network(*(self._cast("", value) for value in arguments), **self._cast("", options))
        return (output[0].float(),) if isinstance(output, tuple) else type(output)(output[0].float())


def assembled(pipeline: Pipeline, network: nn.Module, computes_in: torch.dtype, vae: Any = None) -> Drawer:
    """Without text encoders: it is given their features. Nor does it decode, since it gives latents."""
    diffusers = library("diffusers")
    kind = getattr(diffusers, pipeline.kind if vae else "DDPMPipeline")
    parameters = inspect.signature(kind).parameters
    parts = {name: None for name, parameter in parameters.items() if parameter.default is parameter.empty}
    given = {pipeline.family.network: _InFloat32(network, computes_in), "scheduler": pipeline.scheduler()}
    given |= {"vae": vae, "add_watermarker": False, "requires_safety_checker": False}
    with quiet(diffusers):
        drawer = Drawer(kind(**parts | {name: part for name, part in given.items() if name in parameters}))
    drawer.device = next(network.parameters()).device
    drawer.gives_latents = vae is not None
    return drawer


def as_arguments(features: Text) -> dict[str, Tensor]:
    """Of the pipeline's call. The last row of `features` is the negative prompt's."""
    arguments = {}
    for key, rows in features.items():
        arguments[_ARGUMENTS[key]] = rows[:-1].float()
        arguments[f"negative_{_ARGUMENTS[key]}"] = rows[-1:].float().expand_as(rows[:-1]).contiguous()
    return arguments

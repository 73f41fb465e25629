"""The kinds of diffusers pipeline that can be fine-tuned, by the class that `model_index.json` names."""

from posthoc.families.pipelines.kinds.base import Family
from posthoc.families.pipelines.kinds.flows import Flux, StableDiffusion3
from posthoc.families.pipelines.kinds.unets import PixelUNet, StableDiffusion, StableDiffusionXL

FAMILIES: dict[str, type[Family]] = {
    "DDPMPipeline": PixelUNet,
    "DDIMPipeline": PixelUNet,
    "StableDiffusionPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
}

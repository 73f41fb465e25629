"""`posthoc export`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.options import model_options, open_chosen_model
from posthoc.cli.terminal import say


@click.command("export")
@click.argument("name", metavar="MODEL")
@click.option(
    "--to",
    "form",
    type=click.Choice(["torch", "onnx", "diffusers", "lora", "kohya", "safetensors"]),
    required=True,
)
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    required=True,
    help="A folder, or one file: NAME.pt2, NAME.onnx or NAME.safetensors.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float16", "bfloat16"]),
    help="Default: float32, or a pipeline's own.",
)
@model_options
def command(name: str, form: str, out: Path, dtype: str | None, **choice: Any) -> None:
    """Write a model for use elsewhere, with a model card.

    \b
    torch        a denoising model, student or GAN as one program with its sampler, for torch.export
    onnx         the same for ONNX Runtime
    diffusers    a pipeline with its sampler; for a fine-tune, with any LoRA merged
    lora         a fine-tune's adapter, for diffusers and peft
    kohya        the same adapter as one file in kohya's naming, for ComfyUI
    safetensors  any model: a folder for posthoc.load, or one file with the main network's weights
    """
    import torch

    from posthoc import distributed
    from posthoc.models.export import export

    model = open_chosen_model(name, **choice)
    card = distributed.on_rank0(
        lambda: export(model, form, out, getattr(torch, dtype) if dtype else None, name)
    )
    say(f"Wrote {out}\nModel card: {card}")

"""`posthoc convert`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.terminal import say
from posthoc.errors import PosthocError
from posthoc.limits import MAX_TEXT_LENGTH

_NEEDED = ("nnet_ema.pth", "adapter.pth", "config.json", "diffusion_pytorch_model.*", "vqvae/*", "movq/*")


@click.command("convert")
@click.argument("source")
@click.option(
    "--out", required=True, type=click.Path(path_type=Path, file_okay=False), help="The model folder."
)
@click.option("--tokenizer", metavar="MODEL", help="For MUSE: its VQGAN. [default: the one in its assets/]")
@click.option("--text-encoder", metavar="NAME|FOLDER", help="For MUSE. [default: OpenCLIP bigG]")
@click.option(
    "--text-length", type=click.IntRange(2, MAX_TEXT_LENGTH), help="For MUSE: tokens of text. [default: 77]"
)
@click.option("--heads", type=click.IntRange(min=1), help="For MUSE at other widths than 768 and 1152.")
@click.option("--base", metavar="MODEL", help="For an adapter: the model that it was trained on.")
@click.option("--then", multiple=True, metavar="MODEL", help="A later stage, such as an enlarger.")
def command(source: str, out: Path, then: tuple[str, ...], **given: Any) -> None:
    """Make a model folder from a VQGAN, MUSE or StyleDrop checkpoint, or from a chain of models.

    SOURCE is a diffusers VQModel, a taming-style VQGAN checkpoint, a MUSE-Pytorch checkpoint folder (or
    its nnet.pth), or StyleDrop-PyTorch's adapter.pth. With --then it is any model or run.
    """
    from posthoc.families.importing import Companions
    from posthoc.models.open import load, open_source, source_of
    from posthoc.storage.replacing import check_apart

    if then:
        if unused := [key for key, value in given.items() if value and key != "base"]:
            flag = unused[0].replace("_", "-")
            raise PosthocError(f"--{flag} is for one checkpoint. Convert that first, and then the chain.")
        check_apart(out, [source, *then])
        model = load(source, base=given["base"], then=then, device="cpu")
    else:
        check_apart(out, [source, given["tokenizer"], given["text_encoder"], given["base"]])
        model = open_source(source_of(source, Companions(**given), only=_NEEDED))
    model.save(out)
    say(f"Wrote a {'chained' if model.then else model.blueprint['task']} model to {out}")

"""MUSE, U-ViT and StyleDrop: `100.ckpt/` has a file for each part of the training state."""

from pathlib import Path

from posthoc.ema.finding.facts import Facts, count
from posthoc.weights.torch_file import load_torch


def facts_of_folder(folder: Path) -> Facts | None:
    if not (folder / "step.pth").is_file():
        return None
    return Facts("MUSE", count(load_torch(folder / "step.pth")[0]), weights="nnet.pth", ema="nnet_ema.pth")

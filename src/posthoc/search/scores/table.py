"""Which score a sweep's arguments ask for."""

import os
from dataclasses import dataclass, fields
from pathlib import Path

import torch

from posthoc.config.targets import Importer
from posthoc.errors import PosthocError
from posthoc.families.pipelines.pipeline import INDEX, is_pipeline
from posthoc.search.scores.base import Score
from posthoc.search.scores.classifier import ClassifierScore
from posthoc.search.scores.command import CommandScore
from posthoc.search.scores.diffusion import DiffusionScore
from posthoc.search.scores.function import Function, FunctionScore
from posthoc.search.scores.text import TextScore
from posthoc.storage.text import config_in
from posthoc.weights.adapters import ADAPTER_CONFIG

_TAKES = {
    "text": ("context",),
    "data": ("metric", "caption", "examples"),
    "score": ("maximize", "examples", "confirm", "recompute"),
    "command": ("maximize",),
}
"""The four ways to score, each with the further arguments that it takes."""


@dataclass(frozen=True)
class Request:
    """See `sweep_checkpoints`."""

    text: str | os.PathLike[str] | None = None
    data: str | os.PathLike[str] | None = None
    score: str | Function | None = None
    command: str | None = None
    maximize: bool | None = None
    examples: int | None = None
    confirm: str | Function | None = None
    recompute: str | Function | None = None
    context: int | None = None
    metric: str | None = None
    caption: str | None = None

    def __post_init__(self) -> None:
        given = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        if len(ways := [name for name in given if name in _TAKES]) != 1:
            raise PosthocError(
                "a sweep of checkpoints needs one way to score them: --text FILE, --data PATH, "
                "--score FILE.py:NAME or --command 'CMD {}'."
            )
        (way,) = ways
        if stray := next((name for name in given if name not in (way, *_TAKES[way])), None):
            flag = "minimize" if self.maximize is False and stray == "maximize" else stray
            others = " or ".join(f"--{other}" for other, takes in _TAKES.items() if stray in takes)
            raise PosthocError(f"--{flag} goes with {others}, not with --{way}.")
        if "maximize" in _TAKES[way] and self.maximize is None:
            raise PosthocError(f"--{way} needs --minimize or --maximize (maximize= in Python).")

    def open(self, like: Path, base: str | None, device: torch.device) -> Score:
        """`like` is one of the checkpoints."""
        if self.command is not None:
            return CommandScore(self.command, bool(self.maximize))
        if self.score is not None:
            functions = {"score": self.score, "confirm": self.confirm, "recompute": self.recompute}
            return FunctionScore.named(functions, Importer([Path.cwd()]), bool(self.maximize), self.examples)
        if self.text is not None:
            return TextScore(like, Path(self.text), base, self.context, device)
        data = os.fspath(self.data or "")
        if (like / INDEX).is_file() or (base and is_pipeline(base)):
            if self.metric not in (None, "loss"):
                raise PosthocError(
                    f"a diffusion model's checkpoints are scored by loss, not '{self.metric}'."
                )
            return DiffusionScore(base or str(like), data, self.caption, self.examples, device)
        if self.caption is None and ("model_type" in config_in(like) or config_in(like, ADAPTER_CONFIG)):
            if self.examples is not None:
                raise PosthocError(
                    "a classifier is scored on each image of --data once. Leave out --examples."
                )
            return ClassifierScore(like, data, base, self.metric, device)
        raise PosthocError(
            f"{like} is not a transformers image classifier. For a diffusion model or its LoRA, name the "
            "diffusers pipeline with --base. Score anything else with --score or --command."
        )

"""Which score a sweep's arguments ask for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, cast

import torch

from posthoc.config.scoring import scoring_targets
from posthoc.config.targets import Importer
from posthoc.errors import PosthocError, suggestion
from posthoc.families.pipelines.files import INDEX
from posthoc.families.pipelines.opening import opens_as_pipeline
from posthoc.search.scores.base import Score
from posthoc.search.scores.command import CommandScore
from posthoc.search.scores.diffusion import DiffusionScore
from posthoc.search.scores.function import Function, FunctionScore
from posthoc.search.scores.transformers.harness import HarnessScore
from posthoc.search.scores.transformers.images import ImageClassifierScore
from posthoc.search.scores.transformers.loading import LoadedModel
from posthoc.search.scores.transformers.text import open_text_score
from posthoc.search.scores.transformers.trainer import TrainerScore
from posthoc.storage.text import config_in
from posthoc.units import parse_seconds
from posthoc.weights.adapters import ADAPTER_CONFIG

_TAKES = {
    "text": ("context", "metric"),
    "lm_eval": ("context", "metric"),
    "trainer": ("metric", "maximize"),
    "data": ("metric", "caption", "examples"),
    "score": ("maximize", "examples", "confirm", "recompute", "takes"),
    "command": ("maximize", "metric", "timeout", "recompute"),
}
"""The ways to score, each with the further arguments that it takes."""
_FORMS = ("weights", "path", "model")


def _spelled(way: str) -> str:
    return "trainer=" if way == "trainer" else f"--{way.replace('_', '-')}"


@dataclass(frozen=True)
class ScoreRequest:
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
    takes: str | None = None
    timeout: float | str | None = None
    trainer: Any = None
    lm_eval: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        given = [field.name for field in fields(self) if getattr(self, field.name) is not None]
        ways = [name for name in given if name in _TAKES]
        if len(ways) != 1:
            raise PosthocError(
                "a sweep of checkpoints needs one way to score them: --text FILE, --data PATH, "
                "--lm-eval TASKS, --score FILE.py:NAME or --command 'CMD {}'; in Python, also trainer=."
            )
        (way,) = ways
        if stray := next((name for name in given if name not in (way, *_TAKES[way])), None):
            flag = "minimize" if self.maximize is False and stray == "maximize" else stray
            others = " or ".join(_spelled(other) for other, takes in _TAKES.items() if stray in takes)
            raise PosthocError(f"--{flag} goes with {others}, not with {_spelled(way)}.")
        if way in ("score", "command") and self.maximize is None:
            raise PosthocError(f"--{way} needs --minimize or --maximize (maximize= in Python).")

    def open(self, like: Path, base: str | None, device: torch.device) -> Score:
        """`like` is one of the checkpoints."""
        if self.command is not None or self.score is not None:
            return self._own_score(like, base, device)
        if self.text is not None:
            return open_text_score(like, Path(self.text), base, self.context, self.metric, device)
        if self.lm_eval is not None:
            models = LoadedModel(like, base, device, "AutoModelForCausalLM")
            return HarnessScore(models, self.lm_eval, self.metric, self.context)
        if self.trainer is not None:
            return TrainerScore(self.trainer, self.metric, self.maximize)
        data = os.fspath(self.data or "")
        # diffusers' scripts leave the finished pipeline in the folder that holds the checkpoints.
        own = [folder for folder in (like, like.parent) if (folder / INDEX).is_file()]
        if own or (base and opens_as_pipeline(base)):
            if self.metric not in (None, "loss"):
                raise PosthocError(
                    f"a diffusion model's checkpoints are scored by loss, not '{self.metric}'."
                )
            return DiffusionScore(base or str(own[0]), data, self.caption, self.examples, device)
        if self.caption is None and ("model_type" in config_in(like) or config_in(like, ADAPTER_CONFIG)):
            if self.examples is not None:
                raise PosthocError(
                    "a classifier is scored on each image of --data once. Leave out --examples."
                )
            return ImageClassifierScore(like, data, base, self.metric, device)
        raise PosthocError(
            f"{like} is not a transformers image classifier. For a diffusion model or its LoRA, name the "
            "diffusers pipeline with --base. Score anything else with --score or --command."
        )

    def _own_score(self, like: Path, base: str | None, device: torch.device) -> Score:
        """Each function may be given as FILE.py:NAME."""
        importer, maximize = Importer([Path.cwd()]), bool(self.maximize)
        named = (self.score, self.confirm, self.recompute)
        function, confirm, recompute = (importer.find(one) if isinstance(one, str) else one for one in named)
        score: Score
        if self.command is not None:
            timeout = None if self.timeout is None else parse_seconds(self.timeout)
            score = CommandScore(self.command, maximize, self.metric, timeout, recompute)
        else:
            takes = self.takes or "weights"
            if takes not in _FORMS:
                raise PosthocError(f"a score cannot take '{takes}'.{suggestion(takes, _FORMS)}")
            form = LoadedModel(like, base, device) if takes == "model" else takes
            score = FunctionScore(cast(Function, function), maximize, self.examples, confirm, recompute, form)
        score.identity.append(importer.fingerprint(scoring_targets(*named)))
        return score

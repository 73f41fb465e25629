"""The snapshots of one of our own fine-tuning runs, as the candidates of a sweep by pictures."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from posthoc import distributed
from posthoc.config.run import RunConfig
from posthoc.config.scoring import find_features
from posthoc.data.sets.views import for_scoring
from posthoc.data.sources import Data
from posthoc.ema.point import BASE
from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.task import draw_with
from posthoc.families.pipelines.finetune import Finetune
from posthoc.metrics.features.table import FeatureChoice
from posthoc.models.open import load
from posthoc.models.run import StoredRun
from posthoc.scoring.panel import scoring_importer
from posthoc.scoring.scorer import Scorer
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.loras.prompts import Shot
from posthoc.search.loras.sources import DRAWS_OF_NOISE, LoraSource
from posthoc.search.loras.subject import Subject
from posthoc.search.loras.sweep import LoraSweep, check_budget
from posthoc.tasks.model import Model

_DRAWING_SHARE = 0.75
"""Of `sweep.within`. Loading, judging and the report take the rest."""


class OwnRun(LoraSource):
    def __init__(self, run: StoredRun, data: Data) -> None:
        self._run, self._data = run, data
        self.pool = Pool([run.snapshots])
        self.name, self.home = run.folder.path.resolve().name, run.folder.path
        self.takes_prompts = run.template.task.takes_prompts
        has_lora = bool(run.template.blueprint["model"].get("lora"))
        self.has_strength = has_lora and "sample.lora_scale" not in run.chosen

    def open(self, scratch: Path, are_stills: bool) -> None:
        run, template = self._run, self._run.template
        self._scorer = Scorer(template, self._data)
        settings = template.settings.model_dump(mode="json")
        self.identity = [distributed.on_rank0(run.fingerprint), settings, template.precision, run.device.type]

    def _model(self, candidate: Average) -> Model:
        if candidate.strength == 0:
            return self._run.model(BASE)
        settings: dict[str, Any] = {"lora_scale": candidate.strength} if self.has_strength else {}
        return self._run.model(candidate.point, **settings)

    def draw(self, candidate: Average, shots: Sequence[Shot]) -> Tensor:
        return _draw(self._model(candidate), shots)

    def write(self, candidate: Average, path: Path, trigger: str | None) -> None:
        model = self._model(candidate)
        model = replace(model, origin=model.origin | ({"trigger": trigger} if trigger else {}))
        distributed.on_rank0(lambda: model.save(path))

    def draw_written(self, path: Path, shots: Sequence[Shot]) -> Tensor:
        return _draw(load(path, device=str(self._run.device)), shots)

    def held_out_identity(self) -> Any:
        return self._data.held_out.fingerprint() if self._data.held_out else None

    def held_out_losses(self, candidate: Average) -> Tensor:
        return self._scorer.losses(self._model(candidate), range(DRAWS_OF_NOISE))

    def facts(self) -> dict[str, str]:
        times = self._run.snapshots.times
        return {
            "Run": f"{self.home}: {len(times):,} snapshot times, up to {times[-1]:,} samples",
            "Base": str(self._run.template.blueprint["model"]["base"]),
        }


def _draw(model: Model, shots: Sequence[Shot]) -> Tensor:
    prompts = [shot.prompt for shot in shots if shot.prompt is not None]
    return draw_with(model, [shot.seed for shot in shots], prompts, None)


def _budget(config: RunConfig, chosen: Collection[str]) -> int | None:
    """A recipe's own counts draws of noise for the loss."""
    return config.sweep.budget if "sweep.budget" in chosen else None


def _subject(config: RunConfig, model: Model, data: Data) -> Subject:
    if not isinstance(model.task, Finetune):
        raise PosthocError("sweep.metric=likeness is for the finetune recipes. Use mmd for this run.")
    name = config.data.path or ", ".join(config.data.sets) or str(config.data.target)
    return Subject(name, data.reference, lambda _: for_scoring(data.reference))


def check_finetune_sweep(config: RunConfig, model: Model, data: Data, chosen: Collection[str]) -> None:
    """Refuse, before any training, what `finetune_sweep` would."""
    _subject(config, model, data)
    check_budget(_budget(config, chosen))


def finetune_sweep(run: StoredRun, features: Any = None) -> LoraSweep:
    """What `sweep.metric=likeness` asks for. The prompts are the run's `sample.prompts`, if it has any."""
    config, data = run.config.sweep, run.data()
    subject = _subject(run.config, run.template, data)
    named = find_features(features or config.features, scoring_importer(run, config))
    choice = FeatureChoice(named, config.feature_size, config.feature_weights, run.device)
    prompts, budget = cast(Any, run.template.settings).prompts or None, _budget(run.config, run.chosen)
    seconds = _DRAWING_SHARE * config.within if config.within else config.time_limit
    return LoraSweep(OwnRun(run, data), subject, choice, prompts, None, budget, seconds)

"""The whole config of a run."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import Field

from posthoc.config.blueprint import Blueprint, NetworkBlueprint, TaskSections
from posthoc.config.files import flattened
from posthoc.config.plan import PlanConfig
from posthoc.config.scoring import scoring_targets
from posthoc.config.sweep import ScoreConfig, SweepConfig
from posthoc.config.targets import Importer, Target
from posthoc.config.yaml_text import dump_yaml
from posthoc.data.config import DataConfig
from posthoc.data.types import DataSpec
from posthoc.schema import Location, Section
from posthoc.training.config import LoopConfig, PreviewConfig, Std
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.schedules import Schedule

# What a resumed run may not change. The data is compared by its fingerprint, since it may have moved.
_FIXED: Any = {
    **dict.fromkeys(("task", "model", "loss", "networks", "optimizer", "schedule"), True),
    "train": {"seed", "batch"},
    "ema": {"stds", "every"},
}
_ONLY_AT_THE_START: Any = {"networks": {"__all__": {"weights", "weights_prefix"}}}


class NetworkSection(NetworkBlueprint):
    weights: Location | None = None
    """Where a new run takes its first weights from. A resumed run takes them from its checkpoint."""
    weights_prefix: str = ""
    stds: tuple[Std, ...] | None = None
    optimizer: dict[str, Any] = Field(default_factory=dict)
    """Changes to the top-level `optimizer`, for this network."""
    schedule: Schedule | None = None


class RunConfig(LoopConfig, TaskSections):
    data: DataConfig
    networks: dict[str, NetworkSection] = Field(default_factory=dict)
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: Schedule = Schedule()
    preview: PreviewConfig = PreviewConfig()
    score: ScoreConfig = ScoreConfig()
    sweep: SweepConfig = SweepConfig()
    plan: PlanConfig = Field(PlanConfig(), exclude=True)

    def completed(self, importer: Importer) -> Self:
        """With the task's own sections checked and their defaults spelled out."""
        sections = self.sections(importer)
        return self.model_copy(update={key: part.model_dump(mode="json") for key, part in sections.items()})

    def network(self, name: str) -> NetworkSection:
        return self.networks.get(name, NetworkSection())

    def optimizer_for(self, name: str) -> OptimizerConfig:
        values = self.optimizer.model_dump() | self.network(name).optimizer
        return OptimizerConfig.parse(values, f"networks.{name}.optimizer")

    def blueprint(self, spec: DataSpec) -> Blueprint:
        structure = set(NetworkBlueprint.model_fields)
        networks = {name: network.model_dump(include=structure) for name, network in self.networks.items()}
        sections = self.model_dump(include=set(TaskSections.model_fields))
        return Blueprint.parse(
            {**sections, "networks": networks, "data": spec, "precision": self.train.precision}
        )

    def data_targets(self) -> list[Target]:
        return _targets_of([self.data, *self.data.sets.values()])

    def targets(self) -> list[Target]:
        """The user's code that opening and scoring this run's models and data will import."""
        of_models = [*_targets_of(self.networks.values()), *filter(None, [self.own_task()])]
        return [*self.data_targets(), *of_models, *scoring_targets(self.sweep.metric, self.sweep.features)]

    def first_difference(self, stored: "RunConfig") -> str | None:
        """The first setting that makes this another run than the stored one.

        Both are `completed`, so a key that the stored run's release lacked counts as its default.
        """
        names = [*stored.networks, *self.networks]
        old, new = stored._fixed(names), self._fixed(names)
        for key in old | new:
            if old.get(key) != new.get(key):
                return f"{key} was {old.get(key)!r} and is now {new.get(key)!r}"
        return None

    def _fixed(self, networks: list[str]) -> dict[str, Any]:
        # A network's entry may come or go with its `weights` alone.
        whole = self.model_copy(update={"networks": {name: self.network(name) for name in networks}})
        return dict(flattened(whole.model_dump(mode="json", include=_FIXED, exclude=_ONLY_AT_THE_START)))

    def to_yaml(self) -> str:
        values = self.model_dump(mode="json")
        first = ("task", "data", "model", "networks", "loss", "optimizer", "schedule", "train")
        return dump_yaml(dict.fromkeys(first) | values)


def _targets_of(sections: Iterable[Section]) -> list[Target]:
    named = (section.model_dump(mode="json", include={"target", "params"}) for section in sections)
    return [Target(**values) for values in named if values.get("target")]

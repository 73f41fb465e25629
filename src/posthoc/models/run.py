"""A stored run: its config, its data, and the model at each of its points."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from posthoc import distributed
from posthoc.config.blueprint import Blueprint
from posthoc.config.files import Overrides, apply_overrides, chosen_keys, load_stored
from posthoc.config.run import RunConfig
from posthoc.config.targets import trusted_importer
from posthoc.data.sources import Data, open_data
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.point import BASE, Point, WeightCache, Weights
from posthoc.ema.profiles import PLAIN
from posthoc.errors import PosthocError
from posthoc.families.diffusion.edm2_import import open_pickle, snapshot_pickles
from posthoc.families.diffusion.edm_import import our_names
from posthoc.families.importing import Source
from posthoc.storage.hashing import digest
from posthoc.storage.remote import localise
from posthoc.storage.stamps import stamp
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights
from posthoc.training.folder import RunFolder
from posthoc.training.summary import read_run_record
from posthoc.units import parse_count
from posthoc.weights.tensors import read_tensors


def is_run(path: Path) -> bool:
    """One of our runs, or a folder of EDM's or EDM2's snapshots."""
    return RunFolder(path).blueprint.exists() or bool(snapshot_pickles(path))


def check_run(name: str | os.PathLike[str], path: Path) -> None:
    if not path.exists():
        raise PosthocError(f"there is no folder {name}.")
    if not is_run(path):
        raise PosthocError(f"{name} is not a run: it has neither run.json nor EDM2's snapshots.")


def placed(model: Model, device: torch.device) -> Model:
    model.task.to(device)
    for other in filter(None, (model.guide, model.then)):
        placed(other, device)
    return model


def rebuild(source: Source, **changes: Any) -> Model:
    """The run's model with its frozen tensors in place. The trained ones are still to be loaded."""
    run = RunFolder(source.path)
    # A run that has saved nothing yet may be resumed too. Only its snapshots are a measure of its size.
    model = source.build(
        read_run_record(run)["blueprint"] | changes, run.path if run.snapshot_files() else None
    )
    for name, network in model.task.networks.items():
        if frozen := model.task.frozen_state(name):
            path = run.frozen / f"{name}.safetensors"
            load_weights(network, read_tensors(path), path, frozen)
    return model


def chosen_in(run: RunFolder) -> frozenset[str]:
    """The config keys that the user set when training, as opposed to the recipe."""
    return frozenset(read_run_record(run)["chosen"])


class StoredRun:
    """Its models share one set of networks, so each is valid until the next is asked for."""

    def __init__(self, source: Source, overrides: Overrides, device: torch.device) -> None:
        self.source, self.folder, self.device = source, RunFolder(source.path), device
        self.overridden = chosen_keys(None, overrides)
        check_run(source.name, source.path)
        if not self.folder.blueprint.exists():
            sets = {"denoiser": SnapshotSet.open(source.path)}
            self.record: dict[str, Any] = {}
            least = {"train": {"samples": sets["denoiser"].times[-1]}, "data": {}}
            self.values, self.chosen = apply_overrides(least, overrides), self.overridden
        elif self.folder.snapshot_files():
            self.record = read_run_record(self.folder)
            self.values = load_stored(self.folder.config, overrides)
            self.chosen = chosen_in(self.folder) | self.overridden
            sets = {name: SnapshotSet.open(self.folder.snapshots, name) for name in self.record["swept"]}
        else:
            raise PosthocError(f"{source.name} has no snapshot yet. Train it further first.")
        self.snapshots = next(iter(sets.values()))
        """Those of the swept network."""
        self._weights = {name: WeightCache(snapshots) for name, snapshots in sets.items()}
        self._base: dict[str, Weights] = {}

    @cached_property
    def config(self) -> RunConfig:
        """For an EDM2 run it has the defaults, and `data.path` must come from an override."""
        return RunConfig.parse(self.values)

    def data(self) -> Data:
        """The run's data before the task has prepared it."""
        importer = trusted_importer(self.config.data_targets(), self.folder.path)
        return open_data(self.config.data, importer.build, release=self.record.get("release"))

    def fingerprint(self) -> str:
        """Of all that its models' samples depend on, but for the sampler's settings."""
        blueprint = self.template.blueprint | {"sample": None, "precision": None}
        targets = Blueprint.parse(self.template.blueprint).targets()
        code = trusted_importer(targets, self.folder.path).fingerprint(targets)
        files = [item.checksum or stamp(item.path) for item in self._all_snapshots()]
        return digest(blueprint, code, files, stamp(self.folder.frozen))

    def _all_snapshots(self) -> list[Any]:
        return [item for weights in self._weights.values() for item in weights.snapshots.snapshots]

    def _build(self) -> Model:
        if self.record:
            changes = {"sample": self.values["sample"]} if "sample" in self.values else {}
            return placed(rebuild(self.source, **changes), self.device)
        last = replace(self.source, path=self.snapshots.snapshots[-1].path)
        return placed(open_pickle(last).with_settings(**self.values.get("sample", {})), self.device)

    @cached_property
    def template(self) -> Model:
        """For the task and the run's own sampler. Its weights are whichever were loaded last."""
        return self._build()

    @cached_property
    def _guide_template(self) -> Model:
        return self._build()

    @property
    def is_fine_tune(self) -> bool:
        """Whether the run started from trained weights, so that `BASE` is one of its points."""
        networks = self.config.networks.values()
        return bool(self.template.blueprint["model"].get("base")) or any(net.weights for net in networks)

    def point(self, std: float | str | None = None, at: int | str | None = None) -> Point:
        """As a user names it. By default it is the first tracked average, at the last time."""
        time = self.snapshots.times[-1] if at is None else parse_count(at)
        if std is None:
            return Point(self.snapshots.stds[0] if self.snapshots.stds else PLAIN, time)
        try:
            return Point(PLAIN if std == "plain" else float(std), time)
        except ValueError:
            raise PosthocError(
                f"std is {std!r}, but it should be a number such as 0.05, or 'plain'."
            ) from None

    def keep_weights(self, memory: int) -> None:
        """Keep this many bytes of weights for use again. From here on all ranks must ask for the same."""
        share, device = memory // len(self._weights), str(self.device)
        for name, weights in self._weights.items():
            # A small run's snapshots are read just once. Several ranks would each have to read them all.
            held = weights.snapshots.hold(share // 4) if distributed.world_size() == 1 else 0
            self._weights[name] = WeightCache(weights.snapshots, share - held, device, shared=True)

    def expect(self, points: Iterable[Point]) -> None:
        """Announce the points of the next models and guides, so that one pass makes them all."""
        stored = [point for point in points if point != BASE]
        for name, weights in self._weights.items():
            weights.expect(self._point_of(name, point) for point in stored)

    def weights(self, point: Point) -> Weights:
        """The swept network's."""
        return next(iter(self._weights.values()))[point]

    def model(self, point: Point, guide: Point | Model | None = None, **settings: Any) -> Model:
        """The model at `point`. A `guide` that is a point gets networks of its own."""
        model = self._filled(self.template, point)
        if isinstance(guide, Point):
            guide = self._filled(self._guide_template, guide)
        return replace(model, guide=guide).with_settings(**settings)

    def _point_of(self, network: str, point: Point) -> Point:
        """Networks beside the swept one follow its length, if they were averaged at all."""
        snapshots = self._weights[network].snapshots
        if snapshots is self.snapshots:
            return point
        return Point(point.length if snapshots.stds else PLAIN, point.at)

    def _filled(self, model: Model, point: Point) -> Model:
        if point == BASE and not self._base:
            self._base = self._first_weights()
        for name, weights in self._weights.items():
            network = model.task.networks[name]
            trained = [key for key, parameter in network.named_parameters() if parameter.requires_grad]
            tensors = self._base[name] if point == BASE else weights[self._point_of(name, point)]
            if not self.record:  # The template has checked that the pickles lack nothing.
                tensors, trained = our_names(tensors), []
            load_weights(network, tensors, f"the snapshot of '{name}'", trained)
        return replace(model, origin={"std": point.std, "samples": point.at})

    def _first_weights(self) -> dict[str, Weights]:
        task = rebuild(self.source).task
        load_initial_weights(task.networks, self.config, self.source.open_model)
        states = {name: task.networks[name].state_dict() for name in self._weights}
        return {
            name: {key: states[name][key] for key in weights.snapshots.snapshots[-1].entries}
            for name, weights in self._weights.items()
        }


def load_initial_weights(
    networks: Mapping[str, torch.nn.Module], config: RunConfig, open_model: Callable[[str], Model]
) -> None:
    """Load what `networks.NAME.weights` names: a run, a model folder or a file of tensors."""
    for name, network in config.networks.items():
        if not network.weights:
            continue
        path = localise(network.weights)
        if is_run(path):
            tensors = open_model(network.weights).task.main.state_dict()
        else:
            inside = path / "model.safetensors"
            tensors = read_tensors(inside if inside.is_file() else path)
        tensors = {key.removeprefix(network.weights_prefix): value for key, value in tensors.items()}
        load_weights(networks[name], tensors, f"networks.{name}.weights ({network.weights})")

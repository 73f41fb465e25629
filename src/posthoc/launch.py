"""Starting or resuming a run. Everything that can be checked is checked before its folder is touched."""

import os
import re
import signal
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import posthoc
from posthoc import distributed, progress
from posthoc.assembly import build_averagers, build_stepper
from posthoc.config.build import build_model
from posthoc.config.files import Overrides, as_texts, chosen_keys, config_path, load_stored, load_values
from posthoc.config.run import RunConfig
from posthoc.config.targets import Importer, trust, warn_of_edits
from posthoc.data.config import DataConfig
from posthoc.data.sources import Data, open_data
from posthoc.data.stream import Stream
from posthoc.devices import whole
from posthoc.errors import PosthocError, warn
from posthoc.families.importing import Source
from posthoc.methods.pixels import NotFinite
from posthoc.models.open import load, open_base
from posthoc.models.run import chosen_in, load_initial_weights, rebuild
from posthoc.run import Run
from posthoc.scoring.hook import Scores
from posthoc.scoring.scorer import Scorer, why_no_reference
from posthoc.search.runs.sweep import check_sweep
from posthoc.seeding import derive_seed
from posthoc.storage.atomic import write_json, write_text
from posthoc.storage.remote import localise
from posthoc.tasks.capabilities import HasTeacher
from posthoc.tasks.model import Model
from posthoc.tasks.previews import Previews
from posthoc.training.allocator import keep_freed_memory
from posthoc.training.display import TrainingDisplay
from posthoc.training.folder import RunFolder
from posthoc.training.hooks import Hook
from posthoc.training.journal import Journal, Listener, RunFiles
from posthoc.training.provenance import record_launch
from posthoc.training.stepper import seed_globals
from posthoc.training.summary import RUN_FORMAT, RUN_VERSION, read_run_record
from posthoc.training.trackers import TensorBoard, WeightsAndBiases, check_trackers
from posthoc.training.trainer import Trainer
from posthoc.units import format_count
from posthoc.weights.tensors import write_tensors

_PREVIEWS, _FEWEST_STEPS_BETWEEN_PREVIEWS = 8, 100
_MOST_IN_A_GRID = 4096


def run_name(recipe: str | os.PathLike[str], overrides: Overrides) -> str:
    """`digits-batch=64-path=cats`: the recipe, then the last part of each override's key and value."""
    texts = (
        [f"{k}={v}" for k, v in overrides.items()] if isinstance(overrides, Mapping) else as_texts(overrides)
    )
    pairs = (text.partition("=") for text in texts)
    parts = [f"{key.rpartition('.')[2]}={Path(value).name}" for key, _, value in pairs]
    return re.sub(r"[^\w.=-]+", "_", "-".join([Path(recipe).stem, *parts]), flags=re.ASCII)[:72].rstrip(".")


def train(
    recipe: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    show: bool = True,
) -> Run:
    """Train a recipe or a YAML config, then sweep it, unless `sweep.enabled` is false.

    `overrides` change the config: `{"train.samples": "20k"}` or `["train.samples=20k"]`. The same `out` again
    resumes; without one the run gets a numbered folder under runs/. Ctrl-C and SIGTERM save before they stop
    the program. `show` is for the progress.
    """
    launch = Launch.read(recipe, overrides)
    with progress.shown(show):
        trainer = launch.train(None if out is None else Path(out), TrainingDisplay() if show else None)
    if (number := trainer.interruptions.signal) == signal.SIGINT:
        raise KeyboardInterrupt
    if number:
        raise SystemExit(128 + number)
    run, finished = Run(trainer.folder.path, launch.config.train.device), trainer.finished
    # Frees the optimizer state and the averages before the sweep loads its own networks.
    del trainer
    # An earlier sweep may have been larger than the config's, so it is not replaced unasked.
    if finished and launch.config.sweep.enabled and not distributed.on_rank0(lambda: run.is_swept):
        run.sweep(show=show)
    return run


@dataclass
class Launch:
    name: str
    config: RunConfig
    importer: Importer
    chosen: frozenset[str]
    """The config keys that the user set. The sweep leaves such sampler settings as they are."""

    @classmethod
    def read(cls, recipe: str | os.PathLike[str], overrides: Overrides = ()) -> "Launch":
        path = config_path(recipe)
        # A run's own config.yaml finds the copies of its code in source/.
        importer = Importer([path.parent, Path.cwd(), path.parent / "source"])
        config = RunConfig.parse(load_values(path, overrides))
        chosen, beside = chosen_keys(path, overrides), RunFolder(path.parent)
        config = config.without_leftovers(importer, chosen).completed(importer)
        check_trackers(config.log)
        trust(config.targets(), importer)
        if path == beside.config and beside.blueprint.exists():
            chosen |= chosen_in(beside)
        return cls(run_name(recipe, overrides), config, importer, chosen)

    def check(self) -> str:
        """Do all that comes before the first step, write no run, and describe what would be trained."""
        data = self._open_data()
        model = self._new_model(data)
        self._settle_sampling(model, data)
        build_stepper(self.config, model.task, self.importer, torch.device("cpu"))
        return _describe(model, data)

    def train(self, out: Path | None = None, display: Listener | None = None) -> Trainer:
        """Train in `out`, resuming what is there, or in a new numbered folder under runs/."""
        device = distributed.start(self.config.train.device, self.config.train.timeout)
        if device.type == "cpu":
            keep_freed_memory()
        with ExitStack() as stack:

            def lock(run: RunFolder) -> None:
                stack.enter_context(run.writing())

            exists = distributed.on_rank0(lambda: _claim_existing(out, lock))
            resumed = RunFolder(out) if out and exists and RunFolder(out).checkpoint_folders() else None
            data = distributed.together(lambda: self._open_data(resumed))
            model = distributed.together(
                lambda: self._resume(resumed, data) if resumed else self._new_model(data)
            )
            self._settle_sampling(model, data)
            stepper = build_stepper(self.config, model.task, self.importer, device)
            averagers = build_averagers(self.config, model.task, stepper.layout)
            stream = Stream(model.task.prepare(data), self.config.train.seed)
            hooks = self._hooks(model, data)
            run = (
                RunFolder(out) if out and exists else distributed.on_rank0(lambda: self._claim_new(out, lock))
            )
            distributed.on_rank0(lambda: self._record(run, model, data, list(averagers), device))
            if not resumed:
                _store_frozen(run, model)
            journal = Journal(self._listeners(run, display) if distributed.rank() == 0 else [])
            journal.message(
                f"{run.path}: {_describe(model, data)}, on {distributed.world_size()} x {device.type}."
            )
            trainer = Trainer(stepper, stream, averagers, self.config, run, hooks, journal)
            trainer.run()
            # No rank may read the run before rank 0 has written all of it.
            distributed.barrier()
            return trainer

    def _open_data(self, resumed: RunFolder | None = None) -> Data:
        kind: Any = self.importer.find(self.config.task_target().target)
        model = self.config.sections(self.importer)["model"]
        defaults = kind.data_defaults(model)
        if issubclass(kind, HasTeacher):
            data = _data_of(kind.data_run(model), self.config.data)
            self.config = self.config.model_copy(update={"data": data})
        unset = {key: value for key, value in defaults.items() if getattr(self.config.data, key) is None}
        self.config = self.config.model_copy(update={"data": self.config.data.model_copy(update=unset)})
        self._check_one_source(resumed)
        release = read_run_record(resumed)["release"] if resumed else None
        return open_data(self.config.data, self.importer.build, release=release)

    def _check_one_source(self, resumed: RunFolder | None) -> None:
        """`data.sets` replaces the path of a recipe or of a stored run, but not one that the user gave."""
        data = self.config.data
        for key in ("path", "target"):
            if data.sets and getattr(data, key) and f"data.{key}" in self.chosen:
                unused = f"data.{key} is not used, since data.sets names the data ({', '.join(data.sets)})."
                if not resumed:
                    raise PosthocError(f"{unused} Make it one of the sets, or set data.{key}=null.")
                warn(unused)

    def _settle_sampling(self, model: Model, data: Data) -> None:
        """A run that cannot sample yet is still worth training."""
        config = self.config
        for key, count in (
            ("preview.count", config.preview.count),
            ("sweep.pictures", config.sweep.pictures),
        ):
            if count > _MOST_IN_A_GRID:
                raise PosthocError(
                    f"{key} is {count:,}, and a grid holds at most {_MOST_IN_A_GRID:,} pictures. "
                    "For more, use `posthoc sample` afterwards."
                )
        try:
            distributed.together(lambda: model.task.check_sampling(model.settings))
        except PosthocError as error:
            warn(f"this run trains without previews or a sweep: {error}")
            changes = {
                "preview": config.preview.replace(every=0),
                "sweep": config.sweep.replace(enabled=False),
                "score": config.score.replace(images=0, every=config.score.every if data.held_out else 0),
            }
            self.config = config.model_copy(update=changes)
        if self.config.sweep.enabled and (reason := why_no_reference(config.sweep, data)):
            warn(f"this run trains without a sweep: {reason}")
            self.config = config.model_copy(update={"sweep": config.sweep.replace(enabled=False)})
        if self.config.sweep.enabled:
            check_sweep(self.config, model, data, self.importer, self.chosen)
            if not config.sweep.by_loss and config.blueprint(data.spec).targets():
                # The user's own sampler might otherwise first run, and fail, when training is over.
                with torch.random.fork_rng(devices=[]), suppress(NotFinite):
                    ((_, _),) = model.batches([0], Scorer(model, data).condition([0]))

    def _claim_new(self, out: Path | None, lock: Callable[[RunFolder], None]) -> RunFolder:
        run = RunFolder(out) if out else RunFolder.numbered(Path("runs"), self.name)
        lock(run)
        if run.blueprint.exists():
            raise PosthocError(f"another process has just started a run in {run.path}.")
        return run

    def _new_model(self, data: Data) -> Model:
        seed_globals(derive_seed(self.config.train.seed, "weights"), torch.device("cpu"))
        model = build_model(self.config.blueprint(data.spec), self.importer, open_base)
        if data.spec.source and not model.task.source_shape:
            raise PosthocError(
                "the data pairs each picture with a source, which this task would ignore. "
                "Leave out data.source, or train super-resolution."
            )
        load_initial_weights(model.task.networks, self.config, open_base)
        return model

    def _resume(self, run: RunFolder, data: Data) -> Model:
        record = read_run_record(run)
        stored = RunConfig.parse(load_stored(run.config))
        if stored.task == self.config.task:
            stored = stored.completed(self.importer)
        difference = self.config.first_difference(stored)
        if not difference and record["data_fingerprint"] != data.fingerprint():
            difference = _data_difference(stored, self.config)
        if difference:
            raise PosthocError(
                f"{run.path} holds another run: {difference}. Undo that to resume it. To start anew from "
                "its weights, give another --out and networks.NAME.weights."
            )
        stated = any(own.fps for own in self.config.data.named_sets().values())
        if stated and data.spec.fps != record["blueprint"]["data"].get("fps"):
            warn("a run keeps the frame rate that it began with, whatever data.fps says. Sample with --fps.")
        warn_of_edits(run, self.importer.source_digests(self.config.targets()))
        source = Source(str(run.path), run.path, open_base)
        return rebuild(source, sample=self.config.sample, precision=self.config.train.precision)

    def _hooks(self, model: Model, data: Data) -> list[Hook]:
        preview = self.config.preview
        scores = Scores(model, data, self.config.score, self.config.sweep, self.importer, self._open_at)
        every = preview.interval(self.config.train, _PREVIEWS, _FEWEST_STEPS_BETWEEN_PREVIEWS)
        return [scores, Previews(model, every, preview.count, scores.scorer.condition)]

    def _open_at(self, run: Path, at: int) -> Model:
        return load(run, at=at, device=self.config.train.device)

    def _record(
        self, run: RunFolder, model: Model, data: Data, averaged: list[str], device: torch.device
    ) -> None:
        began_with = read_run_record(run)["release"] if run.blueprint.exists() else posthoc.__version__
        record = {
            "format": RUN_FORMAT,
            "version": RUN_VERSION,
            "release": began_with,
            "blueprint": model.blueprint,
            "swept": [name for name in model.task.sampled_names if name in averaged],
            "data_fingerprint": data.fingerprint(),
            "sources": self.importer.source_digests(self.config.targets()),
            "planned_samples": self.config.train.samples,
            "chosen": sorted(self.chosen),
        }
        write_json(run.blueprint, record)
        write_text(run.config, self.config.to_yaml())
        record_launch(run, device, self.importer.own_sources())

    def _listeners(self, run: RunFolder, display: Listener | None) -> list[Listener]:
        log = self.config.log
        listeners = [RunFiles(run), *filter(None, [display])]
        if log.tensorboard:
            listeners.append(TensorBoard(run))
        if log.wandb:
            listeners.append(WeightsAndBiases(run, log.project, self.config.model_dump(mode="json")))
        return listeners


def _data_of(name: str, given: DataConfig) -> DataConfig:
    """`given` if it names data, and else the data of the run that `name` is or lies in, changed by it."""
    if given.path or given.sets or given.target:
        return given
    path = localise(name, only=("run.json", "config.yaml"))
    if folder := next(
        (folder for folder in (path, *path.parents[:2]) if RunFolder(folder).blueprint.exists()), None
    ):
        stored = RunConfig.parse(load_stored(RunFolder(folder).config))
        # Code is run only if the user's own config names it.
        if not stored.data_targets():
            return stored.data.replace(**given.model_dump(exclude_unset=True))
    raise PosthocError(f"{name} does not say which images it was trained on. Give them as data.path=FOLDER.")


def _claim_existing(out: Path | None, lock: Callable[[RunFolder], None]) -> bool:
    if out is None or not out.exists():
        return False
    if not out.is_dir() or (not RunFolder(out).blueprint.exists() and any(out.glob("[!.]*"))):
        raise PosthocError(f"{out} holds something other than a run. Choose a new or empty folder for --out.")
    run = RunFolder(out)
    lock(run)
    if run.snapshot_files() and not run.checkpoint_folders():
        raise PosthocError(
            f"{out} has snapshots but no checkpoint, so it cannot be resumed. "
            "Sweep or sample it as it is, or train in another --out."
        )
    return True


def _store_frozen(run: RunFolder, model: Model) -> None:
    for name in model.task.networks:
        frozen = {k: whole(t) for k, t in model.task.frozen_state(name).items()}
        if frozen and distributed.rank() == 0:
            write_tensors(run.frozen / f"{name}.safetensors", frozen)


def _data_difference(stored: RunConfig, config: RunConfig) -> str:
    old, new = stored.data.model_dump(mode="json"), config.data.model_dump(mode="json")
    keys = [key for key in new | old if old.get(key) != new.get(key)]
    changed = [f"data.{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in keys]
    return f"its data differs ({'; '.join(changed) or 'files were added, removed or changed'})"


def _describe(model: Model, data: Data) -> str:
    spec = data.spec
    trained = sum(
        p.numel() for net in model.task.networks.values() for p in net.parameters() if p.requires_grad
    )
    items = sum(map(len, data.train.values()))
    classes = f" in {len(spec.classes)} classes" if spec.classes else ""
    sources = f" from {spec.source[1]}x{spec.source[2]}" if spec.source else ""
    return f"{format_count(trained)} trained parameters, {items:,} {spec.contents}{sources}{classes}"

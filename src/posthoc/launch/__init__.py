"""Starting or resuming a run. Everything that can be checked is checked before its folder is touched."""

import gc
import math
import os
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

import posthoc
from posthoc import distributed, progress
from posthoc.allocator import keep_freed_memory
from posthoc.assembly import build_averagers, build_stepper
from posthoc.config.build import build_model
from posthoc.config.files import Overrides, chosen_keys, config_path, load_values
from posthoc.config.run import RunConfig
from posthoc.config.targets import Importer, trust, warn_of_edits
from posthoc.data.sources import Data, open_data
from posthoc.data.stream import Stream
from posthoc.errors import PosthocError, warn
from posthoc.families.importing import Source
from posthoc.families.pipelines.opening import opens_as_pipeline
from posthoc.launch.folder import claim_existing, claim_new, run_name, store_frozen, store_length
from posthoc.launch.pace import Forecast, Pace
from posthoc.launch.rehearsal import seconds_a_sample
from posthoc.launch.resuming import as_planned, check_same_run, data_of, shaped_by_weights
from posthoc.launch.sizing import Allowance, Sizing
from posthoc.launch.summary import allowance_line, held_out_line, length_line, model_line, time_line
from posthoc.methods.pixels import NotFinite
from posthoc.models.open import load, open_base
from posthoc.models.run import chosen_in, load_initial_weights, rebuild
from posthoc.run import Run
from posthoc.scoring.hook import Scores
from posthoc.scoring.scorer import Scorer, why_no_reference
from posthoc.search.runs.sweep import check_sweep
from posthoc.seeding import derive_seed
from posthoc.storage.atomic import write_json, write_text
from posthoc.tasks.capabilities import HasTeacher
from posthoc.tasks.model import Model
from posthoc.tasks.previews import Previews
from posthoc.training.display import TrainingDisplay
from posthoc.training.folder import RunFolder
from posthoc.training.hooks import Hook
from posthoc.training.journal import Journal, Listener, RunFiles
from posthoc.training.provenance import record_launch
from posthoc.training.stepper import seed_globals
from posthoc.training.summary import RUN_FORMAT, RUN_VERSION, read_run_record
from posthoc.training.trackers import TensorBoard, WeightsAndBiases, check_trackers
from posthoc.training.trainer import Trainer

_PREVIEWS, _FEWEST_STEPS_BETWEEN_PREVIEWS = 8, 100
_MOST_WEIGHTS_TO_TIME = 15 * 10**6


def train(
    recipe: str | os.PathLike[str],
    overrides: Overrides = (),
    *,
    out: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    show: bool = True,
) -> Run:
    """Train a recipe or a YAML config, then sweep it, unless `sweep.enabled` is false.

    `overrides` change the config: `{"train.samples": "20k"}` or `["train.samples=20k"]`. `minutes` fits the
    run and its sweep to that time on this machine. The same `out` again resumes; without one the run gets a
    numbered folder under runs/. Ctrl-C and SIGTERM save before they stop the program. `show` is for the
    progress.
    """
    allowance = None if minutes is None else Allowance(minutes)
    return Launch.read(recipe, overrides, allowance).train_and_sweep(None if out is None else Path(out), show)


def _for_its_teacher(config: RunConfig) -> RunConfig:
    """`distill` takes a diffusers pipeline too, which has a task of its own."""
    teacher = config.model.get("teacher")
    if config.task == "distill" and teacher and opens_as_pipeline(str(teacher)):
        return config.model_copy(update={"task": "distill-pipeline"})
    return config


@dataclass
class Launch:
    name: str
    config: RunConfig
    importer: Importer
    chosen: frozenset[str]
    """The config keys that the user set. Neither the plan nor the sweep changes those."""
    allowance: Allowance | None = None
    _most_samples: float = math.inf
    _is_resumed: bool = False

    @classmethod
    def read(
        cls, recipe: str | os.PathLike[str], overrides: Overrides = (), allowance: Allowance | None = None
    ) -> "Launch":
        path = config_path(recipe)
        # A run's own config.yaml finds the copies of its code in source/.
        importer = Importer([path.parent, Path.cwd(), path.parent / "source"])
        config = _for_its_teacher(RunConfig.parse(load_values(path, overrides)))
        chosen, beside = chosen_keys(path, overrides), RunFolder(path.parent)
        config = config.without_leftovers(importer, chosen).completed(importer)
        check_trackers(config.log)
        trust(config.targets(), importer)
        if path == beside.config and beside.blueprint.exists():
            chosen |= chosen_in(beside) - ({"train.samples"} if allowance else set())
        return cls(run_name(recipe, overrides), config, importer, chosen, allowance)

    def check(self) -> list[str]:
        """Do all that comes before the first step, write no run, and say what would be trained."""
        try:
            device, is_here = self._start(), True
        except PosthocError:
            if self.allowance:
                raise
            # A config for a GPU can be checked on any machine.
            device, is_here = torch.device("cpu"), False
        data = self._open_data()
        self._size(data, device)
        model = self._new_model(self.config, data)
        self._settle_sampling(model, data)
        lines = self._summary(model, data, device)
        if self.allowance:
            return [*lines, self._allowance_line(self.allowance)]
        weights = sum(p.numel() for network in model.task.networks.values() for p in network.parameters())
        if is_here and weights <= _MOST_WEIGHTS_TO_TIME:
            each = seconds_a_sample(self.config, data, self._new_model, self.importer, device, roughly=True)
            return [*lines, time_line(self.config, each * self.config.train.samples)]
        build_stepper(self.config, model.task, self.importer, torch.device("cpu"))
        reason = "so large a model is slow to try" if is_here else "this machine lacks its device"
        return [*lines, f"Time: said after the first steps, since {reason}."]

    def _start(self) -> torch.device:
        device = distributed.start(self.config.train.device, self.config.train.timeout)
        if device.type == "cpu":
            keep_freed_memory()
        return device

    def train_and_sweep(self, out: Path | None, show: bool) -> Run:
        with progress.shown(show):
            trainer = self.train(out, TrainingDisplay() if show else None)
        number = trainer.interruptions.signal
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        if number:
            raise SystemExit(128 + number)
        run, finished = Run(trainer.folder.path, self.config.train.device), trainer.finished
        # Frees the optimizer state and the averages before the sweep loads its own networks.
        del trainer
        gc.collect()
        # An earlier sweep may have been larger than the config's, so it is not replaced unasked.
        if finished and self.config.sweep.enabled and not distributed.on_rank0(lambda: run.is_swept):
            run.sweep(show=show, within=self._seconds_to_sweep())
        return run

    def _seconds_to_sweep(self) -> float | None:
        """What is left of the allowance, within reason. A resumed run's sweep gets its planned share."""
        if self.allowance is None or "sweep.within" in self.chosen:
            return None
        planned = self.allowance.for_sweep(self.config)
        if self._is_resumed:
            return planned
        return min(max(self.allowance.left(), planned / 2), 2 * planned)

    def train(self, out: Path | None = None, display: Listener | None = None) -> Trainer:
        """Train in `out`, resuming what is there, or in a new numbered folder under runs/."""
        device = self._start()
        with ExitStack() as stack:

            def lock(run: RunFolder) -> None:
                stack.enter_context(run.writing())

            exists = distributed.on_rank0(lambda: claim_existing(out, lock))
            run = RunFolder(out) if out and exists else None
            if run and run.checkpoint_folders():
                model, data = self._take_up(run)
            else:
                model, data = self._begin(device)
            self._settle_sampling(model, data)
            stepper = build_stepper(self.config, model.task, self.importer, device)
            averagers = build_averagers(self.config, model.task, stepper.layout)
            stream = Stream(model.task.prepare(data), self.config.train.seed)
            hooks = self._hooks(model, data)
            run = run or distributed.on_rank0(lambda: claim_new(out, self.name, lock))
            distributed.on_rank0(lambda: self._record(run, model, data, list(averagers), device))
            if not self._is_resumed:
                store_frozen(run, model)
            journal = Journal(self._listeners(run, display) if distributed.rank() == 0 else [])
            first, *others = self._summary(model, data, device)
            for line in (f"{run.path}: {first}", *others):
                journal.message(line)
            trainer = Trainer(stepper, stream, averagers, self.config, run, hooks, journal)
            trainer.hooks = [*hooks, self._timekeeper(trainer)]
            trainer.run()
            # No rank may read the run before rank 0 has written all of it.
            distributed.barrier()
            return trainer

    def _begin(self, device: torch.device) -> tuple[Model, Data]:
        data = distributed.together(self._open_data)
        self._size(data, device)
        return distributed.together(lambda: self._new_model(self.config, data)), data

    def _take_up(self, run: RunFolder) -> tuple[Model, Data]:
        minutes = self.allowance.minutes if self.allowance else None
        self.config = as_planned(self.config, self.chosen, minutes, run, self.importer)
        self._is_resumed = True
        data = distributed.together(lambda: self._open_data(run))
        return distributed.together(lambda: self._resumed_model(run, data)), data

    def _timekeeper(self, trainer: Trainer) -> Hook:
        """A resumed run keeps the length that it had when it stopped."""
        if self.allowance is None or self._is_resumed:
            return Forecast(self.config)

        def apply(config: RunConfig) -> None:
            self.config = config
            distributed.on_rank0(lambda: store_length(trainer.folder, config))
            for name, optimizer in trainer.stepper.optimizers.items():
                optimizer.schedule = config.network(name).schedule or config.schedule
            trainer.reconfigure(config)

        trainer.journal.message(self._allowance_line(self.allowance))
        return Pace(self.config, self.allowance, self._most_samples, apply)

    def _open_data(self, resumed: RunFolder | None = None) -> Data:
        kind: Any = self.importer.find(self.config.task_target().target)
        model = self.config.sections(self.importer)["model"]
        defaults = kind.data_defaults(model)
        if issubclass(kind, HasTeacher):
            data = data_of(kind.data_run(model), self.config.data)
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

    def _new_model(self, config: RunConfig, data: Data) -> Model:
        seed_globals(derive_seed(config.train.seed, "weights"), torch.device("cpu"))
        model = build_model(config.blueprint(data.spec), self.importer, open_base)
        if data.spec.source and not model.task.source_shape:
            raise PosthocError(
                "the data pairs each picture with a source, which this task would ignore. "
                "Leave out data.source, or train super-resolution."
            )
        load_initial_weights(model.task.networks, config, open_base)
        return model

    def _resumed_model(self, run: RunFolder, data: Data) -> Model:
        check_same_run(self.config, data, run, self.importer)
        warn_of_edits(run, self.importer.source_digests(self.config.targets()))
        source = Source(str(run.path), run.path, open_base)
        return rebuild(source, sample=self.config.sample, precision=self.config.train.precision)

    def _size(self, data: Data, device: torch.device) -> None:
        """Settle what the plan leaves open in a new run."""
        config = shaped_by_weights(self.config, self.chosen, self.importer)
        sizing = Sizing(config, self.chosen, data, self.importer, device)
        if self.allowance is None:
            self.config = sizing.to_data()
            return
        rehearse = partial(
            seconds_a_sample, data=data, new_model=self._new_model, importer=self.importer, device=device
        )
        self.config = sizing.to_time(self.allowance, rehearse)
        self._most_samples = sizing.most_samples

    def _summary(self, model: Model, data: Data, device: torch.device) -> list[str]:
        config = self.config
        return [
            model_line(model, data, config, device.type),
            length_line(model, data, config),
            held_out_line(data),
        ]

    def _allowance_line(self, allowance: Allowance) -> str:
        is_capped = self.config.train.samples + self.config.train.batch > self._most_samples
        return allowance_line(
            self.config, 60 * allowance.minutes, allowance.for_sweep(self.config), is_capped
        )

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
        earlier = read_run_record(run) if run.blueprint.exists() else {}
        minutes = self.allowance.minutes if self.allowance else earlier.get("minutes")
        record = {
            "format": RUN_FORMAT,
            "version": RUN_VERSION,
            "release": earlier.get("release", posthoc.__version__),
            "blueprint": model.blueprint,
            "swept": [name for name in model.task.sampled_names if name in averaged],
            "data_fingerprint": data.fingerprint(),
            "sources": self.importer.source_digests(self.config.targets()),
            "planned_samples": self.config.train.samples,
            "chosen": sorted(self.chosen),
            "minutes": minutes,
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

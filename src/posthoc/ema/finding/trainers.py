"""The table of the trainers whose conventions are known. To add one, add a row to `TRAINERS`."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from posthoc.ema.checkpoint import Checkpoint, Facts, Session
from posthoc.ema.finding.figures import direction, figure
from posthoc.ema.finding.names import DEFAULT_RUN, SEPARATORS, Name, digits, parse_name, split_suffix
from posthoc.errors import PosthocError
from posthoc.storage.stamps import checksum
from posthoc.storage.text import read_json
from posthoc.weights.contents import Contents, at, stored_count, stored_number
from posthoc.weights.layout import DamagedFile
from posthoc.weights.torch_file import load_torch

Keys = tuple[str | int, ...]  # a way into a saved dictionary

_SURE_STEPS = (("global_step",), ("step",), ("train_state", "step"))
_LIKELY_STEPS = ("global_steps", "steps", "iteration", "iter_num", "iter", "num_updates")
STEP_KEYS = ("global_step", "step", *_LIKELY_STEPS)
_FIGURES = ("val_loss", "valid_loss", "eval_loss", "val_acc", "val_accuracy")
_OPTIMIZERS = (("optimizer",), ("optimizer_state_dict",), ("optim",), ("opt",), ("optimizer_states", 0))
MEGATRON_TRACKER, MEGATRON_RELEASE = "latest_checkpointed_iteration.txt", "release"


@dataclass(frozen=True)
class Conventions:
    """One trainer's conventions. Whatever a row leaves open is read as for a loop of one's own."""

    name: str
    file: Callable[[Contents], object] | None = None
    """Whether it wrote this file."""
    folder: Callable[[Path], object] | None = None
    """Whether it wrote this folder."""
    names: str | None = None
    """A pattern of its names without a suffix, with the group `step` and perhaps `run` and `date`."""
    one_run: str | None = None
    """A pattern of names that look like those of several runs, and are of one."""
    step: Keys = ()
    date: Keys = ()
    figure: tuple[str, Keys] | None = None
    weights: str | None = None
    ema: str | None = None
    loading: str | None = None
    """For `Facts.loading`. {path}, {folder} and {name} stand for the output."""
    more: Callable[[Any, Facts], None] | None = None
    """Reads from the file or folder what no column can say."""


def _file_name(path: object) -> str:
    return PureWindowsPath(str(path)).name  # It splits at either kind of slash.


def _best_metric(evaluations: list[dict[str, Any]], best: object) -> tuple[str, bool | None]:
    """A Trainer's state holds the best value but not its name, so look for the metric that had that value."""
    for name in (name for row in evaluations for name, value in row.items() if value == best):
        values = [row[name] for row in evaluations if isinstance(row.get(name), int | float)]
        if name.startswith("eval_") and best in (min(values, default=0), max(values, default=0)):
            return name, best == max(values) if min(values) < max(values) else direction(name)
    return "eval_loss", False


def _transformers(folder: Path, facts: Facts) -> None:
    path, arguments = folder / "trainer_state.json", folder / "training_args.bin"
    try:
        state = read_json(path)
    except PosthocError as error:
        raise DamagedFile(path, "it is not valid JSON") from error
    log = at(state, "log_history")
    rows = [row for row in log if type(at(row, "step")) is int] if isinstance(log, list) else []
    evaluations = [row for row in rows if any(name.startswith("eval_") for name in row)]
    metric, maximize = _best_metric(evaluations, at(state, "best_metric"))
    for row in evaluations:
        if score := figure(metric, row.get(metric), maximize):
            facts.history[row["step"]] = score
    for name in ("loss", "eval_loss", "learning_rate"):
        if pairs := [(row["step"], row[name]) for row in rows if isinstance(row.get(name), int | float)]:
            facts.log[name] = np.array(pairs, float).T
    facts.step = stored_count(at(state, "global_step"))
    facts.figure = facts.history.get(facts.step or 0)
    facts.best = _file_name(at(state, "best_model_checkpoint") or "") or None
    settings = at(state, "max_steps"), arguments.is_file() and checksum(arguments)
    facts.training = Session(settings=settings, written=path.stat().st_mtime)


def _muse(folder: Path, facts: Facts) -> None:
    facts.step = stored_count(load_torch(folder / "step.pth")[0])


def _kohya_state(_: Path, facts: Facts) -> None:
    facts.aside = "a state to resume from"


def _is_megatrons(folder: Path) -> bool:
    if not re.fullmatch(rf"iter_\d{{7}}|{MEGATRON_RELEASE}", folder.name):
        return False
    signs = [folder.with_name(MEGATRON_TRACKER), folder / "common.pt", *folder.glob("*/model_optim_rng.pt")]
    return any(path.is_file() for path in signs)


def _megatron(file: Contents, _: Facts) -> None:
    """Virtual pipeline stages are model0, model1, ..., and older models nest their state dicts."""
    nested = {key: entries for key, entries in file.sets.items() if re.fullmatch(r"model\d*(\..+)?", key)}
    file.sets["model"] = {
        f"{key}.{name}".removeprefix("model."): entry
        for key, entries in nested.items()
        for name, entry in entries.items()
        if not name.endswith("_extra_state")  # Transformer Engine's pickle in a tensor.
    }


def _lightning(file: Contents, facts: Facts) -> None:
    if "current_model_state" in file.sets:  # Its weight-averaging callbacks move the weights there.
        facts.weights, facts.ema = "current_model_state", "state_dict"
    callbacks = file.top.get("callbacks")
    for key, state in callbacks.items() if isinstance(callbacks, dict) else ():
        if facts.figure or not at(state, "monitor") or "best_model_path" not in state:
            continue
        # `current_score` is stale in files that this callback did not rank, such as last.ckpt.
        ranked = state.get("best_k_models", {file.path.name: state.get("current_score")})
        scores = {_file_name(path): score for path, score in ranked.items()}
        maximize = "'mode': 'max'" in str(key) if "'mode'" in str(key) else None
        facts.figure = figure(state["monitor"], scores.get(file.path.name), maximize)
        facts.best = _file_name(state["best_model_path"])


def _ai_toolkit_step(file: Contents) -> int | None:
    try:
        return stored_count(at(json.loads(file.top["training_info"]), "step"))
    except (KeyError, TypeError, ValueError):
        return None


def _ai_toolkit(file: Contents, facts: Facts) -> None:
    facts.step, facts.final = _ai_toolkit_step(file), True


def _is_kohyas(file: Contents) -> bool:
    has_its_names = any(name.startswith(("lora_unet_", "lora_te")) for name in file.sets.get("", ()))
    return has_its_names or "ss_steps" in file.top or "ss_session_id" in file.top


def _kohya(file: Contents, facts: Facts) -> None:
    """`NAME-000001` counts epochs, `NAME-step00000500` steps, and `NAME` is the last."""
    top = file.top
    named = re.fullmatch(r"(.+)(?:-(\d{6})|-step\d{8})", split_suffix(file.path)[0], re.DOTALL)
    facts.epoch = stored_count((named and named[2]) or top.get("ss_epoch"))
    facts.final = named is None
    if named:  # Given no NAME, it calls epochs 'epoch' and steps 'at'.
        facts.run = DEFAULT_RUN if named[1] in ("epoch", "at") else named[1]
    started = str(top.get("ss_training_started_at", ""))
    if session := top.get("ss_session_id") or started:
        keys = ("learning_rate", "unet_lr", "network_alpha", "num_train_images", "optimizer", "sd_model_name")
        settings = [top.get(f"ss_{key}") for key in keys]
        facts.training = Session(session, settings, float(started) if digits(started) else None)
    # It stores the schedule's name, not the rate. A straight line is near enough to tell a decay.
    schedule, steps = top.get("ss_lr_scheduler"), stored_count(top.get("ss_max_train_steps"))
    if schedule in ("constant", "constant_with_warmup"):
        facts.rate = facts.full_rate = 1.0
    elif schedule in ("linear", "cosine", "polynomial") and steps and facts.step:
        facts.rate, facts.full_rate = max(0, 1 - facts.step / steps), 1.0


def _fairseq(file: Contents, facts: Facts) -> None:
    """`val_loss` holds whichever metric chooses the best checkpoint."""
    settings = at(file.top, "cfg", "checkpoint") or file.top.get("args")
    metric = at(settings, "best_checkpoint_metric") or "loss"
    maximize = at(settings, "maximize_best_checkpoint_metric") is True
    facts.figure = figure(metric, at(file.top, "extra_state", "val_loss"), maximize)


def _mmengine(file: Contents, facts: Facts) -> None:
    """Its EMA hook swaps the two sets before saving: `ema_state_dict` has the plain weights."""
    swapped = file.sets.get("ema_state_dict", {})
    plain = {name.removeprefix("module."): entry for name, entry in swapped.items()}
    if plain.keys() >= file.sets["state_dict"].keys():
        file.sets["ema_state_dict"] = {name: plain[name] for name in file.sets["state_dict"]}
        facts.weights, facts.ema = "ema_state_dict", "state_dict"
    if file.path.name.startswith("best_"):
        facts.best = file.path.name


def _is_timms(file: Contents) -> bool:
    has_signs = {"arch", "state_dict_ema"} & file.top.keys() or file.path.name.endswith(".pth.tar")
    return bool(has_signs) and "state_dict" in file.sets


def _timm(file: Contents, facts: Facts) -> None:
    """Without a validation split, `metric` is the training loss whatever `eval_metric` says."""
    settings = getattr(file.top.get("args"), "state", None)
    settings = settings if isinstance(settings, dict) else {}
    metric = settings.get("eval_metric") if settings.get("val_split", True) else None
    facts.figure = figure(metric or "metric", file.top.get("metric"), metric != "loss" if metric else None)
    if file.path.name.startswith("recovery-"):
        facts.aside = "saved within an epoch, to recover from"


TRAINERS = (
    Conventions(
        "transformers", folder=lambda path: (path / "trainer_state.json").is_file(), more=_transformers
    ),
    Conventions(
        "MUSE",
        folder=lambda path: (path / "step.pth").is_file(),
        weights="nnet.pth",
        ema="nnet_ema.pth",
        more=_muse,
    ),
    Conventions("kohya", folder=lambda path: path.name.endswith("-state"), more=_kohya_state),
    Conventions("accelerate", folder=lambda path: any(path.glob("random_states_*.pkl"))),
    Conventions(
        "verl",
        folder=lambda path: any(path.glob("*/model_world_size_*_rank_0.pt")),
        loading="python -m verl.model_merger merge --backend fsdp --local_dir {path}/actor --target_dir DIR",
    ),
    Conventions("Megatron-LM", folder=_is_megatrons, loading="--load {path}, which starts at iteration 0"),
    Conventions("Composer", names=r"ep\d+-ba(?P<step>\d+)(-rank0)?"),
    Conventions(
        "OneTrainer",
        names=r"(?P<run>.*)(?P<date>\d{4}(-\d\d){2}_\d\d(-\d\d){2})-(save|backup)-(?P<step>\d+)-\d+-\d+",
    ),
    Conventions(
        "DeepSpeed",
        file=lambda file: file.path.name.endswith("model_states.pt") and "module" in file.top,
        weights="module",
        loading="engine.load_checkpoint({folder!r}, tag={name!r}, load_module_only=True)",
    ),
    Conventions(
        "Lightning",
        file=lambda file: "pytorch-lightning_version" in file.top and "state_dict" in file.sets,
        weights="state_dict",
        more=_lightning,
    ),
    Conventions("ai-toolkit", file=lambda file: _ai_toolkit_step(file) is not None, more=_ai_toolkit),
    Conventions("kohya", file=_is_kohyas, step=("ss_steps",), more=_kohya),
    Conventions(
        "fairseq",
        file=lambda file: at(file.top, "optimizer_history", -1, "num_updates") is not None,
        one_run="checkpoint.*",
        step=("optimizer_history", -1, "num_updates"),
        weights="model",
        more=_fairseq,
    ),
    Conventions(
        "Megatron-LM",
        file=lambda file: file.path.name == "model_optim_rng.pt",
        step=("iteration",),
        weights="model",
        more=_megatron,
    ),
    Conventions(
        "mmengine",
        file=lambda file: at(file.top, "meta", "iter") is not None and "state_dict" in file.sets,
        one_run=r"(best_.+_)?(epoch|iter)_\d+",
        step=("meta", "iter"),
        date=("meta", "time"),
        weights="state_dict",
        more=_mmengine,
    ),
    Conventions(
        "nanoGPT",
        file=lambda file: {"iter_num", "model_args"} <= file.top.keys(),
        step=("iter_num",),
        figure=("val_loss", ("best_val_loss",)),  # Despite its name, the loss at that save.
        weights="model",
    ),
    Conventions(
        "Ultralytics",
        file=lambda file: "best_fitness" in file.top,
        date=("date",),
        figure=("fitness", ("train_metrics", "fitness")),
        weights="model",
        ema="ema",
    ),
    Conventions("timm", file=_is_timms, weights="state_dict", ema="state_dict_ema", more=_timm),
)


def read_name(stem: str, pattern: str | None = None) -> Name:
    """What a checkpoint's name says. `pattern` is the user's, and finds the step."""
    for trainer in TRAINERS:
        named = None if pattern or not trainer.names else re.fullmatch(trainer.names, stem)
        if named:
            groups = named.groupdict()
            run = groups.get("run", "").strip(SEPARATORS) or DEFAULT_RUN
            return Name(run, step=int(groups["step"]), date=digits(groups.get("date")))
    return parse_name(stem, pattern)


def _facts(trainer: Conventions | None) -> Facts:
    if trainer is None:
        return Facts()
    return Facts(trainer.name, weights=trainer.weights, ema=trainer.ema, loading=trainer.loading)


def folder_facts(folder: Path) -> Facts:
    trainer = next((row for row in TRAINERS if row.folder and row.folder(folder)), None)
    facts = _facts(trainer)
    if trainer and trainer.more:
        trainer.more(folder, facts)
    for path in filter(Path.is_file, (folder / "scheduler.bin", folder / "scheduler.pt")):
        state = load_torch(path)[0]
        facts.rate = stored_number(at(state, "_last_lr", 0))
        facts.full_rate = stored_number(at(state, "base_lrs", 0))
    return facts


def file_facts(file: Contents) -> Facts:
    trainer = next((row for row in TRAINERS if row.file and row.file(file)), None)
    facts = _facts(trainer)
    if trainer:
        facts.step = stored_count(at(file.top, *trainer.step))
        facts.date = digits(at(file.top, *trainer.date))
        if trainer.figure:
            facts.figure = figure(trainer.figure[0], at(file.top, *trainer.figure[1]))
        if trainer.one_run and re.fullmatch(trainer.one_run, split_suffix(file.path)[0]):
            facts.run = DEFAULT_RUN
        if trainer.more:
            trainer.more(file, facts)
    _add_usual_keys(file, facts)
    return facts


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _add_usual_keys(file: Contents, facts: Facts) -> None:
    """The keys under which a loop of one's own stores the step, the epoch, the figure and the rate."""
    # Among a model's own tensors, one called `step` is a buffer.
    own = file.sets.get("", {}) if len(file.sets) == 1 else {}
    top = {key: value for key, value in file.top.items() if key not in own}
    facts.step = _first(facts.step, *(stored_count(at(top, *keys)) for keys in _SURE_STEPS))
    facts.counter = _first(*(stored_count(top.get(key)) for key in _LIKELY_STEPS))
    facts.epoch = _first(facts.epoch, stored_count(top.get("epoch")))
    facts.figure = _first(facts.figure, *(figure(key, top.get(key)) for key in _FIGURES))
    facts.date = facts.date or digits(top.get("modelspec.date"))
    if group := _first(*(at(top, *keys, "param_groups", 0) for keys in _OPTIMIZERS)):
        facts.rate, facts.full_rate = (stored_number(at(group, key)) for key in ("lr", "initial_lr"))


def fit_to_loader(whole: Checkpoint) -> None:
    """Give a folder's outputs what their trainer's loader needs beyond the inputs' own form."""
    facts, places = whole.facts, whole.places
    if facts.trainer == "Megatron-LM":
        # From an iteration it would restore the optimizer's master weights, and so undo the average.
        whole.places = {source: MEGATRON_RELEASE / place for source, place in places.items()}
        whole.additions[MEGATRON_TRACKER] = MEGATRON_RELEASE
    inner = {place.parent for source, place in places.items() if source.name.endswith("model_states.pt")}
    if facts.trainer == "accelerate" and not inner:
        first = places[whole.files[0][1].path]
        if first.name in ("model.safetensors", "pytorch_model.bin") and first == Path(first.name):
            facts.loading = "accelerate.load_checkpoint_in_model(model, {path!r})"
    if (
        inner and Path() not in inner
    ):  # accelerate, Lightning and transformers put DeepSpeed's in a subfolder.
        facts.loading = f"engine.load_checkpoint({{path!r}}, tag={min(inner).name!r}, load_module_only=True)"

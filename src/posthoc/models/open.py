"""What is this path? Every command that takes a model asks here."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from posthoc import distributed
from posthoc.config.files import Overrides
from posthoc.ema.point import Point
from posthoc.ema.profiles import PLAIN
from posthoc.errors import PosthocError, warn
from posthoc.families.diffusion.edm2_import import EDM2_PICKLE
from posthoc.families.importing import Companions, Format, Source
from posthoc.families.long_video.generator_import import LONG_VIDEO_PICKLE
from posthoc.families.masked.token_models import TOKEN_CHECKPOINT, VQ_MODEL
from posthoc.families.pipelines.adapters.importing import ADAPTER
from posthoc.families.pipelines.files import INDEX, is_pipeline
from posthoc.families.pipelines.pipeline_import import PIPELINE, in_usual_precision
from posthoc.models.choice import Curve, run_behind
from posthoc.models.folder import FOLDER, open_folder
from posthoc.models.run import StoredRun, is_run, placed
from posthoc.storage.atomic import SET_ASIDE
from posthoc.storage.remote import allow, localise, remote_names
from posthoc.storage.text import config_in
from posthoc.tasks.model import Model
from posthoc.training.folder import RunFolder

Name = str | os.PathLike[str]


def _open_best(source: Source) -> Model:
    best = RunFolder(source.path).best
    if (best / INDEX).is_file():  # From a sweep of another trainer's checkpoints.
        return PIPELINE.open(replace(source, name=str(best), path=best))
    return open_folder(replace(source, path=best))


def _open_latest(source: Source) -> Model:
    run = StoredRun(source, (), torch.device("cpu"))
    return run.model(run.point())


def _is_swept(source: Source) -> bool:
    folder = RunFolder(source.path)
    return (folder.best / "config.json").is_file() or (folder.best.is_dir() and folder.sweep.is_file())


FORMATS = [
    ADAPTER,
    Format("a sweep's folder", _is_swept, _open_best),
    Format("a run", lambda source: is_run(source.path), _open_latest),
    PIPELINE,
    VQ_MODEL,
    TOKEN_CHECKPOINT,
    FOLDER,
    LONG_VIDEO_PICKLE,
    EDM2_PICKLE,
]
"""The first that recognises a path opens it."""


def register_format(kind: Format) -> None:
    """Let `load` and the commands in this process open another kind of stored model."""
    FORMATS.insert(0, kind)


def source_of(name: Name, companions: Companions | None = None, only: Sequence[str] = ("*",)) -> Source:
    """Fetch `name` if it is not on this machine; of a Hub repository, the files that match `only`."""
    name = os.fspath(name)
    # A pipeline's repository may hold many times more than is needed, so its parts are fetched one by one.
    path = localise(name, only=(INDEX,) if is_pipeline(name) else only)
    return Source(name, path, open_base, companions or Companions())


def format_of(source: Source) -> Format | None:
    return next((kind for kind in FORMATS if kind.recognises(source)), None)


def is_model(name: Name) -> bool:
    """Whether a name that may also stand for pictures is a model. Nothing is fetched to find out."""
    path = Path(name)
    if path.exists():
        return format_of(Source(os.fspath(name), path, open_base)) is not None
    # A Hub name is taken for a model. The data readers get the rest; they know the built-in sets.
    on_hub = len(Path(os.fspath(name).partition("@")[0]).parts) == 2 and not path.is_absolute()
    return path.suffix == ".pkl" or (on_hub and not Path(path.parts[0]).exists())


def takes_base(name: Name) -> bool:
    """Whether this is another trainer's adapter, or a sweep of such."""
    return ADAPTER.recognises(source_of(name))


def open_source(source: Source) -> Model:
    """On the CPU."""
    if kind := format_of(source):
        return kind.open(source)
    *others, last = (kind.name for kind in FORMATS)
    raise PosthocError(f"{source.name} is not a model that posthoc opens: {', '.join(others)} or {last}.")


def _earlier_models(source: Source) -> Iterator[Model]:
    """What a run's or a sweep's name stood for before its latest sweep, from the newest back."""
    folder = source.path.parent if source.path.name == "best" else source.path
    openers = [
        partial(open_folder, replace(source, path=path))
        for path in sorted(folder.glob(f"{SET_ASIDE}/*/best"), reverse=True)
    ]
    if is_run(source.path):
        openers.append(partial(_open_latest, source))
    for open_one in openers:
        with suppress(PosthocError):
            yield open_one()


def open_base(name: str, calls: int | None = None, prefer: Callable[[Model], bool] | None = None) -> Model:
    """A model that a config or another model names, on the CPU. `calls` is as for `load`.

    `prefer` knows the model that was meant. If a sweep has since replaced that one, it is given all the same.
    """
    source = source_of(name)
    model = open_source(source) if calls is None else _within(source, calls, torch.device("cpu"))
    if prefer and not prefer(model):
        model = next(filter(prefer, _earlier_models(source)), model)
    model.task.use_base(None, False)
    return model


def open_run(path: Name, overrides: Overrides = (), device: str = "auto") -> StoredRun:
    return StoredRun(
        Source(os.fspath(path), Path(path), open_base), overrides, distributed.choose_device(device)
    )


def _run_of(source: Source, device: torch.device) -> StoredRun:
    return StoredRun(replace(source, path=run_behind(source.path) or source.path), (), device)


def _within(source: Source, calls: int, device: torch.device) -> Model:
    record = config_in(source.path, RunFolder(source.path).sweep.name)
    if "teacher" in record:  # A finished model's sweep has one cost.
        model = open_source(source)
        if model.calls > calls:
            raise PosthocError(
                f"this sweep's sampler costs {model.calls} calls. Sweep the model with --calls {calls}."
            )
        return model
    curve = Curve.read(RunFolder(source.path).sweep)
    row = curve.within(calls)
    if row is curve.curve[-1]:
        return open_source(source)
    run = StoredRun(replace(source, path=source.path / curve.run), (), device)
    return curve.model(row, run, open_base)


def _with_other_weights(
    source: Source, std: float | str | None, at: int | str | None, device: torch.device
) -> Model:
    """The run's winner with another length or stopping point. Before a sweep, with the run's own sampler."""
    run = _run_of(source, device)
    point = run.point(std, at)
    if not _is_swept(source):
        return run.model(point)
    winner = _open_best(source)
    origin, guide, settings, precision = winner.origin, winner.guide, winner.settings, winner.precision
    del winner  # Its network may be large.
    if std is None:
        point = replace(point, length=origin.get("std") or point.length)
    # "plain" means the weights as training left them, whichever stopping point won.
    if point.length != PLAIN:
        time = origin.get("samples", point.at) if at is None else point.at
        point = Point(point.length, time, tuple(origin.get("groups", {}).items()))
    model = replace(run.model(point), settings=settings, guide=guide, precision=precision)
    guide_time = guide.origin.get("samples", 0) if guide else 0
    if point.at <= guide_time < origin.get("samples", 0):
        warn("the winner's guide was trained at least as long as these weights, so they are not guided.")
        return replace(model, guide=None).with_settings(guidance=1)
    return model


def load(
    model: Name,
    *,
    std: float | str | None = None,
    at: int | str | None = None,
    calls: int | None = None,
    guide: Name | None = None,
    guide_std: float | str | None = None,
    guide_at: int | str | None = None,
    base: Name | None = None,
    force_base: bool = False,
    then: Name | Sequence[Name] = (),
    device: str = "auto",
) -> Model:
    """Open a model folder, a run, an EDM2 pickle or a diffusers pipeline, locally or from the Hub.

    A run gives its `best/`, or before a sweep its latest average. `calls` gives the sweep's best setting
    that costs at most so many network calls. `std` (a length, or "plain") and `at` (samples) change the
    weights alone. `guide` is another model to guide by; `guide_std` and `guide_at` pick a point of
    that run or, without `guide`, of this one (autoguidance). `base` is the model that a LoRA or a style goes
    on; a style needs `force_base` for any but its own. `then` is a model, such as an enlarger,
    that this one's samples go through, or several in turn.
    """
    place = distributed.choose_device(device)
    base = None if base is None else os.fspath(base)
    allow(remote_names([os.fspath(model), base]))
    source = source_of(model, Companions(base=base))
    if std is None and at is None:
        opened = open_source(source) if calls is None else _within(source, calls, place)
    elif calls is not None:
        raise PosthocError("calls picks one of the sweep's settings, weights and all. Leave out std and at.")
    elif run_behind(source.path):
        opened = _with_other_weights(source, std, at, place)
    else:
        raise PosthocError(
            f"{model} is a single model, or another trainer's folder. Only a run has other lengths and times "
            "to choose from. `posthoc reconstruct` averages other trainers' checkpoints."
        )
    is_own = base == opened.blueprint["model"].get("base") or opened.blueprint["task"] == "adapter"
    other_base = None if is_own else base
    placed(opened, place).task.use_base(open_base(other_base) if other_base else None, force_base)
    opened = in_usual_precision(opened, source)
    for stage in [then] if isinstance(then, str | os.PathLike) else then:
        opened = opened.followed_by(load(stage, device=device))
    if guide is None and guide_std is None and guide_at is None:
        return opened
    if guide_std is None and guide_at is None:
        return replace(opened, guide=load(guide or model, device=device))
    guiding_run = _run_of(source_of(guide) if guide else source, place)
    return replace(opened, guide=guiding_run.model(guiding_run.point(guide_std, guide_at)))

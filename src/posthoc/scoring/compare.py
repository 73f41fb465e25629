"""`posthoc.compare`: several models on the same seeds, judged as a sweep judges its finalists."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from posthoc import distributed, progress
from posthoc.config.sweep import JudgeConfig
from posthoc.config.targets import Importer
from posthoc.errors import PosthocError
from posthoc.metrics.metric import Metric
from posthoc.metrics.reference import is_statistics
from posthoc.models.open import is_model, load, takes_base
from posthoc.scoring.compare_files import ComparisonFiles
from posthoc.scoring.evaluation import MODEL_IMAGES, Name, open_images, sample_spec, scorer_for
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.panel import Panel
from posthoc.scoring.scorer import Judge, Scorer
from posthoc.scoring.stored_pictures import StoredPictures
from posthoc.tasks.model import Model
from posthoc.units import parse_count

_FEWEST_IMAGES, _MOST_IMAGES = 4, 100_000
_UNLIKE_CONDITIONS = "The models do not all take the same classes or prompts, so these scores ignore both."
Entrant = tuple[str, Model]


def compare(
    models: Sequence[Model | Name] | Mapping[str, Model | Name],
    ref: Name,
    *,
    images: int | str | None = None,
    ref_images: int | str | None = None,
    calls: int | None = None,
    base: Name | None = None,
    metric: str | Metric = "auto",
    features: str | Callable[..., Any] = "auto",
    feature_size: int | None = None,
    feature_weights: str | None = None,
    csv: Name | None = None,
    plot: Name | None = None,
    batch: int | None = None,
    device: str = "auto",
    show: bool = True,
) -> dict[str, Any]:
    """Score each model's samples on the seeds from 0 against `ref`: real images, or their statistics.

    Returns what `posthoc compare --json` prints, with the best model first in `rows`. A mapping gives the
    models names. A folder of pictures may stand for a model, and LoRAs go on `base`.
    The other arguments are that command's flags. Every rank makes the same call.
    """
    named, source = _named(models), os.fspath(ref)
    seeds = range(MODEL_IMAGES if images is None else parse_count(images))
    if not _FEWEST_IMAGES <= len(seeds) <= _MOST_IMAGES:
        raise PosthocError(f"--images is {images}, but it should be {_FEWEST_IMAGES} to {_MOST_IMAGES:,}.")
    if ref_images is not None and parse_count(ref_images) < 2:
        raise PosthocError(f"--ref-images is {ref_images}, but a score needs at least 2 images.")
    paths = [model for _, model in named if not isinstance(model, Model)]
    files = ComparisonFiles(csv, plot, [source, feature_weights, *paths])
    distributed.start(device)
    distributed.on_rank0(files.check)
    settings = {
        "metric": metric if isinstance(metric, str) else "auto",
        "feature_size": feature_size,
        "feature_weights": feature_weights,
        "reference": source if is_statistics(source) else None,
        "reference_images": ref_images,
        "final_images": len(seeds),
    }
    config = JudgeConfig.parse(settings)
    with progress.shown(show):
        entrants = _entrants(named, calls, None if base is None else os.fspath(base), device)
        _check_sizes(entrants)
        seeds = _within_folders(seeds, entrants, is_chosen=images is not None)
        config = config.replace(final_images=len(seeds))
        scorers = _scorers(entrants, source, batch)
        # The judge's precision must not depend on which model comes first.
        first = entrants[0][1].with_settings(precision="fp32")
        own_metric = None if isinstance(metric, str) else metric
        panel = Panel(config, scorers[0], first, Importer([Path.cwd()]), own_metric, features)
        notes = _prepare(panel, entrants)
        outcomes = []
        for (name, model), scorer in progress.each(zip(entrants, scorers, strict=True), "models", len(named)):
            with _about(name):
                rows = scorer.features(model, seeds, *panel.judges(final=True))
            outcomes.append(panel.outcome(rows, seeds, final=True))
        record = {
            "ref": source,
            "samples": len(seeds),
            "metric": panel.describe() | {"lower_is_better": panel.metric.lower_is_better},
            "figures": panel.describe_figures(),
            "rows": _rows(entrants, outcomes, panel.sign),
            "notes": notes,
        }
        distributed.on_rank0(lambda: files.write(record))
    return record


def _named(models: Any) -> list[tuple[str, Model | Name]]:
    if isinstance(models, Model | str | os.PathLike):
        models = [models]
    if len(models) < 2:
        raise PosthocError("a comparison takes at least 2 models. For one, there is `posthoc eval`.")
    if isinstance(models, Mapping):
        return [(str(name), model) for name, model in models.items()]
    return [
        (f"model {number}" if isinstance(model, Model) else os.fspath(model), model)
        for number, model in enumerate(models, 1)
    ]


@contextmanager
def _about(name: str) -> Iterator[None]:
    """Among several models, an error must say which one it is about."""
    try:
        yield
    except PosthocError as error:
        if str(error).startswith(f"{name} "):
            raise
        raise PosthocError(f"{name}: {error}") from error


def _entrants(
    named: Sequence[tuple[str, Model | Name]], calls: int | None, base: str | None, device: str
) -> list[Entrant]:
    """Folders of pictures are brought to the size of the first model, or else of the first folder."""
    folders = {
        name: os.fspath(one)
        for name, one in named
        if not isinstance(one, Model) and Path(one).exists() and not is_model(one)
    }
    opened = {name: _opened(name, one, calls, base, device) for name, one in named if name not in folders}
    for name, folder in folders.items():
        with _about(name):
            if opened:
                spec = sample_spec(next(iter(opened.values())))
                pictures = open_images(folder, (spec.height, spec.width), spec.frames)
            else:
                pictures = open_images(folder, "native", None)
        opened[name] = StoredPictures(pictures, distributed.choose_device(device)).as_model()
    return [(name, opened[name]) for name, _ in named]


def _within_folders(seeds: range, entrants: Sequence[Entrant], is_chosen: bool) -> range:
    """All get as many samples as the smallest folder has, since a score depends on their number."""
    for name, model in entrants:
        if isinstance(model.task, StoredPictures):
            count, needed = len(model.task.pictures), len(seeds) if is_chosen else _FEWEST_IMAGES
            if count < needed:
                raise PosthocError(f"{name} holds {count:,} pictures, and {needed:,} are to be scored.")
            seeds = seeds[:count]
    return seeds


def _opened(name: str, model: Model | Name, calls: int | None, base: str | None, device: str) -> Model:
    with _about(name):
        if isinstance(model, Model):
            opened = model
        else:
            opened = load(model, base=base if takes_base(model) else None, device=device)
        if calls is None or opened.calls <= calls:
            return opened
        if isinstance(model, Model):
            raise PosthocError(f"a sample costs {opened.calls} calls, and the limit is {calls}.")
        return load(model, calls=calls, device=device)


def _check_sizes(entrants: Sequence[Entrant]) -> None:
    """The real images are brought to the samples' size, so scores at two sizes measure different things."""
    first_of_size: dict[str, str] = {}
    for name, model in entrants:
        with _about(name):
            spec = sample_spec(model)
        kind = f"clips of {spec.frames} frames" if spec.frames else "images"
        first_of_size.setdefault(f"{spec.height}x{spec.width} {kind}", name)
    if len(first_of_size) > 1:
        found = ", and ".join(f"{name} makes {size}" for size, name in first_of_size.items())
        raise PosthocError(
            f"{found}. Scores at different sizes cannot be compared. Sample each model to a folder, "
            "and score the folders with `posthoc eval --resolution`."
        )


def _condition_kind(model: Model) -> object:
    task = model.task
    return task.source_shape, "prompts" if task.takes_prompts else (task.spec.classes, task.spec.label_dim)


def _scorers(entrants: Sequence[Entrant], source: str, batch: int | None) -> list[Scorer]:
    """Models of one kind of condition share the real images, and so get the same prompts."""
    scorers: list[Scorer] = []
    first_of_kind: dict[object, Scorer] = {}
    for name, model in entrants:
        kind = _condition_kind(model)
        if kind not in first_of_kind:
            first_of_kind[kind] = scorer_for(model, source, batch)
        scorers.append(Scorer(model, first_of_kind[kind].data or first_of_kind[kind].real, batch))
        with _about(name):
            scorers[-1].condition([0])
    return scorers


def _prepare(panel: Panel, entrants: Sequence[Entrant]) -> list[str]:
    """Make the panel fair to all the models, and return what a reader should keep in mind."""
    if panel.by_loss:
        raise PosthocError("the losses of different runs cannot be compared. Choose a metric of samples.")
    unlike = len({_condition_kind(model) for _, model in entrants}) > 1
    if unlike:
        # A conditional score is stricter than an unconditional one.
        panel.judge = _blind(panel.judge)
        panel.second = panel.second and _blind(panel.second)
    panel.check()
    notes = panel.cautions()
    if unlike:
        notes.append(_UNLIKE_CONDITIONS)
    elif panel.scorer.condition_key and panel.judge.reference.condition is None:
        notes.append("The real images lack the models' classes or captions, so agreement is not measured.")
    return notes


def _blind(judge: Judge) -> Judge:
    return replace(judge, reference=replace(judge.reference, condition=None), thumbnails=None)


def _rows(entrants: Sequence[Entrant], outcomes: Sequence[Outcome], sign: int) -> list[dict[str, Any]]:
    """An outcome's estimate is lower where better; `sign` gives the metric's own value back."""
    ranked = sorted(zip(entrants, outcomes, strict=True), key=lambda pair: pair[1].value)
    best, rows = ranked[0][1], []
    for (name, model), outcome in ranked:
        gap = outcome.score - best.score
        row = {
            "model": name,
            "calls": model.calls,
            "score": sign * outcome.score.value,
            "margin": outcome.score.margin,
            "gap": gap.value,
            "gap_margin": gap.margin,
            "tie": outcome is not best and gap.value <= (gap.margin or 0),
        }
        for figure, estimate in outcome.figures.items():
            row |= {figure: estimate.value, f"{figure}_margin": estimate.margin}
        rows.append(row | {"origin": model.origin, "sample": model.settings.model_dump(mode="json")})
    return rows

"""`posthoc.evaluate`: stored images, or a model's samples as they are made, against real ones."""

import os
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

from posthoc import distributed, progress
from posthoc.config.scoring import find_features
from posthoc.config.targets import Importer
from posthoc.data.config import DataConfig
from posthoc.data.sets.rates import differ
from posthoc.data.sets.views import for_scoring
from posthoc.data.sources import Data, open_data
from posthoc.data.types import Dataset, DataSpec
from posthoc.errors import PosthocError, warn
from posthoc.limits import MAX_CLIP_FRAMES, MAX_HELD, check_count
from posthoc.metrics import evaluation
from posthoc.metrics.condition import condition_key
from posthoc.metrics.features.default import judge_for
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.metric import Samples
from posthoc.metrics.reference import features_of, is_statistics, reference_of, shuffled, stored_reference
from posthoc.metrics.statistics import check_statistics_path, save_statistics
from posthoc.models.open import is_model, load, open_run
from posthoc.models.run import is_run
from posthoc.scoring.colours import PUBLISHED_CLIPS, colours_of_files, colours_of_model
from posthoc.scoring.scorer import Judge, Scorer
from posthoc.tasks.base import Task
from posthoc.tasks.capabilities import FollowsClips, HasOwnFiles, LeadsClips
from posthoc.tasks.model import Model
from posthoc.tasks.pictures import picture_task
from posthoc.units import parse_count

MODEL_IMAGES = 1000
_IMAGES_AT_ONCE = 128
Name = str | os.PathLike[str]


def evaluate(
    model: Model | Name,
    ref: Name,
    *,
    images: int | str | None = None,
    ref_images: int | str | None = None,
    sources: Name | None = None,
    features: str | Callable[..., Any] = "auto",
    feature_size: int | None = None,
    feature_weights: str | None = None,
    resolution: Any = None,
    frames: int | None = None,
    save_stats: Name | None = None,
    batch: int | None = None,
    device: str = "auto",
    show: bool = True,
) -> dict[str, Any]:
    """Score a model, or a folder or zip of images, against `ref`: real images, or a file of their statistics.

    Returns what `posthoc eval --json` prints. A model draws `images` samples, 1,000 by default, on the seeds
    from 0. `ref` may also be a run, for its data. The other arguments are that command's flags. Every rank
    makes the same call.
    """
    count, ref_count = _at_least_two(images, "images"), _at_least_two(ref_images, "ref-images")
    check_count("--images", count, MAX_HELD)
    check_count("--frames", frames, MAX_CLIP_FRAMES)
    place, source = distributed.start(device), os.fspath(ref)
    if not isinstance(model, Model) and is_model(model):
        model = load(model, device=device)
    if sources and not (isinstance(model, Model) and model.task.source_shape):
        raise PosthocError("--sources is for a model that draws from a given picture.")
    if save_stats:
        check_statistics_path(
            Path(save_stats), [source, feature_weights, None if isinstance(model, Model) else model]
        )
    place = model.task.device if isinstance(model, Model) else place
    choice = FeatureChoice(
        find_features(features, Importer([Path.cwd()])), feature_size, feature_weights, place
    )
    real_clips = ref_count or PUBLISHED_CLIPS
    with progress.shown(show):
        if not isinstance(model, Model):
            stored = open_images(os.fspath(model), resolution or "native", frames, labels=True)
            judge, samples, real = _of_images(stored, source, choice, count, ref_count, batch)
            classes = stored.spec.classes
            _check_rates(stored.spec.fps, real)
            colours = colours_of_files(stored, real, count or PUBLISHED_CLIPS, real_clips)
        elif resolution:
            raise PosthocError("--resolution is for images; a model has its own.")
        else:
            model = model if frames is None else _lasting(model, frames)
            scorer = scorer_for(model, source, batch, sources)
            judge = scorer.judge(choice, source if is_statistics(source) else None, ref_count)
            _check_rates(model.task.spec.fps, scorer.real)
            seeds, classes = range(count or MODEL_IMAGES), ()
            samples = scorer.samples(scorer.features(model, seeds, judge), seeds, judge)
            colours = colours_of_model(model, scorer, len(seeds), real_clips)
        scores = evaluation.evaluate(samples, judge.reference, judge.extractor, classes)
    if save_stats:
        distributed.on_rank0(lambda: save_statistics(judge.reference, Path(save_stats)))
    return scores | {"colour_similarity": colours}


def _lasting(model: Model, frames: int) -> Model:
    """The same networks, with samples of `frames` frames."""
    if not isinstance(model.task, LeadsClips | FollowsClips):
        raise PosthocError("--frames is for stored clips, and for models that make clips of any length.")
    if frames < 1:
        raise PosthocError(f"frames is {frames}, but it should be at least 1.")
    task = copy(model.task)
    task.spec = task.spec.replace(frames=frames)
    return replace(model, task=task)


def _check_rates(fps: float | None, real: Dataset | None) -> None:
    if fps and real and real.spec.fps and differ(fps, real.spec.fps):
        warn(
            f"the samples run at {fps:.4g} frames a second and the real clips at {real.spec.fps:.4g}, but "
            "motion is compared frame by frame. `posthoc data pack` with data.frame_spacing thins videos."
        )


def _at_least_two(text: int | str | None, flag: str) -> int | None:
    if text is not None and parse_count(text) < 2:
        raise PosthocError(f"--{flag} is {text}, but a score needs at least 2 images.")
    return None if text is None else parse_count(text)


def open_images(name: str, resolution: Any, frames: int | None, labels: bool = False) -> Dataset:
    values = {"path": name, "resolution": resolution, "frames": frames, "labels": labels}
    try:
        return for_scoring(open_data(DataConfig.parse(values), adjustable=False).reference)
    except PosthocError:
        if not labels:
            raise
    # Labels that training would refuse cost only the conditional scores.
    return open_images(name, resolution, frames)


def sample_spec(model: Model) -> DataSpec:
    """Only a sample tells the size of the pictures that a model of latents or tokens makes."""
    if model.last.task.source_shape and model.last.task.spec.kind == "pixels":
        return model.last.task.spec.replace(frames=model.task.spec.frames)
    return spec_of(model.sample([0], prompt="" if model.task.takes_prompts else None).shape[1:])


def reading_options(task: Task, spec: DataSpec) -> dict[str, Any]:
    """The `data:` keys that give real pictures the shape of the samples, `spec`."""
    reader = picture_task(task)
    if isinstance(reader, HasOwnFiles):
        return reader.reference_options()
    return {"resolution": (spec.height, spec.width), "channels": spec.channels}


def _check_pairs(model: Model, ref: str, sources: Name | None) -> None:
    if is_statistics(ref):
        raise PosthocError(
            f"this model draws from a given picture, and {ref} holds only statistics. "
            "Give real pictures or its run as --ref."
        )
    reads_own = isinstance(picture_task(model.task), HasOwnFiles)
    if reads_own and model.then:
        raise PosthocError("there are real pairs only for each stage of this chain. Score them one by one.")
    if sources and (reads_own or is_run(Path(ref))):
        raise PosthocError(f"{ref} has sources of its own. Leave out --sources.")


def _real_pairs(model: Model, ref: str, sources: Name | None) -> Data:
    """Without `sources`, the real pictures are shrunk."""
    task, spec = model.task, sample_spec(model)
    assert task.source_shape
    channels, *size = task.source_shape
    values: dict[str, Any] = {
        "path": ref,
        "frames": spec.frames,
        "labels": bool(task.spec.label_width),
        "memory": 0,
    }
    if sources:
        values["source"] = {"path": os.fspath(sources), "resolution": size, "channels": channels}
    elif not isinstance(picture_task(task), HasOwnFiles) and size[0] < spec.height:
        values["source"] = {"resolution": size}
    return open_data(DataConfig.parse(values | reading_options(task, spec)), adjustable=False)


def _data_of_run(run: str, samples: DataSpec) -> Data:
    data = open_run(run, device="cpu").data()
    ours, theirs = (
        (one.kind, one.channels, one.frames, one.height, one.width) for one in (samples, data.spec)
    )
    if ours != theirs:
        raise PosthocError(f"the data of {run} is not of the samples' size. Give --ref IMAGES.")
    return data


def scorer_for(model: Model, source: str, batch: int | None = None, sources: Name | None = None) -> Scorer:
    """For real images, which are brought to the samples' size, a run's data, or a file of statistics."""
    if model.task.source_shape:
        _check_pairs(model, source, sources)
    if is_statistics(source):
        return Scorer(model, None, batch)
    task, spec = model.task, sample_spec(model)
    if is_run(Path(source)):
        return Scorer(model, _data_of_run(source, spec), batch)
    if task.source_shape:
        return Scorer(model, _real_pairs(model, source, sources), batch)
    labels = bool(task.spec.label_width) and not task.takes_prompts
    return Scorer(model, open_images(source, (spec.height, spec.width), spec.frames, labels), batch)


def _of_images(
    images: Dataset,
    source: str,
    choice: FeatureChoice,
    count: int | None,
    ref_count: int | None,
    batch: int | None,
) -> tuple[Judge, Samples, Dataset | None]:
    probe, real = images.load([0]), None
    key = condition_key(probe)
    if is_statistics(source):
        extractor, reference = stored_reference(source, choice, probe["image"])
    else:
        spec = spec_of(probe["image"].shape[1:])
        if is_run(Path(source)):
            real = for_scoring(_data_of_run(source, spec).reference)
        else:
            real = open_images(source, (spec.height, spec.width), spec.frames, key == "label")
        extractor = judge_for(real.spec, choice)
        reference = reference_of(real, extractor, ref_count, condition=key)
    items = shuffled(len(images))[:count]
    judge = Judge(extractor, reference)
    if real is not None:
        judge = judge.with_originals(real)
    rows, condition = features_of(images, items, judge, key, "samples", batch or _IMAGES_AT_ONCE)
    features = rows[:, : len(reference.moments.mean)]
    return judge, Samples(features, condition, looks=judge.looks(rows)), real

"""A diffusers pipeline, as a model like any other."""

from dataclasses import replace
from typing import Any

from posthoc.ema.snapshots import RESULT_FORMAT
from posthoc.families.importing import Format, Source
from posthoc.families.pipelines.diffusers import RECORD, RECORD_FORMAT, RECORD_VERSION
from posthoc.families.pipelines.files import INDEX, PipelineFiles
from posthoc.families.pipelines.opening import is_single_file
from posthoc.families.pipelines.task import PipelineTask
from posthoc.storage.text import check_format, config_in
from posthoc.tasks.model import Model


def _record(source: Source) -> dict[str, Any]:
    """One of our exports brings its sampler settings and scores along."""
    if source.path.is_file() or not (path := PipelineFiles(source.name).folder / RECORD).is_file():
        return {}
    record = config_in(path.parent, RECORD)
    if record.get("format") == RESULT_FORMAT:  # An average of checkpoints has a file of the same name.
        return {}
    check_format(record, RECORD_FORMAT, RECORD_VERSION, path)
    return record


def _open(source: Source) -> Model:
    record = _record(source)
    size = dict(zip(("height", "width"), record.get("size", ()), strict=False))
    blueprint = {
        "task": "pipeline",
        "model": {"base": source.name},
        "data": {"channels": 3, "height": 1, "width": 1},  # The task finds the size.
        "facts": {},
        "sample": size | record.get("sample", {}),
    }
    model = source.build(blueprint)
    return replace(
        model,
        blueprint=model.blueprint | {"data": model.task.spec.model_dump(mode="json")},
        origin=record.get("origin", {}),
        precision=record.get("precision", "fp32"),
    )


def in_usual_precision(model: Model, source: Source) -> Model:
    """A pipeline computes in what is quickest where it was placed, unless it is an export, which says."""
    if not (isinstance(model.task, PipelineTask) and PIPELINE.recognises(source)) or _record(source):
        return model
    return replace(model, precision=model.task.drawer.usual_precision())


PIPELINE = Format(
    "a diffusers pipeline",
    lambda source: (source.path / INDEX).is_file() or is_single_file(source.path),
    _open,
)

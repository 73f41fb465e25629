"""A diffusers pipeline, as a model like any other."""

from dataclasses import replace
from typing import Any

from posthoc.errors import PosthocError
from posthoc.families.importing import Format, Source
from posthoc.families.pipelines.diffusers import RECORD, RECORD_FORMAT, RECORD_VERSION
from posthoc.families.pipelines.pipeline import INDEX, Pipeline
from posthoc.storage.text import check_format, read_json
from posthoc.tasks.model import Model


def _open(source: Source) -> Model:
    """One of our exports brings its sampler settings and scores along."""
    name = source.name
    pipeline = Pipeline(name)
    if not (shape := pipeline.image_shape()):
        raise PosthocError(f"{name} does not say what size it draws: its network has no sample_size.")
    record: dict[str, Any] = {}
    if (path := pipeline.folder / RECORD).is_file():
        check_format(record := read_json(path), RECORD_FORMAT, RECORD_VERSION, path)
    height, width = record.get("size", shape[1:])
    data = {"channels": shape[0], "height": height, "width": width, "captioned": pipeline.takes_text}
    blueprint = {
        "task": "finetune",
        "model": {"base": name},
        "data": data,
        "sample": record.get("sample", {}),
    }
    return replace(source.build(blueprint), origin=record.get("origin", {}))


PIPELINE = Format("a diffusers pipeline", lambda source: (source.path / INDEX).is_file(), _open)

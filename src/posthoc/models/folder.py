"""Our own model folder, which `Model.save` writes."""

from dataclasses import replace

from posthoc.config.blueprint import Blueprint
from posthoc.families.importing import Format, Source
from posthoc.models.local_paths import with_paths
from posthoc.storage.text import check_format, read_json
from posthoc.tasks.model import Model
from posthoc.tasks.model_folder import MODEL_FORMAT, MODEL_VERSION, is_model_folder, weights_file
from posthoc.tasks.weights import load_weights
from posthoc.weights.tensors import read_tensors


def _recognises(source: Source) -> bool:
    # Another library's folder is claimed too, so that the message names what is wrong with it.
    has_both = all((source.path / name).is_file() for name in ("config.json", "model.safetensors"))
    return has_both or is_model_folder(source.path)


def open_folder(source: Source) -> Model:
    folder = source.path
    stored = read_json(folder / "config.json")
    check_format(stored, MODEL_FORMAT, MODEL_VERSION, folder / "config.json")
    stored = with_paths(stored, folder)
    model = source.build({key: stored[key] for key in Blueprint.model_fields if key in stored}, folder)
    for name in model.task.sampled_names:
        if own := model.task.own_state(name):
            path = folder / weights_file(model.task, name)
            load_weights(model.task.networks[name], read_tensors(path), path, own)
    guide = open_folder(replace(source, path=folder / "guide")) if stored.get("has_guide") else None
    model = replace(model, origin=stored.get("origin", {}), guide=guide)
    if stored.get("has_then"):
        return model.followed_by(open_folder(replace(source, path=folder / "then")))
    return model


FOLDER = Format("a model folder (with config.json)", _recognises, open_folder)

"""The folder that stores a model: its weights, its `config.json`, and its guide and later stages."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from posthoc.storage.atomic import write_json
from posthoc.storage.replacing import replacing
from posthoc.storage.text import config_in
from posthoc.tasks.base import Task
from posthoc.weights.tensors import write_tensors

if TYPE_CHECKING:
    from posthoc.tasks.model import Model

MODEL_FORMAT, MODEL_VERSION = "posthoc-model", 4
_SETTINGS_OF_VERSION_4 = ("fitted", "contrast", "inner_guidance")


def weights_file(task: Task, network: str) -> str:
    return "model.safetensors" if network == task.sampled_names[0] else f"{network}.safetensors"


def is_model_folder(folder: Path) -> bool:
    return config_in(folder).get("format") == MODEL_FORMAT


def _version(model: "Model") -> int:
    """The oldest that can hold this model, so that older releases open all that they can."""
    if model.settings.model_dump().keys() & _SETTINGS_OF_VERSION_4:
        return 4
    return 3 if model.then else 2


def write_model(model: "Model", folder: str | os.PathLike[str]) -> None:
    with replacing(folder, is_model_folder, flag="folder") as partial:
        for name in model.task.sampled_names:
            if state := model.task.own_state(name):
                write_tensors(partial / weights_file(model.task, name), state)
        if model.guide:
            model.guide.save(partial / "guide")
        if model.then:
            model.then.save(partial / "then")
        description = {
            "format": MODEL_FORMAT,
            "version": _version(model),
            **model.blueprint,
            "sample": model.settings.model_dump(mode="json"),
            "precision": model.precision,
            "origin": model.origin,
            "has_guide": model.guide is not None,
            **({"has_then": True} if model.then else {}),
        }
        write_json(partial / "config.json", description)

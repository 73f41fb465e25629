"""An adapter with its base, or the winner of a sweep of adapters, as a model like any other."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError
from posthoc.families.importing import Format, Source
from posthoc.families.pipelines.adapters.files import adapter_files, is_adapter
from posthoc.storage.text import config_in
from posthoc.tasks.model import Model
from posthoc.tasks.model_folder import is_model_folder
from posthoc.weights.adapters import ADAPTER_CONFIG

_RECORD = "sweep.json"


def _adapter_in(path: Path) -> Path:
    """In a sweep's folder, its winner."""
    if path.is_dir() and (best := config_in(path, _RECORD).get("best")):
        return path / Path(str(best)).name
    return path


def _recognises(source: Source) -> bool:
    path = _adapter_in(source.path)
    if path.is_dir() and (is_model_folder(path) or not any(path.glob("*.safetensors"))):
        return False
    return (path.is_dir() or path.suffix in (".safetensors", ".bin")) and is_adapter(path)


def _sweep_of(adapter: Path) -> dict[str, Any]:
    """The record of the sweep that it won, which tells how it was drawn."""
    record = config_in(adapter.parent, _RECORD)
    return record if record.get("best") == adapter.name else {}


def _open(source: Source) -> Model:
    adapter = _adapter_in(source.path)
    record, given = _sweep_of(adapter), source.companions.base
    base = given or record.get("base") or config_in(adapter, ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise PosthocError(f"{source.name} is an adapter. Name the pipeline that it goes on with --base.")
    settings = {"scheduler": "own"} | dict(record.get("sample") or {})
    precision = settings.pop("precision", "fp32")
    if prompts := record.get("prompts"):
        settings["prompts"] = prompts
    blueprint = {
        "task": "adapter",
        "model": {"base": base, "adapter": str(adapter.absolute())},
        "data": {"channels": 3, "height": 1, "width": 1},  # The task finds the size.
        "facts": {},
        "sample": settings,
    }
    model = source.build(blueprint)
    trigger = adapter_files(adapter)[0].trigger
    return replace(
        model,
        blueprint=model.blueprint | {"data": model.task.spec.model_dump(mode="json")},
        origin={"trigger": trigger} if trigger else {},
        precision=precision,
    )


ADAPTER = Format("a LoRA with its --base", _recognises, _open)

"""An adapter with its base, or the winner of a sweep of adapters, as a model like any other."""

from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from posthoc.errors import PosthocError
from posthoc.families.importing import Format, Source
from posthoc.families.pipelines.adapters.files import is_adapter, one_adapter
from posthoc.families.pipelines.files import INDEX
from posthoc.families.pipelines.stock import scheduler_for_adapters
from posthoc.families.pipelines.task import PipelineTask
from posthoc.storage.text import config_in
from posthoc.tasks.model import Model
from posthoc.tasks.model_folder import is_model_folder

_RECORD = "sweep.json"


def _adapter_in(path: Path) -> Path:
    """In a sweep's folder, its winner."""
    if path.is_dir() and (best := config_in(path, _RECORD).get("best")):
        return path / Path(str(best)).name
    return path


def _recognises(source: Source) -> bool:
    path = _adapter_in(source.path)
    if not path.is_dir():
        return path.suffix in (".safetensors", ".bin") and is_adapter(path)
    # A pipeline's repository may come with a LoRA, as SDXL's does.
    is_whole = is_model_folder(path) or (path / INDEX).is_file()
    return not is_whole and any(path.glob("*.safetensors")) and is_adapter(path)


def _sweep_of(adapter: Path) -> dict[str, Any]:
    """The record of the sweep that it won, which tells how it was drawn."""
    record = config_in(adapter.parent, _RECORD)
    return record if record.get("best") == adapter.name else {}


def _open(source: Source) -> Model:
    adapter = _adapter_in(source.path)
    files, record = one_adapter(adapter), _sweep_of(adapter)
    swept_on = record.get("base") or record.get("facts", {}).get("Base")  # A sweep by loss has the second.
    base = source.companions.base or swept_on or files[0].settings.get("base_model_name_or_path")
    if not isinstance(base, str) or not base:
        raise PosthocError(f"{source.name} is an adapter. Name the pipeline that it goes on with --base.")
    settings: dict[str, Any] = dict(record.get("sample") or {})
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
    if not settings.keys() & {"scheduler", "fitted"}:
        pipe = cast(PipelineTask, model.task).drawer.pipe
        model = model.with_settings(scheduler=scheduler_for_adapters(pipe))
    return replace(
        model,
        blueprint=model.blueprint | {"data": model.task.spec.model_dump(mode="json")},
        origin={"trigger": files[0].trigger} if files[0].trigger else {},
        precision=precision,
    )


ADAPTER = Format("a LoRA with its --base", _recognises, _open)

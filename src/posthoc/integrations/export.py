"""Writing a model in a form that other tools load, with its card."""

import json
from pathlib import Path

from posthoc.errors import PosthocError
from posthoc.integrations.model_card import model_card
from posthoc.storage.atomic import atomic_path, write_text
from posthoc.storage.tensors import write_tensors
from posthoc.tasks.model import Model


def export(model: Model, form: str, out: Path) -> Path:
    """Write the folder `out`, or the one file if that ends in .safetensors. Returns where the card is."""
    if out.suffix == ".safetensors":
        about = {"origin": model.origin, "sample": model.settings.model_dump(mode="json")}
        write_tensors(out, model.task.main.state_dict(), {"format": "pt", "posthoc": json.dumps(about)})
        usage = f"from safetensors.torch import load_file\n\nweights = load_file({out.name!r})"
        write_text(out.with_suffix(".md"), model_card(model, out.stem, usage, {}, []))
        return out.with_suffix(".md")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise PosthocError(f"{out} exists already. Choose a new or empty folder.")
    with atomic_path(out) as partial:
        model.save(partial)
        usage = f"import posthoc\n\nmodel = posthoc.load({out.name!r})\nimages = model.sample(range(16))"
        write_text(partial / "README.md", model_card(model, out.name, usage, {}, []))
    return out / "README.md"

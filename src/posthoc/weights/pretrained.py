"""The one way to load a part that transformers or diffusers saved."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from posthoc.errors import PosthocError, first_line
from posthoc.storage.remote import file_of
from posthoc.weights.guard import check_folder

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Source = str | os.PathLike[str]
MODEL_FILES = (
    "*.json",
    "*.txt",
    "*.jinja",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "*.codes",
    "model*.safetensors",
    "pytorch_model*.bin",
)
"""What a transformers model and its tokenizer need of a Hub repository."""


@contextmanager
def quiet(library: ModuleType) -> Iterator[None]:
    """Keeps a library's own progress bars and advice out of ours. What matters is checked here."""
    logging = library.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_part(library: ModuleType, kind: str, source: Source, what: str, **options: Any) -> Any:
    """`library.<kind>.from_pretrained(source, **options)`. Messages call it `what`, as in "the VAE in X"."""
    check_folder(Path(source, options.get("subfolder") or ""))
    if kind.startswith("Auto") and library.__name__ == "transformers":
        # Left unset, the library asks at the terminal whether to run the folder's code.
        options["trust_remote_code"] = False
    try:
        with quiet(library):
            return getattr(library, kind).from_pretrained(source, **options)
    except Exception as error:  # Damaged files raise the errors of several libraries.
        raise PosthocError(f"cannot load {what}: {first_line(error)}") from error


def load_network(
    library: ModuleType,
    kind: str,
    source: Source,
    what: str,
    *,
    unused: str | None = None,
    dtype: "torch.dtype | None" = None,
    **options: Any,
) -> Any:
    """A network in evaluation mode and `dtype`, by default float32, on the CPU, with no weight left random.

    Only tensors with `unused` in their names may be missing.
    """
    if library.__name__ == "transformers":
        options["dtype"] = dtype or "float32"
    elif dtype:
        options["torch_dtype"] = dtype
    network, report = load_part(library, kind, source, what, output_loading_info=True, **options)
    if missing := [key for key in report["missing_keys"] if not (unused and unused in key)]:
        raise PosthocError(f"{what} lacks {len(missing)} tensors, such as '{min(missing)}'.")
    return network.eval() if dtype else network.float().eval()


def pretrained_tensors(source: str) -> dict[str, "Tensor"]:
    """The safetensors of a folder or of a Hub repository, for a forward pass of our own."""
    from posthoc.weights.tensors import read_tensors

    index = Path(source) / "model.safetensors.index.json"
    return read_tensors(index if index.is_file() else file_of(source, "model.safetensors"))

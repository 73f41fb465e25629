"""Any diffusers pipeline, opened by diffusers' own loaders in its stored precision, with nothing executed."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from posthoc.errors import PosthocError, first_line
from posthoc.families.pipelines.files import INDEX, PipelineFiles, is_pipeline, library
from posthoc.storage.hashing import digest
from posthoc.storage.remote import localise
from posthoc.storage.stamps import stamp
from posthoc.weights.files import open_weight_file
from posthoc.weights.guard import check_folder
from posthoc.weights.pretrained import load_part, quiet

DENOISERS = ("unet", "transformer", "transformer_2")
"""The parts that a pipeline calls at each step."""
_SINGLE_SUFFIXES = (".safetensors", ".ckpt")
_ORIGINAL_NAMES = (
    *("model.diffusion_model.", "double_blocks.", "joint_blocks.", "head.modulation"),
    *("cap_embedder.", "txt_norm.", "txt_in.text_norm."),  # Z-Image and Qwen-Image
)
"""How tensors' names begin in the single files that diffusers reads."""
_OTHER_PARTS = ("first_stage_model.", "cond_stage_model.", "conditioner.", "text_encoders.")


@dataclass(frozen=True)
class Opened:
    pipe: Any
    """diffusers' own object, on the CPU."""
    files: PipelineFiles
    """For a single file, those that gave its configs."""
    dtype: torch.dtype
    """That of the stored denoiser."""
    single_file: Path | None = None

    @property
    def identity(self) -> str:
        return digest(self.files.identity, self.single_file and stamp(self.single_file))


def is_single_file(path: Path) -> bool:
    """Whether this is a whole model in one file, as ComfyUI and the like keep them."""
    if path.suffix not in _SINGLE_SUFFIXES or not path.is_file():
        return False
    try:
        names = open_weight_file(path).entries
    except PosthocError:
        return False
    is_adapter = any(".lora" in name or ".lokr" in name for name in names)
    return not is_adapter and any(name.startswith(_ORIGINAL_NAMES) for name in names)


def opens_as_pipeline(name: str) -> bool:
    """Whether `open_pipeline` takes this name. Of a pipeline on the Hub, only the index is fetched."""
    if not name.endswith(_SINGLE_SUFFIXES):
        return is_pipeline(name)
    try:
        return is_single_file(localise(name))
    except PosthocError:
        return False


def open_pipeline(name: str, revision: str | None = None) -> Opened:
    """A folder, a name on the Hub, or a single file."""
    if name.endswith(_SINGLE_SUFFIXES) and (path := localise(name)).is_file():
        return _open_single(path)
    files = PipelineFiles(name, revision)
    _checked_class(files)
    dtype = _stored_dtype(files.weight_files(_denoiser_of(files)))
    return Opened(_from_folder(files, dtype, {}), files, dtype)


def _denoiser_of(files: PipelineFiles) -> str:
    if found := [part for part in DENOISERS if part in files.parts]:
        return found[0]
    raise PosthocError(f"{files.name} is a {files.kind}, which has no unet or transformer to denoise with.")


def _checked_class(files: PipelineFiles) -> Any:
    """The pipeline's class, once it is clear that loading it runs no code of the folder's."""
    diffusers = library("diffusers")
    check_folder(files.folder)
    for part in files.parts:
        code = files.folder / part / f"{files.index[part][0]}.py"
        if code.exists():
            raise PosthocError(
                f"diffusers would run {code}. posthoc runs no code of a stored model: remove it."
            )
    kind = getattr(diffusers, files.kind, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.DiffusionPipeline)):
        raise PosthocError(
            f"{files.name} is a {files.kind}, which diffusers {diffusers.__version__} does not have. "
            "Upgrade diffusers."
        )
    # DDIMPipeline is DDPMPipeline with an argument that other schedulers refuse.
    return diffusers.DDPMPipeline if files.kind == "DDIMPipeline" else kind


def _stored_dtype(weights: Sequence[Path]) -> torch.dtype:
    """That of most of the numbers. Types of 8 bits are only for storage, and compute in bfloat16."""
    sizes: Counter[str] = Counter()
    for file in weights:
        for name, entry in open_weight_file(file).entries.items():
            if not name.startswith(_OTHER_PARTS):
                sizes[entry.dtype] += entry.nbytes
    stored = max(sizes, key=sizes.__getitem__, default="float32")
    return getattr(torch, stored) if stored in ("float32", "float16") else torch.bfloat16


@contextmanager
def _loading(name: object) -> Iterator[None]:
    try:
        with (
            quiet(library("diffusers")),
            quiet(library("transformers")),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    except PosthocError:
        raise
    except Exception as error:  # Damaged files raise the errors of several libraries.
        raise PosthocError(f"diffusers cannot load {name}: {first_line(error)}") from error


def _from_folder(files: PipelineFiles, dtype: torch.dtype, given: dict[str, Any]) -> Any:
    kind, parts = _checked_class(files), dict(given)
    weighted = [part for part in files.parts if (files.place(part) / "config.json").is_file()]
    weighted = [part for part in weighted if part != "scheduler" and part not in given]
    files.fetch(*weighted)
    for part in [part for part in files.parts if part not in given]:
        source, part_kind = files.index[part]
        if source in ("diffusers", "transformers") and part in weighted and files.weight_files(part):
            # Loaded alone, a part is refused if any tensor is missing. The pipeline's loader would only warn.
            parts[part] = files.network(part, dtype)
        elif source == "transformers" and part_kind.startswith("Auto"):
            parts[part] = load_part(
                library(source), part_kind, files.place(part), f"the {part} of {files.name}"
            )
    variant = next(filter(None, (files.variant(part) for part in weighted if part not in parts)), None)

    # A part that the pipeline was saved without, as SD3 often is without T5, must be named as absent.
    parts |= {part: None for part, entry in files.index.items() if entry == [None, None]}

    # diffusers is given the index as it was checked, in which an export names no code.
    index = files.index | {"_class_name": kind.__name__}
    loader: Any = type(kind.__name__, (kind,), {"load_config": classmethod(lambda *_, **__: dict(index))})
    with _loading(files.name):
        pipe = loader.from_pretrained(files.folder, torch_dtype=dtype, variant=variant, **parts)
    pipe.__class__ = kind
    if files.kind == "DDIMPipeline":
        pipe.scheduler = library("diffusers").DDIMScheduler.from_config(pipe.scheduler.config)
    return pipe


def _open_single(path: Path) -> Opened:
    """Such a file has no configs. They come from its folder, or else from the model that diffusers names."""
    if not is_single_file(path):
        open_weight_file(path)
        raise PosthocError(f"{path} holds no whole diffusion model. A LoRA goes on one, given as --base.")
    files = PipelineFiles(str(path.parent)) if (path.parent / INDEX).is_file() else _usual_configs(path)
    kind, dtype = _checked_class(files), _stored_dtype([path])
    options = {"config": str(files.folder), "torch_dtype": dtype}
    with _loading(path):
        try:
            pipe = kind.from_single_file(str(path), **options)
        except (AttributeError, OSError, _single_files().SingleFileComponentError):
            # The file has the denoiser alone, as is usual for Flux and Wan.
            part = _denoiser_of(files)
            network = getattr(library("diffusers"), files.parts[part])
            pipe = _from_folder(
                files, dtype, {part: network.from_single_file(str(path), subfolder=part, **options)}
            )
    for part, module in pipe.components.items():
        if isinstance(module, torch.nn.Module) and any(tensor.is_meta for tensor in module.parameters()):
            raise PosthocError(f"{path} lacks tensors of the {part} that {files.name} describes.")
    return Opened(pipe, files, dtype, path)


def _single_files() -> Any:
    return import_module("diffusers.loaders.single_file_utils")


def _usual_configs(path: Path) -> PipelineFiles:
    with _loading(path):
        usual = _single_files().fetch_diffusers_config(_single_files().load_single_file_checkpoint(str(path)))
    name = usual["pretrained_model_name_or_path"]
    if any(key.endswith("txt_norm.weight") for key in open_weight_file(path).entries):
        name = "Qwen/Qwen-Image"  # diffusers takes what it does not know for Stable Diffusion 1.
    try:
        return PipelineFiles(name)
    except PosthocError as error:
        raise PosthocError(
            f"{path} has no configs, and diffusers takes them from {name}. Or put the file in a folder with "
            f"its pipeline's {INDEX} and configs. The cause: {error}"
        ) from error

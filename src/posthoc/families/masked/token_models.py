"""Telling which foreign tokenizer, masked model or adapter a path holds, and opening it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from posthoc.errors import PosthocError
from posthoc.families.importing import Format, Source
from posthoc.families.masked import muse, vqgan
from posthoc.families.masked.style import facts_of, text_model
from posthoc.families.masked.task import Masked
from posthoc.families.masked.tokenizer import autoencoder_of, tokenizer_hash
from posthoc.families.masked.vqgan import Imported, Tensors
from posthoc.tasks.model import Model
from posthoc.tasks.weights import load_weights
from posthoc.weights.files import open_weight_file
from posthoc.weights.tensors import read_tensors

_FOLDER_FILES = ("nnet_ema.pth", "nnet.pth", "adapter.pth")
_SUFFIXES = (".ckpt", ".pth", ".pt", ".safetensors", ".bin")
_IDENTIFYING_TENSORS = {vqgan.CODEBOOK, muse.TOKEN_TABLE, muse.ADAPTER_DOWN}


def _checkpoint(source: Source) -> Path:
    """The file itself, or the one that counts in a checkpoint's folder."""
    names = _FOLDER_FILES[::-1] if source.companions.base else _FOLDER_FILES
    return next((source.path / name for name in names if (source.path / name).is_file()), source.path)


def _is_checkpoint(source: Source) -> bool:
    path = _checkpoint(source)
    if not path.is_file() or path.suffix not in _SUFFIXES:
        return False
    return any(
        name.removeprefix("module.") in _IDENTIFYING_TENSORS for name in open_weight_file(path).entries
    )


@contextmanager
def _importing(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise PosthocError(f"{path} lacks the tensor {error}.") from None
    except PosthocError:
        raise
    except (IndexError, ValueError, RuntimeError) as error:
        raise PosthocError(f"the tensors of {path} do not fit together: {error}") from error


def _open_vq_model(source: Source) -> Model:
    folder = vqgan.vq_model_folder(source.path)
    assert folder
    with _importing(folder):
        return _filled(vqgan.import_vq_model(folder), source)


def _open_checkpoint(source: Source) -> Model:
    source = replace(source, path=_checkpoint(source))
    with _importing(source.path):
        tensors = {name.removeprefix("module."): tensor for name, tensor in read_tensors(source.path).items()}
        if vqgan.CODEBOOK in tensors:
            return _filled(vqgan.import_vqgan(tensors), source)
        return _open_muse(tensors, source) if muse.TOKEN_TABLE in tensors else _open_adapter(tensors, source)


VQ_MODEL = Format("a VQModel folder", lambda source: bool(vqgan.vq_model_folder(source.path)), _open_vq_model)
TOKEN_CHECKPOINT = Format("a VQGAN, MUSE or StyleDrop checkpoint", _is_checkpoint, _open_checkpoint)


def _filled(imported: Imported, source: Source) -> Model:
    blueprint, state = imported
    model = source.build(blueprint, source.path)
    load_weights(model.task.main, state, source.path)
    return model


def _open_muse(tensors: Tensors, source: Source) -> Model:
    name = source.companions.tokenizer or muse.tokenizer_near(source.path)
    tokenizer = autoencoder_of(source.open_model(name), name)
    blueprint, state = muse.import_muse(tensors, source.path, tokenizer, source.companions)
    model = _filled((blueprint, state | {"tokenizer_hash": tokenizer_hash(tokenizer)}), source)
    assert isinstance(model.task, Masked)
    model.task.tokenizer.load_state_dict(tokenizer.state_dict())
    return model


def _open_adapter(tensors: Tensors, source: Source) -> Model:
    name = source.companions.base
    if name is None:
        raise PosthocError(
            f"{source.path} is an adapter that does not name its base. Give it with --base MODEL."
        )
    base = source.open_model(name)
    facts = facts_of(text_model(base, name))
    state = muse.import_adapter(tensors, source.path, facts.width, facts.blocks - 1)
    blueprint = {
        "task": "style",
        "model": {"base": name, "rank": state["down"].shape[-1]},
        "sample": {"steps": 36, "temperature": 4.5, "guidance": 6, "style_guidance": 3},
        "data": base.task.spec,
        "facts": facts.model_dump(mode="json"),
    }
    model = _filled((blueprint, state), source)
    model.task.use_base(base)
    return model

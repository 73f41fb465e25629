"""Checkpoints: one folder a time, with safetensors files and a manifest of their checksums."""

import json
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from posthoc import distributed
from posthoc.errors import PosthocError, warn
from posthoc.storage.atomic import commit, partial_name, remove, set_aside
from posthoc.storage.stamps import checksum
from posthoc.storage.text import check_format, read_json
from posthoc.training.folder import RunFolder
from posthoc.training.statetree import join_state, split_state
from posthoc.weights.tensors import read_tensors

FORMAT, VERSION = "posthoc-checkpoint", 1
_MANIFEST = "checkpoint.json"
_WHOLE = "state.safetensors"


def _seal(manifest: Mapping[str, Any]) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return xxhash.xxh3_128_hexdigest(json.dumps(content).encode())


def _damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything."""
    try:
        manifest = read_json(folder / _MANIFEST)
    except PosthocError:
        return f"{_MANIFEST} cannot be read"
    if not isinstance(manifest, dict) or manifest.get("checksum") != _seal(manifest):
        return f"{_MANIFEST} fails its checksum"
    # A whole checkpoint of a later release is an error, not damage to fall back from.
    check_format(manifest, FORMAT, VERSION, folder)
    for name, recorded in manifest["files"].items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != recorded:
            return f"{name} fails its checksum"
    return None


def _holds_more(folder: Path) -> bool:
    """Whether anything in it is not as its manifest records. Only a file that is newer than that is read."""
    try:
        recorded, written = read_json(folder / _MANIFEST)["files"], (folder / _MANIFEST).stat().st_ctime_ns
        files = [path for path in folder.iterdir() if path.name != _MANIFEST]
        return any(
            path.name not in recorded
            or (path.stat().st_ctime_ns > written and checksum(path) != recorded[path.name])
            for path in files
        )
    except (PosthocError, OSError, KeyError, TypeError):
        return True


def newest_whole_checkpoint(run: RunFolder) -> Path | None:
    """The checkpoint to resume from. Damaged newer ones are set aside, each with a warning."""
    damaged: dict[Path, str] = {}
    for folder in reversed(run.checkpoint_folders()):
        if reason := _damage(folder):
            damaged[folder] = reason
            continue
        for path, reason in damaged.items():
            warn(f"checkpoint {path} is damaged ({reason}). Falling back to {folder.name}.")
        set_aside(damaged, run.path)
        return folder
    if damaged:
        found = "; ".join(f"{path}: {reason}" for path, reason in damaged.items())
        raise PosthocError(
            f"every checkpoint is damaged ({found}). Restore one, or start anew in another --out."
        )
    return None


class Checkpoints:
    def __init__(self, run: RunFolder, keep: int, shards: Mapping[tuple[str, str], Tensor]) -> None:
        """`shards` are the sharded parameters, by network and name."""
        self._run, self._keep, self._shards = run, keep, shards
        # The writer thread needs its own group: its exchanges would interleave with training's.
        self._group = torch.distributed.new_group(backend="gloo") if shards else None

    def capture(self, time: int, state: Mapping[str, Any]) -> Callable[[], None]:
        """Copy `state` now. The returned job writes it, and may run in the background."""
        if distributed.rank() and not self._shards:
            return lambda: None
        tensors: dict[str, Tensor] = {}
        outline = split_state(state, tensors)
        folder = self._run.checkpoints / f"{time:012d}"
        staging = (
            distributed.gather_objects(partial_name(folder))[0] if self._shards else partial_name(folder)
        )
        return partial(self._write, folder, staging, tensors, {"samples": time, "state": outline})

    def _write(self, folder: Path, staging: Path, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        try:
            staging.mkdir(parents=True, exist_ok=True)
            if self._shards:
                self._write_shards(staging, tensors)
            else:
                save_file(tensors, staging / _WHOLE)
            if distributed.rank() == 0:
                files = {path.name: checksum(path) for path in sorted(staging.iterdir())}
                manifest = {"format": FORMAT, "version": VERSION, **facts, "files": files}
                (staging / _MANIFEST).write_text(json.dumps(manifest | {"checksum": _seal(manifest)}))
                commit(staging, folder)
                self._prune()
        except (OSError, SafetensorError) as error:
            remove(staging)
            raise PosthocError(
                f"could not write checkpoint {folder}: {error}. Earlier checkpoints are whole; "
                "mend the cause and run the same command again."
            ) from error

    def _write_shards(self, staging: Path, tensors: dict[str, Tensor]) -> None:
        import torch.distributed.checkpoint as dcp

        # This writer stores safetensors. The default one stores a pickle, which loading would execute.
        writer = dcp.HuggingFaceStorageWriter(str(staging), save_distributed=True)
        try:
            dcp.save(tensors, storage_writer=writer, process_group=self._group)
        except dcp.CheckpointException as error:
            raise OSError(next(iter(error.failures.values()))[0]) from error

    def _prune(self) -> None:
        for folder in self._run.checkpoint_folders()[: -self._keep]:
            if _holds_more(folder):
                aside = set_aside([folder], self._run.path)
                warn(f"checkpoint {folder} holds files that may be yours, so it was moved to {aside}.")
                continue
            # Renamed first, so that a kill midway leaves nothing that looks like a checkpoint.
            remove(folder.rename(partial_name(folder)))

    def load(self, folder: Path) -> dict[str, Any]:
        """The state, laid out for this run whatever layout stored it."""
        manifest = read_json(folder / _MANIFEST)
        if _WHOLE in manifest["files"] and not self._shards:
            tensors = read_tensors(folder / _WHOLE)
        else:
            tensors = self._read_shards(folder)
        return dict(join_state(manifest["state"], tensors))

    def _read_shards(self, folder: Path) -> dict[str, Tensor]:
        import torch.distributed.checkpoint as dcp

        reader = dcp.HuggingFaceStorageReader(str(folder))
        stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
        tensors = {
            name: self._blank(name, entry.size, entry.properties.dtype) for name, entry in stored.items()
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(tensors, storage_reader=reader, no_dist=not self._shards)
        return tensors

    def _blank(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Moments and averages are stored under `KIND/NETWORK/.../PARAMETER/...` and sharded like it."""
        _, network, *parts = name.split("/")
        for part in parts:
            parameter = self._shards.get((network, part))
            if parameter is not None and parameter.shape == shape:
                return torch.empty_like(parameter, dtype=dtype, requires_grad=False)
        return torch.empty(shape, dtype=dtype)

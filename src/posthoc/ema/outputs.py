"""Output files, in the form of the input, so that they load wherever it did."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from posthoc.ema.checkpoint import entries_of
from posthoc.ema.finding.names import split_suffix
from posthoc.ema.plans import Plan, WeightedSum
from posthoc.ema.snapshots import FOLDER_RECORD, Snapshot
from posthoc.ema.summing.execution import result_dtypes
from posthoc.errors import PosthocError
from posthoc.storage.text import read_json
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.files import seal_pickle
from posthoc.weights.layout import DamagedFile, Entry, TensorFile, copy_around
from posthoc.weights.nvidia_pickles import new_ending
from posthoc.weights.safetensors_file import create_safetensors, rewrite_metadata
from posthoc.weights.torch_file import renew_checksums, seal_torch

FORMATS = ("same", "safetensors")
OUTPUT_CHECKSUM = "output_checksum"
_STALE_METADATA = ("posthoc", "sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")


@dataclass(frozen=True)
class OutputForm:
    """What outputs are like. Each method takes the latest of an output's inputs."""

    format: str = "same"
    dtype: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)  # added to safetensors files

    def is_flat(self, latest: Snapshot) -> bool:
        return self.format == "safetensors" or latest.kind == "posthoc"

    def is_folder(self, latest: Snapshot) -> bool:
        return not self.is_flat(latest) and bool(latest.origin and latest.origin.places)

    def suffix(self, latest: Snapshot) -> str:
        if self.is_flat(latest):
            return ".safetensors"
        return "" if self.is_folder(latest) else split_suffix(latest.files[0][1].path)[1]

    def dtypes(self, latest: Snapshot) -> dict[str, str]:
        if self.is_flat(latest) or self.dtype:
            return result_dtypes(latest, self.dtype)
        return {name: entry.dtype for name, entry in entries_of(latest.files).items()}


def _at_rank(config: dict[str, Any], rank: int, prefix: str = "") -> dict[str, Any]:
    """A peft config for another rank, with the same scale on BA."""
    if config.get(f"{prefix}rank_pattern"):
        raise PosthocError("--rank cannot change an adapter whose rank_pattern gives layers their own ranks.")
    gain = (rank / config[f"{prefix}r"]) ** (0.5 if config.get(f"{prefix}use_rslora") else 1)
    alphas = {name: alpha * gain for name, alpha in (config.get(f"{prefix}alpha_pattern") or {}).items()}
    changes = {"r": rank, "lora_alpha": config[f"{prefix}lora_alpha"] * gain, "alpha_pattern": alphas}
    return config | {prefix + name: value for name, value in changes.items()}


def _carried_metadata(file: TensorFile | None, rank: int | None) -> dict[str, str]:
    found = file.metadata if file and file.kind == "safetensors" else {}
    metadata = {"format": "pt"} | {name: text for name, text in found.items() if name not in _STALE_METADATA}
    if rank and metadata.get("ss_network_dim", "").isdecimal():
        if metadata.get("ss_network_alpha", "").replace(".", "", 1).isdecimal():
            gain = rank / int(metadata["ss_network_dim"])
            metadata["ss_network_alpha"] = str(float(metadata["ss_network_alpha"]) * gain)
        metadata["ss_network_dim"] = str(rank)
    if rank and "lora_adapter_metadata" in metadata:
        config = json.loads(metadata["lora_adapter_metadata"])
        for name in [name for name in config if name.rpartition(".")[2] == "r"]:
            config = _at_rank(config, rank, name[:-1])
        metadata["lora_adapter_metadata"] = json.dumps(config)
    return metadata


class Output:
    """One output under construction at `path`. `places` says where each tensor's bytes go."""

    def __init__(self, path: Path, target: WeightedSum, plan: Plan, form: OutputForm) -> None:
        self.places: dict[str, list[Entry]] = defaultdict(list)
        self._path, self._target, self._plan, self._form = path, target, plan, form
        self._shapes, self._dtypes = plan.shapes(), form.dtypes(plan.targets[0].latest)
        self._last_steps: list[Callable[[], object]] = []
        self._checksum_of: Callable[[Path], str] = lambda _: "0" * 16
        latest = target.latest
        if form.is_flat(latest):
            names = {name: name for name in latest.entries} | latest.aliases
            self._new_safetensors(path, names, latest.files[0][1] if len(latest.files) == 1 else None)
            return
        try:
            self._like(latest)
        except FileNotFoundError as error:
            if Path(error.filename).is_relative_to(path):
                raise
            raise DamagedFile(error.filename, "it is gone") from error

    def finish(self, checksum_of: Callable[[Path], str]) -> None:
        """Store the record, which is complete only once the tensors are made."""
        self._checksum_of = checksum_of
        for step in self._last_steps:
            step()

    def _like(self, latest: Snapshot) -> None:
        files = latest.files + (latest.origin.mirrors if latest.origin else [])
        if self._form.is_folder(latest):
            self._copy_folder(latest, {file.path for _, file in files if file.kind != "sharded"})
        by_path = defaultdict(list)
        for prefix, file in files:
            by_path[file.path].append(file)
            if file.kind == "safetensors":
                self._new_safetensors(self._copy_of(file.path), {n: prefix + n for n in file.entries}, file)
            else:
                self._add_places(prefix, file.entries)
        # Other formats are copied, and only the tensors' bytes are replaced.
        for source, (file, *others) in by_path.items():
            if file.kind == "safetensors":
                continue
            self._seal_later(file)
            if file.kind != "sharded":  # Those files came with the folder.
                size = new_ending(file, {})[0] if file.kind == "edm2" else source.stat().st_size
                holes = [entry for one in (file, *others) for entry in one.entries.values()]
                copy_around(source, self._copy_of(source), holes, size)

    def _copy_of(self, source: Path) -> Path:
        origin = self._target.latest.origin
        return self._path / origin.places[source] if origin and origin.places else self._path

    def _copy_folder(self, latest: Snapshot, averaged: set[Path]) -> None:
        assert latest.origin
        for source, place in latest.origin.places.items():
            copy = self._path / place
            copy.parent.mkdir(parents=True, exist_ok=True)
            if self._plan.rank and copy.name == ADAPTER_CONFIG:
                copy.write_text(json.dumps(_at_rank(read_json(source), self._plan.rank), indent=2))
            elif source not in averaged:
                shutil.copyfile(source, copy)
        for name, text in latest.origin.additions.items():
            (self._path / name).write_text(text)
        record = self._path / FOLDER_RECORD
        self._last_steps.append(lambda: record.write_text(json.dumps(self._target.record(), indent=2)))

    def _new_safetensors(self, path: Path, names: dict[str, str], like: TensorFile | None) -> None:
        carried = _carried_metadata(like, self._plan.rank) | dict(self._form.metadata)

        def metadata() -> dict[str, str]:
            record = self._target.record()
            if self._target.fingerprint:  # Only such an output can be skipped later.
                record[OUTPUT_CHECKSUM] = self._checksum_of(path)
            return carried | {"posthoc": json.dumps(record)}

        layout = {stored: (self._dtypes[name], self._shapes[name]) for stored, name in names.items()}
        for stored, entry in create_safetensors(path, layout, metadata(), spare=32).items():
            self.places[names[stored]].append(entry)
        if self._plan.pairs or self._target.fingerprint:
            self._last_steps.append(lambda: rewrite_metadata(path, metadata()))

    def _add_places(self, prefix: str, entries: dict[str, Entry]) -> None:
        latest = self._target.latest
        for stored, entry in entries.items():
            name = prefix + stored
            retyped = self._form.dtype and latest.is_averaged(name) and self._dtypes[name] != entry.dtype
            if retyped or self._shapes[name] != entry.shape:
                raise PosthocError(
                    f"an output in the form of {latest.name} keeps its types and shapes. "
                    "For --dtype or --rank, add --format safetensors."
                )
            self.places[name].append(entry.moved(self._copy_of))

    def _seal_later(self, file: TensorFile) -> None:
        path = self._copy_of(file.path)
        if file.kind == "sharded":
            for archive, span in file.metadata["archives"]:
                self._last_steps.append(partial(renew_checksums, self._copy_of(archive), span))
        elif file.kind == "edm2":
            self._last_steps.append(lambda: self._end_pickle(path, file))
        else:
            seal = seal_torch if file.kind == "torch" else seal_pickle
            self._last_steps.append(lambda: seal(path, self._target.record()))

    def _end_pickle(self, path: Path, file: TensorFile) -> None:
        time = {} if file.metadata["nimg"] is None else {"nimg": self._target.time}
        with path.open("ab") as output:
            output.write(new_ending(file, time | {"posthoc": self._target.record()})[1])

"""Output files, in the form of the input, so that they load wherever it did."""

import json
import shutil
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from posthoc.ema.finding.names import split_suffix
from posthoc.ema.finding.opening import TRAINING_STATE, folder_checkpoint
from posthoc.ema.plans import Plan, Target
from posthoc.ema.snapshots import FOLDER_RECORD, Snapshot, record_of
from posthoc.ema.summing import checksums
from posthoc.ema.summing.execution import result_dtypes
from posthoc.errors import PosthocError
from posthoc.storage.text import read_json
from posthoc.weights.adapters import ADAPTER_CONFIG
from posthoc.weights.files import INDEX, SUFFIXES, read_contents, seal_pickle
from posthoc.weights.layout import ITEM_SIZES, Entry, TensorFile, copy_around, reading
from posthoc.weights.nvidia_pickles import new_ending
from posthoc.weights.safetensors_file import create_safetensors, open_safetensors, rewrite_metadata
from posthoc.weights.torch_file import renew_checksums, seal_torch

FORMATS = ("same", "safetensors")
_CHECKSUM = "output_checksum"
_STALE_METADATA = ("posthoc", "sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")


def is_flat(latest: Snapshot, form: str) -> bool:
    return form == "safetensors" or latest.kind == "posthoc"


def suffix_like(latest: Snapshot, form: str) -> str:
    """How an output's name ends. A folder's has no suffix."""
    if is_flat(latest, form):
        return ".safetensors"
    return "" if latest.path.is_dir() else split_suffix(latest.path)[1]


def output_name(prefix: str, target: Target, form: str, detail: str = "") -> str:
    """Like EDM2's: the time in thousands of samples (or in steps), then the length."""
    latest = target.latest
    time = target.time // 1000 if latest.unit == "samples" else target.time
    return f"{prefix}-{time:07d}-{target.profile.tag}{detail}{suffix_like(latest, form)}"


def stored_record(path: Path, key: str | None = None) -> dict[str, Any] | None:
    """What a whole output says about itself, which may be nothing; None if it is missing or damaged."""
    try:
        if path.is_dir():
            folder_checkpoint(path, key)
            return dict(read_json(path / FOLDER_RECORD))
        contents = read_contents(path)
        return record_of(TensorFile(path, contents.kind, {}, contents.metadata)) or {}
    except PosthocError:
        return None


def is_intact(path: Path) -> bool:
    """Whether a whole output's weights match their checksums. Pickles and sharded files have none here."""
    if path.is_dir():
        return all(is_intact(file) for file in path.rglob("*") if file.suffix in SUFFIXES and file.is_file())
    if path.suffix == ".safetensors":
        file = open_safetensors(path)
        if (stored := (record_of(file) or {}).get(_CHECKSUM)) is None:
            return True
        return bool(
            stored == checksums.as_text(sum(_hash_of(path, entry) for entry in file.entries.values()))
        )
    if zipfile.is_zipfile(path):
        with reading(path), zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    return True


def _hash_of(path: Path, entry: Entry) -> int:
    item_size, total = ITEM_SIZES[entry.dtype], 0
    with path.open("rb") as file:
        file.seek(entry.offset)
        for start in range(0, entry.numel, checksums.CHUNK):
            data = file.read(min(checksums.CHUNK, entry.numel - start) * item_size)
            total += checksums.tensor_hash("", memoryview(data), item_size, start)
    return total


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

    def __init__(self, path: Path, plan: Plan, target: Target, form: str, dtype: str | None) -> None:
        self.places: dict[str, list[Entry]] = defaultdict(list)
        self._path, self._plan, self._target, self._dtype = path, plan, target, dtype
        self._shapes, self._dtypes = plan.shapes(), result_dtypes(plan, dtype)
        self._last_steps: list[Callable[[], object]] = []
        self._hashes: Mapping[Path | bytes, Sequence[int]] = {}
        latest = target.latest
        if is_flat(latest, form):
            names = {name: name for name in latest.entries} | latest.aliases
            self._new_safetensors(path, names, latest.files[0][1] if len(latest.files) == 1 else None)
            return
        if dtype is None:
            self._dtypes = {name: entry.dtype for name, entry in plan.targets[0].latest.entries.items()}
        if latest.path.is_dir():
            self._copy_folder(path)
        for prefix, file in latest.files:
            self._like(prefix, file)
        mirrors = latest.origin.mirrors if latest.origin else []
        for prefix, file in mirrors:
            self._add_places(prefix, file.entries)
            if file.path not in [own.path for _, own in latest.files]:
                self._seal_later(file)

    def finish(self, hashes: Mapping[Path | bytes, Sequence[int]]) -> None:
        """Store the record, which is complete only once the tensors are made."""
        self._hashes = hashes
        for step in self._last_steps:
            step()

    def _new_safetensors(self, path: Path, names: dict[str, str], like: TensorFile | None) -> None:
        carried = _carried_metadata(like, self._plan.rank)

        def metadata() -> dict[str, str]:
            record = self._target.record()
            if self._target.fingerprint:  # Only such an output can be skipped later.
                record[_CHECKSUM] = checksums.as_text(sum(self._hashes.get(path, ())))
            return carried | {"posthoc": json.dumps(record)}

        layout = {stored: (self._dtypes[name], self._shapes[name]) for stored, name in names.items()}
        for stored, entry in create_safetensors(path, layout, metadata(), spare=32).items():
            self.places[names[stored]].append(entry)
        if self._plan.pairs or self._target.fingerprint:
            self._last_steps.append(lambda: rewrite_metadata(path, metadata()))

    def _copy_of(self, source: Path) -> Path:
        return self._path / source.relative_to(self._target.latest.path)

    def _like(self, prefix: str, file: TensorFile) -> None:
        path, latest = self._copy_of(file.path), self._target.latest
        path.parent.mkdir(exist_ok=True)
        if file.kind == "safetensors":
            self._new_safetensors(path, {name: prefix + name for name in file.entries}, file)
            return
        # Other formats are copied, and only the tensors' bytes are replaced.
        entries = latest.entries if len(latest.files) == 1 else file.entries
        self._add_places(prefix, entries)
        self._seal_later(file)
        if file.kind != "sharded":  # Those files came with the folder.
            size = new_ending(file, {})[0] if file.kind == "edm2" else file.path.stat().st_size
            copy_around(file.path, path, entries.values(), size)

    def _add_places(self, prefix: str, entries: dict[str, Entry]) -> None:
        latest = self._target.latest
        for stored, entry in entries.items():
            name = prefix + stored
            retyped = self._dtype and latest.is_averaged(name) and self._dtypes[name] != entry.dtype
            if retyped or self._shapes[name] != entry.shape:
                raise PosthocError(
                    f"an output in the form of {latest.path.name} keeps its types and shapes. "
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

    def _copy_folder(self, path: Path) -> None:
        """Everything but training state and weights. Weights in a second format would be stale."""
        latest = self._target.latest
        averaged = {file.path.parent for _, file in latest.files}
        suffixes = {file.path.suffix for _, file in latest.files}

        def left_out(folder: str, names: list[str]) -> list[str]:
            weights = (*SUFFIXES, *(suffix + INDEX for suffix in set(SUFFIXES) - suffixes))
            return [
                name
                for name in names
                if TRAINING_STATE.fullmatch(name) or (Path(folder) in averaged and name.endswith(weights))
            ]

        shutil.copytree(latest.path, path, ignore=left_out, copy_function=shutil.copyfile)
        for folder in [path, *filter(Path.is_dir, path.rglob("*"))]:
            folder.chmod(folder.stat().st_mode | 0o700)
        for source in latest.origin.companions if latest.origin else ():
            if not (copy := self._copy_of(source)).exists():
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(source, copy)
        if rank := self._plan.rank:
            for config in path.rglob(ADAPTER_CONFIG):
                config.write_text(json.dumps(_at_rank(read_json(config), rank), indent=2))
        record = path / FOLDER_RECORD
        self._last_steps.append(lambda: record.write_text(json.dumps(self._target.record(), indent=2)))

"""One checkpoint, a file or a folder, read with the table of trainers."""

import itertools
import os
import re
from pathlib import Path

from posthoc.ema.checkpoint import Checkpoint, Facts, LeftOut
from posthoc.ema.finding import deepspeed, distcp, trainers
from posthoc.ema.finding.names import split_suffix
from posthoc.ema.finding.trainers import MEGATRON_RELEASE, MEGATRON_TRACKER
from posthoc.ema.snapshots import FOLDER_RECORD
from posthoc.errors import PosthocError, first_few
from posthoc.storage.atomic import SET_ASIDE
from posthoc.storage.copying import lies_inside
from posthoc.storage.text import config_in, read_json
from posthoc.weights.contents import Contents
from posthoc.weights.files import INDEX, SUFFIXES, open_shards, read_contents, starts_like_weights
from posthoc.weights.layout import DamagedFile, TensorFile, reading

TRAINING_STATE = re.compile(
    r"(optimizer|(lr_)?scheduler|sampler|scaler|rng_state|random_states|custom_checkpoint|training_args"
    r"|trainer_state|dl_state_dict)(_\d+)?\.\w+|.*_optim_states\.pt|distrib_optim\.pt|data\.pt"
    r"|optim(izer)?(_\d+)?(_rank\d+)?(\.\w+)?|(optim|extra_state)_world_size_\d+_rank_\d+\.pt"
    r"|posthoc_averager\.safetensors"
)
SHARD = re.compile(r"-(\d{5})-of-(\d{5})")
UNREAD_SUFFIXES = (".h5", ".hdf5", ".keras", ".msgpack", ".gguf", ".onnx", ".pdparams", ".nemo")
# Beside whole weights, what DeepSpeed, FSDP or torchtitan saved in pieces is the same model again.
_PIECES = re.compile(r"global_step\d+|pytorch_model_fsdp_\d+|sharded")
_EMA_FOLDER = re.compile(r"(?:(.+)[-_])?ema|ema[-_](.+)")
_OF_A_RUN = re.compile(r"checkpoint[-_]\d+|last-checkpoint|checkpoints|snapshots")
_OTHER_FORM = "the trainer's EMA, in another form than the model"
_MOST_SEARCHED = 2000  # folders, of which a data set may have millions


def _add_ema(model: Checkpoint, ema: TensorFile, name: str, *, is_chosen: bool) -> bool:
    """Give the average both places, since a loader may prefer the EMA. False if that does not fit."""
    (_, plain), shapes = model.files[0], model.shapes
    if ema.kind != "safetensors" and not ema.entries.keys() & shapes.keys():
        ema.entries = {stored.removeprefix("module."): entry for stored, entry in ema.entries.items()}
    if any(shapes.get(stored) != entry.shape for stored, entry in ema.entries.items()):
        return False
    if is_chosen and ema.entries.keys() == plain.entries.keys():
        model.files, model.mirrors = [("", ema)], model.files
    elif not is_chosen:
        model.mirrors.append(("", ema))
        model.has_ema = True
        model.notes = [
            *(note for note in model.notes if f"--key {name}" not in note),
            f"the plain weights are averaged, not the trainer's EMA in '{name}', which an output replaces. "
            f"For that EMA, use --key {name}",
        ]
    return not is_chosen or bool(model.mirrors)


def file_checkpoint(contents: Contents, key: str | None) -> Checkpoint:
    with reading(contents.path):
        facts = trainers.file_facts(contents)
    usual = next((name for name in (facts.weights, facts.ema) if name in contents.sets), None)
    chosen = contents.choose(usual if key is None else key)
    model = Checkpoint(contents.path, facts, [("", contents.file(chosen))])
    used, (weights, ema) = {chosen}, (facts.weights or "", facts.ema or "")
    if facts.ema and {weights, ema} <= contents.sets.keys() and chosen in (weights, ema):
        both = Checkpoint(contents.path, facts, [("", contents.file(weights))])
        if _add_ema(both, contents.file(ema), ema, is_chosen=chosen == ema):
            model, used = both, {weights, ema}
    others = [name for name in contents.models if name not in used and name.partition(".")[0] not in used]
    if any(others) and key is None:
        first = next(filter(None, others))
        model.notes.append(f"the tensors under '{first}' are left out. --key chooses a set")
    if unread := contents.unread.get(chosen):
        model.notes.append(f"{first_few(unread)} is of a tensor class that is not read, so is not averaged")
    return model


def _is_weight_file(path: Path) -> bool:
    return path.name.removesuffix(INDEX).endswith(SUFFIXES) and not path.name.startswith(".")


def holds_weights(folder: Path) -> bool:
    """Whether a file at any depth may be a model's weights."""
    for _, folders, names in itertools.islice(os.walk(folder), _MOST_SEARCHED):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for name in (name for name in names if not TRAINING_STATE.fullmatch(name)):
            if name.endswith((*SUFFIXES, *UNREAD_SUFFIXES, ".distcp")) and not name.startswith("."):
                return True
    return False


def is_made_by_posthoc(folder: Path) -> bool:
    """Whether it is an average, a sweep's result, or what one of those moved out of its way."""
    is_named_so = folder.name in ("sweep-cache", "superseded", SET_ASIDE)
    return is_named_so or any((folder / name).exists() for name in (FOLDER_RECORD, "sweep.json"))


def _model_name(path: Path) -> str:
    """The same for `model.safetensors` and `pytorch_model.bin`, which hold the same weights."""
    return SHARD.sub("", path.name).partition(".")[0].replace("pytorch_", "").removesuffix("_fsdp")


def _names(files: list[Path]) -> set[str]:
    """What --key may call these files."""
    return {name for file in files for name in (file.name, split_suffix(file)[0])}


def _open_unindexed(shards: list[Path]) -> Checkpoint:
    stated = SHARD.search(shards[0].name)
    if stated and len(shards) < int(stated[2]):
        raise DamagedFile(shards[0].parent, f"it has {len(shards)} of its {int(stated[2])} shards")
    files = [file for shard in shards for file in file_checkpoint(read_contents(shard), None).files]
    return Checkpoint(shards[0], Facts(), files)


def _named_subfolders(folder: Path) -> set[str]:
    """The parts that a pipeline's or an embedder's own index lists."""
    modules = read_json(folder / "modules.json") if (folder / "modules.json").is_file() else []
    return {*config_in(folder, "model_index.json"), *(str(module["path"]) for module in modules)}


class _FolderReader:
    """Gives each file in a checkpoint's folder a place in the output, or a reason to be left out."""

    def __init__(self, folder: Path, root: Path, key: str | None) -> None:
        self.root, self.chosen = root, key
        # A key may name a file or a folder in place of a set of tensors in each file.
        self.key = None if key and (key in _names(list(folder.iterdir())) or (folder / key).is_dir()) else key
        is_megatrons_output = (folder / MEGATRON_TRACKER).is_file() and (folder / MEGATRON_RELEASE).is_dir()
        self.home = folder / MEGATRON_RELEASE if is_megatrons_output else folder
        self.whole = Checkpoint(folder, trainers.folder_facts(self.home), [])
        self.models: list[Checkpoint] = []
        self.emas: list[Checkpoint] = []

    def keep(self, path: Path) -> None:
        self.whole.places[path] = path.relative_to(self.home)

    def leave_out(self, path: Path, reason: str, *, expected: bool = False) -> None:
        self.whole.left_out.append(LeftOut(path, reason, expected))

    def is_inside(self, path: Path) -> bool:
        if not path.is_symlink():
            return path.is_file() or path.is_dir()
        return any(lies_inside(path, root) for root in (self.whole.path, self.root))

    def listed(self, folder: Path) -> list[Path]:
        """What a folder holds, less what leads outside the inputs."""
        paths = sorted(folder.iterdir())
        inside = [path for path in paths if self.is_inside(path)]
        # Tools such as DVC and git-annex keep every large file elsewhere. Its tensors are summed, not copied.
        has_own = any(
            path.name.endswith(SUFFIXES) and not TRAINING_STATE.fullmatch(path.name) for path in inside
        )
        for path in (path for path in paths if path not in inside):
            if _is_weight_file(path) and path.is_file() and not (has_own or self.models):
                inside.append(path)
            else:
                self.leave_out(path, "a link that leads outside the inputs, or no plain file")
        return sorted(inside)

    def read(self, folder: Path, models: list[Checkpoint]) -> None:
        """Add the models in a folder and below it to `models`."""
        paths = self.listed(folder)
        own = self.read_files(folder, [path for path in paths if path.is_file()])
        models += own
        subfolders = [path for path in paths if path.is_dir() and not path.name.startswith(".")]
        if folder == self.home and any(_OF_A_RUN.fullmatch(path.name) for path in subfolders):
            named = _named_subfolders(folder)
            self.whole.is_shared = True
            subfolders = [path for path in subfolders if path.name in named]
        for inner in subfolders:
            if inner.is_symlink() and inner.resolve() in (folder.resolve(), *folder.resolve().parents):
                self.leave_out(inner, "a link to a folder that holds it")
            elif TRAINING_STATE.fullmatch(inner.name) or (own and _PIECES.fullmatch(inner.name)):
                self.leave_out(inner, "training state", expected=True)
            elif own and inner.name == "original":
                self.leave_out(inner, "the same weights in another format", expected=True)
            elif is_made_by_posthoc(inner):
                self.leave_out(inner, "posthoc put it there", expected=True)
            elif not _EMA_FOLDER.fullmatch(inner.name):
                self.read(inner, models)
            else:
                try:
                    self.read(inner, self.emas)
                except PosthocError as error:  # Some trainers keep their EMA in a form of their own.
                    self.leave_out(inner, str(error).rstrip("."))
                    places = self.whole.places.items()
                    self.whole.places = {path: place for path, place in places if inner not in path.parents}

    def read_files(self, folder: Path, files: list[Path]) -> list[Checkpoint]:
        if sharded := distcp.open_sharded(folder) or deepspeed.open_sharded(folder):
            for path in files if sharded.models else ():
                self.keep(path)
            return [file_checkpoint(sharded, self.key)] if sharded.models else []
        weights = []
        for path in files:
            if TRAINING_STATE.fullmatch(path.name):
                self.leave_out(path, "training state", expected=True)
            elif path.name.endswith(UNREAD_SUFFIXES):
                self.leave_out(path, "a format that is not read")
            elif _is_weight_file(path):
                weights.append(path)
            elif path.suffix not in (".json", ".txt") and starts_like_weights(path):
                self.leave_out(path, "weights under an unusual name")
            else:
                self.keep(path)
        return self.read_weights(weights)

    def read_weights(self, paths: list[Path]) -> list[Checkpoint]:
        """The models in one folder's weight files, from safetensors by preference."""
        preferred = [path for path in paths if ".safetensors" in path.name] or paths
        models, shards = [], dict[str, list[Path]]()
        for path in paths:
            if path not in preferred and _model_name(path) in map(_model_name, preferred):
                self.leave_out(path, "the same weights in another format", expected=True)
                continue
            if path not in preferred and _EMA_FOLDER.fullmatch(path.parent.name):
                self.leave_out(path, _OTHER_FORM)
                continue
            self.keep(path)
            if path not in preferred:
                self.leave_out(path, "not averaged; an output has a copy of it")
            elif path.name.endswith(INDEX):
                models.append(Checkpoint(path, Facts(), [("", file) for file in open_shards(path)]))
            elif SHARD.search(path.name):
                shards.setdefault(SHARD.sub("", path.name), []).append(path)
            elif (contents := read_contents(path)).models or contents.unread or self.key in contents.sets:
                models.append(file_checkpoint(contents, self.key))
        indexed = {file.path for model in models for _, file in model.files}
        if strays := sorted(indexed - set(paths)):
            raise DamagedFile(strays[0], "it is a link that leads outside the inputs")
        for group in shards.values():
            if not indexed:
                models.append(_open_unindexed(group))
            for path in set(group) - indexed if indexed else ():
                del self.whole.places[path]
                self.leave_out(path, "a shard that no index lists")
        return models

    def add_ema(self, ema: Checkpoint) -> bool:
        """Pair an EMA with the model that it is of: `unet_ema/` with `unet/`, `ema/FILE` with `FILE`."""
        folder = ema.path.parent
        named = _EMA_FOLDER.fullmatch(folder.name)
        name = folder.name if named else ema.path.name
        home = folder.parent / (named[1] or named[2] or "") if named else folder
        beside = [model for model in self.models if model.path.parent == home] or self.models
        beside.sort(key=lambda model: model.path.name not in (ema.path.name, self.whole.facts.weights))
        is_chosen = self.chosen in (name, split_suffix(Path(name))[0])
        for model in (model for model in beside if model.shapes == ema.shapes and not model.has_ema):
            if is_chosen:
                model.files, model.mirrors = ema.files, model.files
                return True
            return all(_add_ema(model, file, name, is_chosen=False) for _, file in ema.files)
        return False

    def checkpoint(self) -> Checkpoint:
        whole = self.whole
        self.read(self.home, self.models)
        by_name = {model.path.name: model for model in self.models}
        if whole.facts.weights in by_name and whole.facts.ema in by_name:
            self.models.remove(by_name[whole.facts.ema])
            self.emas.append(by_name[whole.facts.ema])
        if not self.models:  # Some trainers keep the EMA alone.
            self.models, self.emas = self.emas, []
        if not self.models:
            named = [item for item in whole.left_out if not item.expected]
            but = f", but for {named[0].path.name} ({named[0].reason})" if named else ""
            raise DamagedFile(whole.path, f"it holds no weights{but}")
        for ema in (ema for ema in self.emas if not self.add_ema(ema)):
            is_sharded = ema.files[0][1].kind == "sharded"
            own = [ema.path, *(file.path for _, file in ema.files)]
            for path in list(whole.places):
                if path in own or (is_sharded and path.parent == ema.path.parent):
                    del whole.places[path]
            self.leave_out(ema.path, _OTHER_FORM)
        for model in self.models:
            prefix = f"{model.path.relative_to(self.home).as_posix()}:" if len(self.models) > 1 else ""
            _join(whole, model, prefix)
        for model in sorted(self.models, key=lambda model: model.facts.step is None)[:1]:
            whole.facts.complete(model.facts)
        trainers.fit_to_loader(whole)
        return whole


def _join(whole: Checkpoint, model: Checkpoint, prefix: str) -> None:
    whole.files += [(prefix, file) for _, file in model.files]
    whole.mirrors += [(prefix, file) for _, file in model.mirrors]
    whole.has_ema |= model.has_ema
    whole.notes += model.notes


def folder_checkpoint(folder: Path, key: str | None = None, root: Path | None = None) -> Checkpoint:
    """All models in a folder, at any depth. Where there are several, names start with the file's.

    Links may lead to any place in `root`, the folder that the user named.
    """
    with reading(folder):
        return _FolderReader(folder, root or folder, key).checkpoint()


def joined_parts(parts: dict[str, Checkpoint], stem: str) -> Checkpoint:
    """One checkpoint of files that lie side by side. Its output is a folder of `STEM_PART` files."""
    first = next(iter(parts.values()))
    whole = Checkpoint(first.path, first.facts, [], is_shared=True)
    for part, model in parts.items():
        name = "_".join(filter(None, (stem, part))) + split_suffix(model.path)[1]
        whole.parts[part], whole.places[model.path] = model.path, Path(name)
        _join(whole, model, f"{name}:")
    return whole


def open_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    return folder_checkpoint(path, key) if path.is_dir() else file_checkpoint(read_contents(path), key)

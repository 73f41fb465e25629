"""One checkpoint, a file or a folder, read through the table of layouts."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from posthoc.ema.finding import table
from posthoc.ema.finding.facts import Checkpoint, Facts
from posthoc.ema.finding.layouts import plain
from posthoc.ema.finding.names import Name, parse_name, split_suffix
from posthoc.weights.contents import Contents
from posthoc.weights.files import INDEX, SUFFIXES, open_shards, read_contents
from posthoc.weights.layout import DamagedFile, TensorFile, reading

TRAINING_STATE = re.compile(
    r"(optimizer|(lr_)?scheduler|sampler|scaler|rng_state|random_states|custom_checkpoint|training_args"
    r"|trainer_state)(_\d+)?\.\w+|global_step\d+|.*_optim_states\.pt|distrib_optim\.pt"
    r"|optim(izer)?(_\d+)?(_rank\d+)?(\.\w+)?"
    r"|pytorch_model_fsdp_\d+|posthoc_averager\.safetensors"
)
SHARD = re.compile(r"-\d{5}-of-\d{5}")
A = TypeVar("A")
B = TypeVar("B")


def _first(questions: Iterable[Callable[[A], B | None]], subject: A) -> B | None:
    return next((answer for question in questions if (answer := question(subject)) is not None), None)


def read_name(path: Path, pattern: str | None = None) -> Name:
    stem = split_suffix(path)[0]
    return (None if pattern else _first(table.BY_NAME, stem)) or parse_name(stem, pattern)


def _fits(first: TensorFile, other: TensorFile) -> bool:
    """Whether the same bytes can be written to both."""
    forms = [{name: (e.dtype, e.shape) for name, e in file.entries.items()} for file in (first, other)]
    return forms[0] == forms[1]


def _add_ema(checkpoint: Checkpoint, ema: TensorFile, weights_key: str, ema_key: str) -> None:
    """The trainer's loader prefers its own average, so the new one takes that place too."""
    fits = _fits(checkpoint.files[0][1], ema)
    checkpoint.mirrors += [("", ema)] if fits else []
    checkpoint.notes.append(
        f"the weights in '{weights_key}' are averaged, not the trainer's EMA in '{ema_key}', which an output "
        f"{'replaces' if fits else 'keeps'}. For that EMA, use --key {ema_key}"
    )


def file_checkpoint(contents: Contents, key: str | None) -> Checkpoint:
    with reading(contents.path):
        facts = _first(table.BY_CONTENTS, contents) or Facts("plain")
        plain.complete(facts, contents)
    usual = next((name for name in (facts.weights, facts.ema) if name in contents.sets), None)
    chosen = contents.choose(usual if key is None else key)
    checkpoint = Checkpoint(contents.path, facts, [("", contents.file(chosen))])
    if facts.ema in contents.sets and chosen == facts.weights:
        _add_ema(checkpoint, contents.file(facts.ema or ""), chosen, facts.ema or "")
    others = [name for name in contents.models if name.partition(".")[0] not in ("", chosen, facts.ema)]
    others = [name for name in others if name != chosen]
    if others and key is None:
        checkpoint.notes.append(f"the tensors under '{others[0]}' are left out. --key chooses a set")
    return checkpoint


def _is_part_of_model(path: Path) -> bool:
    return not path.name.startswith(".") and not TRAINING_STATE.fullmatch(path.name)


def _listed(folder: Path) -> list[Path]:
    with reading(folder):
        return sorted(folder.iterdir())


def _weight_files(folder: Path) -> list[Path]:
    """The weight files and shard indexes that lie in one folder."""
    paths = [path for path in _listed(folder) if path.name.removesuffix(INDEX).endswith(SUFFIXES)]
    weights = [path for path in paths if _is_part_of_model(path) and path.is_file()]
    indexed = any(path.name.endswith(INDEX) for path in weights)
    return [path for path in weights if not (indexed and SHARD.search(path.name))]


def holds_weights(folder: Path) -> bool:
    try:
        inner = [path for path in _listed(folder) if path.is_dir() and not path.name.startswith(".")]
        parts = [folder, *inner]
        return any(_weight_files(part) or any(part.glob("*.distcp")) for part in parts)
    except DamagedFile:  # Such as lost+found, which may not be listed.
        return False


def _model_name(path: Path) -> str:
    """The same for `model.safetensors` and `pytorch_model.bin`, which hold the same weights."""
    return path.name.partition(".")[0].replace("pytorch_", "").removesuffix("_fsdp")


def _read_part(part: Path, whole: Checkpoint, key: str | None) -> list[Checkpoint]:
    """The models in one folder of a checkpoint, from safetensors by preference."""
    if sharded := _first(table.SHARDED, part):
        if not sharded.models:
            return []
        model = file_checkpoint(sharded, key)
        model.companions = [path for path in _listed(part) if path.is_file()]
        return [model]
    paths, models = _weight_files(part), []
    preferred = [path for path in paths if ".safetensors" in path.name] or paths
    for path in paths:
        if path not in preferred:
            if _model_name(path) not in map(_model_name, preferred):
                _leave_out(path, whole)
        elif path.name.endswith(INDEX):
            models.append(Checkpoint(path, Facts("plain"), [("", file) for file in open_shards(path)]))
        elif (contents := read_contents(path)).models or key in contents.sets:
            models.append(file_checkpoint(contents, None if key in _names(paths) else key))
        else:
            whole.companions.append(path)
    return models


def _names(files: list[Path]) -> set[str]:
    """What --key may call these files."""
    return {name for file in files for name in (file.name, split_suffix(file)[0])}


def _leave_out(path: Path, whole: Checkpoint) -> None:
    if path.is_file():
        whole.companions.append(path)
    name = path.relative_to(whole.path).as_posix()
    whole.notes.append(f"{name} is not averaged; an output has a copy of it")


def _read_parts(whole: Checkpoint, key: str | None) -> list[Checkpoint]:
    models = _read_part(whole.path, whole, key)
    has_own = bool(models)
    for part in filter(Path.is_dir, _listed(whole.path)):
        # Beside whole weights, what DeepSpeed or FSDP saved is the same model again, to resume from.
        is_to_resume = re.fullmatch(r"global_step\d+|pytorch_model_fsdp_\d+", part.name)
        is_wanted = not has_own if is_to_resume else _is_part_of_model(part)
        if not is_wanted:
            continue
        if not part.name.endswith("_ema"):
            models += _read_part(part, whole, key)
        elif holds_weights(part):  # An average that the training kept is not a plain checkpoint.
            _leave_out(part, whole)
    return models


def folder_checkpoint(folder: Path, key: str | None = None) -> Checkpoint:
    """All models in a folder and its subfolders. Where there are several, names start with the file's."""
    with reading(folder):
        known = _first(table.BY_FOLDER, folder)
    whole = Checkpoint(folder, known or Facts("plain"), [])
    models = _read_parts(whole, key)
    if not models:
        raise DamagedFile(folder, "it holds no weights")
    by_name = {model.path.name: model for model in models}
    weights, ema = (by_name.get(name or "") for name in (whole.facts.weights, whole.facts.ema))
    if weights and ema:
        unused = weights if key in _names([ema.path]) else ema
        models.remove(unused)
        whole.companions.append(unused.path)
        if unused is ema:
            _add_ema(weights, ema.files[0][1], weights.path.name, ema.path.name)
    for model in models:
        prefix = f"{model.path.relative_to(folder).as_posix()}:" if len(models) > 1 else ""
        whole.files += [(prefix, file) for _, file in model.files]
        whole.mirrors += [(prefix, file) for _, file in model.mirrors]
        whole.companions += model.companions
        whole.notes += model.notes
    inner = next((model.facts for model in models if model.facts.step is not None), models[0].facts)
    whole.facts.complete(inner)
    return whole


def open_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    return folder_checkpoint(path, key) if path.is_dir() else file_checkpoint(read_contents(path), key)

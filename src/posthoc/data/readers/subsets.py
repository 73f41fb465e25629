"""The subsets of a Hugging Face data set: `configs:` in the YAML at the top of its README.md."""

import re
from fnmatch import fnmatchcase
from typing import Any

import yaml

from posthoc.data.config import SetConfig
from posthoc.data.files.stores import Folder, inside_name
from posthoc.data.readers.leftovers import TABLE_NAMES
from posthoc.data.readers.splits import OTHER_SPLIT, UNSEEN, unseen
from posthoc.errors import PosthocError, suggestion
from posthoc.storage.text import decode_text, guess_encoding

_CARD = "README.md"
_MOST_PATTERNS = 10_000


def _declared(store: Folder) -> dict[str, dict[str, Any]]:
    """A README that is not a data set's card declares none."""
    try:
        data = store.read(_CARD, 2**24)
        card = decode_text(data, _CARD, guess_encoding(data).encoding)
    except PosthocError:
        return {}
    header = re.match(r"\s*---\n(.*?)\n---", card, re.DOTALL)
    if not header or not re.search("^configs:", header[1], re.MULTILINE):
        return {}
    try:
        configs = yaml.safe_load(header[1])["configs"] or []
        names = [config.get("config_name", "default") for config in configs]
        return {str(n): config for n, config in zip(names, configs, strict=True) if isinstance(n, str | int)}
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, AttributeError):
        raise PosthocError(f"{store.where(_CARD)} has `configs:` that cannot be read as a list.") from None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _patterns_by_split(config: dict[str, Any], where: str) -> dict[str, list[str]]:
    """`data_files` is a pattern, a list of them, or a list of {split, path}. The split '' is unstated."""
    folder, found = config.get("data_dir") or "", dict[str, list[str]]()
    for entry in _listed(config.get("data_files") or "**"):
        split, paths = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("", entry)
        patterns = found.setdefault(split.lower() if isinstance(split, str) else "", [])
        for path in _listed(paths):
            if not isinstance(path, str) or not isinstance(folder, str) or len(patterns) > _MOST_PATTERNS:
                raise PosthocError(f"{where} has `data_files` that are not up to 10,000 patterns of names.")
            patterns.append(inside_name(path, folder) or "")
    return found


def _matches(name: str, patterns: list[str]) -> bool:
    """Only `**` crosses folders."""
    return any(
        fnmatchcase(name, pattern.replace("**/", "*"))
        and ("**" in pattern or name.count("/") == pattern.count("/"))
        for pattern in patterns
    )


def keep_subset(store: Folder, options: SetConfig) -> SetConfig:
    """Skip the files of other subsets and splits. Returns the options that are still to be applied."""
    configs = _declared(store) if _CARD in store.names else {}
    if len(configs) < 2 and not options.subset:
        return options
    defaults = [name for name, config in configs.items() if config.get("default") is True]
    chosen = options.subset or next(iter(defaults), "default")
    if chosen not in configs:
        fault = f"no subset '{chosen}'" if options.subset else "several subsets, and no default"
        hint = suggestion(options.subset or "", configs) or " Its README.md declares none."
        raise PosthocError(f"{store.path} has {fault}: set data.subset.{hint}")
    by_split = _patterns_by_split(configs[chosen], store.where(_CARD))
    everything = [pattern for patterns in by_split.values() for pattern in patterns]
    wanted = by_split.get((options.split or "train").lower())
    if options.split == UNSEEN and "" not in by_split:
        wanted = [pattern for split in unseen(list(by_split), store.path) for pattern in by_split[split]]
    if options.split and not wanted and "" not in by_split:
        raise PosthocError(f"the subset '{chosen}' has no split '{options.split}'.{suggestion('', by_split)}")
    kept = {name for name in store.names if _matches(name, wanted or everything)}
    if not kept:
        raise PosthocError(f"{store.path} has none of the files of its subset '{chosen}'.")
    stems = {name.rpartition(".")[0] for name in kept}
    outside = f"not of the subset '{chosen}'; data.subset chooses among {', '.join(configs)}"
    for name in store.names:
        base = name.rpartition("/")[2]
        is_table = base.lower() in TABLE_NAMES and any(k.startswith(name.removesuffix(base)) for k in kept)
        is_caption = name.endswith(".txt") and name.removesuffix(".txt") in stems
        if name not in kept and not is_table and not is_caption:
            store.skipped[name] = OTHER_SPLIT if _matches(name, everything) else outside
    store.names = [name for name in store.names if name not in store.skipped]
    return options.model_copy(update={"subset": None, "split": None if wanted else options.split})

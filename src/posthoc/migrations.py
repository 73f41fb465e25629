"""What opens stored data of earlier releases. Each function is called where its kind of file is loaded.

They take and give plain values, so the rest of the package knows only today's formats.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from posthoc.storage.text import config_in


def upgraded_run(record: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A `run.json` with the keys that later releases added: `chosen` (0.2.0) and `release` (0.3.0)."""
    if "release" in record:
        return dict(record)
    first_launch = config_in(folder, "environment.json")
    # 0.1.0 kept only the command line.
    overrides = [word for word in map(str, first_launch.get("command", [])) if "=" in word]
    chosen = sorted({override.partition("=")[0] for override in overrides})
    release = first_launch.get("versions", {}).get("posthoc") or ("0.2.0" if "chosen" in record else "0.1.0")
    return {"chosen": chosen, "release": release, **record}


_KINDS_OF_ROLES = {
    "search": "choice",
    "best at ": "finalist",
    "tracked ": "shipped",
    "last checkpoint": "shipped",
    "plain": "cautious",
    "per group": "cautious",
    "best checkpoint": "single",
    "mean of the last ": "baseline",
    "base": "base",
}


def upgraded_sweep(record: Mapping[str, Any]) -> dict[str, Any]:
    """A `sweep.json` whose finalists have `role_kinds`. Up to 0.2.0, only a role's words told its kind."""

    def kind_of(role: str) -> str:
        return next((kind for start, kind in _KINDS_OF_ROLES.items() if role.startswith(start)), "other")

    def upgraded(row: Mapping[str, Any]) -> dict[str, Any]:
        return {"role_kinds": [kind_of(role) for role in row["roles"]], **row}

    lists = {key: [upgraded(row) for row in record[key]] for key in ("final", "curve") if key in record}
    return {**record, **lists, "winner": upgraded(record["winner"])}


_SWEEP_DEFAULTS_OF_0_1 = {
    "metric": "frechet",
    "reference_images": 10_000,
    "stds": (0.01, 0.025, 0.05, 0.075, 0.10, 0.15, 0.20, 0.25),
    "times": (0.25, 0.5, 0.75, 1.0),
    "guide_times": (1 / 16, 1 / 8, 1 / 4),
    "guide_stds": (0.05, 0.10),
}


def spelled_out_defaults(sweep: Mapping[str, Any], chosen: Collection[str]) -> list[str]:
    """The keys of a stored `sweep:` section that hold 0.1.0's defaults, and were not among those `chosen`.

    That release wrote all of them into every run's config, where they would now restrict the search.
    """
    if sweep.get("guide_times") is None:
        return []
    defaults = _SWEEP_DEFAULTS_OF_0_1.items()
    return [key for key, value in defaults if sweep.get(key) == value and f"sweep.{key}" not in chosen]


@dataclass(frozen=True)
class DataRules:
    """What the readers of data sets have learnt since the first release. The defaults are today's.

    A run's order of samples rests on its items, so it is always read by the rules that it began with.
    """

    finds_objects: bool = True
    """Folders of six views are objects, and not classes."""
    leaves_out_masks: bool = True
    """OneTrainer's `a-masklabel.png` is no item."""
    groups_parts: bool = True
    """The members of a shard that share a key are one sample, and a picture has one caption file."""
    reads_subsets: bool = True
    """The `configs:` of a README choose among the files."""
    searches_for_tables: bool = True
    """A table may lie beside an archive, and its paths may start above it."""
    names_sparse_labels: bool = True
    """Labels such as 2020 and 2021 are two classes."""
    decodes_pngs: bool = True
    """The quick check decodes a PNG. Before, it took the checksums' word and refused large profiles."""
    squares_pixels: bool = True
    """Anamorphic video is stretched as a player would."""
    shares_code_page: bool = True
    """All text of a set that is not Unicode has one encoding. Before, each file had its own."""
    code_page: str | None = None
    """That of such text where `data.encoding` names none. None is a guess."""


_DATA_RULES_OF_0_2 = DataRules(shares_code_page=False)
_DATA_RULES = {
    "0.2.0": _DATA_RULES_OF_0_2,
    "0.1.0": replace(
        _DATA_RULES_OF_0_2,
        finds_objects=False,
        leaves_out_masks=False,
        groups_parts=False,
        reads_subsets=False,
        searches_for_tables=False,
        names_sparse_labels=False,
        decodes_pngs=False,
        squares_pixels=False,
        code_page="cp1252",
    ),
}


def data_rules(release: str | None) -> DataRules:
    """The rules of a run that `release` began."""
    return _DATA_RULES.get(release or "", DataRules())

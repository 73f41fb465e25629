"""The README of an exported model, in the form that the Hugging Face Hub shows."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

import posthoc
from posthoc.errors import printable
from posthoc.models.local_paths import without_paths
from posthoc.storage.hashing import digest
from posthoc.tasks.model import Model

_MOST_NAMES = 1000


def _seal(text: str) -> str:
    return f"<!-- posthoc {digest(text)[:16]} -->\n"


def is_untouched_card(path: Path) -> bool:
    """Whether this is a card of ours that no one has edited. Its last line is a checksum of the rest."""
    *lines, last = path.read_text(encoding="utf-8").splitlines(keepends=True)
    return last == _seal("".join(lines))


def _literal(value: object) -> str:
    """Code that stays within its table cell, whatever a name holds."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return "`" + re.sub(r"[`\s\x00-\x1f]+", " ", text).replace("|", r"\|") + "`"


def _table(rows: Mapping[str, Any]) -> str:
    lines = [
        f"| {name} | {_literal(value)} |" for name, value in rows.items() if value not in (None, "", {}, [])
    ]
    return "\n".join(["| Setting | Value |", "|---|---|", *lines])


def _weights(origin: Mapping[str, Any]) -> dict[str, Any]:
    length = (origin["std"] or "none: the plain weights") if "std" in origin else None
    return {
        "EMA length (relative standard deviation)": length,
        "Lengths of single groups of layers": origin.get("groups"),
        "Stopping point (training samples)": origin.get("samples"),
    }


def _scores(origin: Mapping[str, Any]) -> str:
    if origin.get("score") is None:
        return "This model was not chosen by a sweep, and has no score."
    score = origin["score"]
    rows = {
        "Metric": origin.get("metric"),
        "Score": f"{score:.4g}" if isinstance(score, float) else score,
        "Samples": origin.get("scored_on"),
    }
    return f"A sweep chose this model, and scored it on samples that it had not used.\n\n{_table(rows)}"


def model_card(
    model: Model, title: str, usage: str, header: Mapping[str, Any], rows: Mapping[str, Any], remark: str = ""
) -> str:
    """`usage` is Python that loads the export, `header` adds to the Hub's metadata, `rows` to the table."""
    spec = model.task.spec
    metadata = {**header, "tags": ["posthoc", *header.get("tags", [])]}
    trained = {
        "Task": without_paths(model.blueprint["task"]),
        **rows,
        "Data": f"{spec.height}x{spec.width} {spec.kind}",
        "Classes": len(spec.classes) or None,
        "Class names, from 0": spec.classes if 0 < len(spec.classes) <= _MOST_NAMES else None,
    }
    guide = (
        {f"Guide: {key}": value for key, value in _weights(model.guide.origin).items()} if model.guide else {}
    )
    settings = without_paths(model.settings.model_dump(mode="json"))
    if settings.pop("fitted", None):
        settings = {"steps": str(model.settings.fitted)} | {  # type: ignore[attr-defined]
            key: value for key, value in settings.items() if key not in ("steps", "wiring")
        }
    sampler = {f"Sampler: {key}": value for key, value in settings.items()}
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---",
        f"# {_literal(title)}",
        f"Exported with posthoc {posthoc.__version__}.",
        f"## Use\n\n```python\n{usage.strip()}\n```",
        *([remark] if remark else []),
        f"## Settings\n\n{_table(trained | _weights(model.origin) | guide | sampler)}",
        f"## Scores\n\n{_scores(model.origin)}",
    ]
    text = printable("\n\n".join(parts)) + "\n\n"
    return text + _seal(text)

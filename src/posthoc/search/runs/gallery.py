"""What a run's report shows beside the scores: facts of the run, real images, and same-seed samples."""

import math
from dataclasses import replace
from itertools import pairwise

import torch

from posthoc.config.sweep import SweepConfig
from posthoc.data.sources import Data
from posthoc.media.images import shown_like
from posthoc.models.run import StoredRun
from posthoc.report.record import RoleKind
from posthoc.report.sections import Gallery
from posthoc.scoring.real_pictures import asked_of, real_images
from posthoc.scoring.realism import closest_pictures
from posthoc.search.runs.evaluator import Evaluator
from posthoc.search.space import LENGTH, Candidate, Space
from posthoc.search.sweep import Verdict
from posthoc.units import format_calls, format_count, format_seconds


def facts_of(run: StoredRun, data: Data | None) -> dict[str, str]:
    """What was trained, on what, and for how long."""
    task, spec = run.template.task, run.template.task.spec
    kind = run.template.blueprint["task"]
    size = sum(entry.numel for entry in run.snapshots.snapshots[-1].entries.values())
    facts = {
        "Model": f"{kind if isinstance(kind, str) else kind['target']}, {format_count(size)} trained numbers"
    }
    if base := run.template.blueprint["model"].get("base"):
        facts["Fine-tuned from"] = str(base)
    if data:
        source = run.config.data
        name = source.path or source.target or ", ".join(source.sets)
        classes = f" in {len(spec.classes)} classes" if spec.classes and not task.takes_prompts else ""
        items = f"{len(data.reference):,} {spec.contents}"
        items += f" at {spec.fps:.4g} frames a second" if spec.fps else ""
        facts["Data"] = f"{name}: {items}{classes}" if name else f"{items}{classes}"
    facts["Trained for"] = f"{format_count(run.snapshots.times[-1])} samples"
    rows = [row for row in run.folder.read_metrics() if row.get("samples_per_second")]
    steps = pairwise([{"samples": 0}, *rows])
    if seconds := sum(
        (row["samples"] - before["samples"]) / row["samples_per_second"] for before, row in steps
    ):
        facts["Trained for"] += f", {format_seconds(seconds)}"
    facts["Snapshots"] = f"{len(run.snapshots.snapshots):,}, at {len(run.snapshots.times):,} times"
    return facts


def gallery_of(
    config: SweepConfig, evaluator: Evaluator, space: Space, verdict: Verdict[Candidate]
) -> Gallery:
    scorer, winner = evaluator.panel.scorer, verdict.winner
    if not config.pictures:
        return Gallery()
    sound = {role: one for role, one in verdict.roles.items() if verdict.outcomes[one].value < math.inf}
    shipped = [role for role in sound if role.kind is RoleKind.SHIPPED]
    others = [role for role in sound if role in space.baselines and role not in shipped]
    rivals = {role.title: sound[role] for role in (*others, *shipped[-1:])}
    shown = {
        "The winner, beside what you would have without a search": {
            _with_calls(role, one): one for role, one in {"winner": winner, **rivals}.items()
        },
        "The best setting at lower costs": {
            _with_calls("", one): one for one in reversed(verdict.curve[:-1])
        },
        "The winner's settings at other EMA lengths": _other_lengths(winner, space, config.picture_lengths),
    }
    drawn = evaluator.pictures(
        list({one: 0 for row in shown.values() for one in row.values()}), config.pictures
    )
    sections = {
        title: {caption: drawn[one] for caption, one in rows.items()} for title, rows in shown.items()
    }
    asked = asked_of(scorer, config.pictures, evaluator.run.template.task.spec.classes)
    real = real_images(scorer, config.pictures)
    if real is not None:
        first = next(iter(sections))
        sections[first] = {"real images": real, **sections[first]}
        sources = scorer.condition(range(config.pictures)).get("source")
        if sources is not None:
            sections[first] = {"sources": shown_like(sources, real), **sections[first]}
    if not evaluator.panel.by_loss:
        rows = evaluator.final_rows(winner)
        sections |= closest_pictures(evaluator.panel, evaluator.model(winner), rows, config.pictures)
    return Gallery(sections, asked, evaluator.run.template.task.spec.fps)


def _with_calls(role: str, candidate: Candidate) -> str:
    return ", ".join(filter(None, [role, format_calls(candidate.calls)]))


def _other_lengths(winner: Candidate, space: Space, count: int) -> dict[str, Candidate]:
    axis = space.axis(LENGTH)
    assert axis
    lengths = dict.fromkeys(axis.value(place) for place in torch.linspace(*axis.reach, count).tolist())
    return {
        f"std {std:g}": replace(winner, point=replace(winner.point, length=std, groups=()))
        for std in lengths
        if isinstance(std, float)
    }

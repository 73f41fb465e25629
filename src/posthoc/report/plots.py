"""The report's plots. One that a sweep's record or a run's metrics cannot fill is left out."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from posthoc.report.record import Record, ScoredRow
from posthoc.report.sections import Plot, Sections
from posthoc.report.tables import colour_verdict, role_of
from posthoc.units import format_count

Metrics = Sequence[Mapping[str, Any]]
"""The rows of `metrics.jsonl`."""
STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.hashsalt": "posthoc",
}
_MOST_CURVES = 4


def new_axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.9), layout="constrained").add_subplot()
    axes.set(xlabel=x, ylabel=y)
    if x == "samples seen":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def finished(axes: Axes, title: str, caption: str) -> Plot:
    file, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    if labels := axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside upper center", ncols=max(1, min(4, 70 // max(map(len, labels)))))
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Plot(title, caption, file.getvalue())


def _by_calls(record: Record) -> Iterator[Plot]:
    curve = record.curve
    others = [row for row in record.final if row not in curve and row.score is not None and row.calls]
    if not curve or len({row.calls for row in (*curve, *others)}) < 2:
        return
    axes = new_axes("network calls a sample", record.metric.title)
    calls, scores = [row.calls or 0 for row in curve], [row.score or 0 for row in curve]
    margins = [row.margin or 0 for row in curve]
    axes.errorbar(calls, scores, margins, marker="o", capsize=2, elinewidth=0.8, label="the sweep's best")
    for row, marker in zip(others, cycle("sD^vP*X"), strict=False):
        label = role_of(row, record.winner).split(", ")[0]
        axes.errorbar(
            row.calls or 0, row.score or 0, row.margin, fmt=marker, markersize=5, capsize=2, label=label
        )
    axes.set_xscale("log", base=2)
    ticks = sorted({*calls, max(row.calls or 0 for row in (*curve, *others))})
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    if record.metric.lower_is_better and min(scores) > 0:
        axes.set_ylim(bottom=0)
    caption = (
        "On the final samples. posthoc sample --calls N takes the best point of the line within N calls."
    )
    yield finished(axes, "Quality against calls", caption)


def _colours(record: Record) -> Iterator[Plot]:
    colours = record.colour_similarity
    if not colours:
        return
    axes, lags = new_axes("frames after the first", "colours shared with the first frame"), colours["lags"]
    for side, label, colour in (("real", "real", "0.25"), ("generated", "the winner", "C0")):
        if curve := colours[side]:
            mean, deviation = np.array(curve["mean"]), np.array(curve["deviation"])
            axes.plot(mean, color=colour, label=label)
            axes.fill_between(range(lags + 1), mean - deviation, mean + deviation, color=colour, alpha=0.15)
    if lags >= colours["clip_frames"]:
        axes.axvline(colours["clip_frames"] - 1, color="grey", linestyle=":", label="end of a training clip")
    axes.set(xlim=(0, lags), ylim=(0, 1.02))
    axes.locator_params("x", integer=True)
    caption = f"Bands are the deviation among clips. {colour_verdict(colours)}"
    yield finished(axes, "Colour similarity over time", caption)


def _first_round(record: Record) -> list[ScoredRow]:
    return record.rounds[0] if record.rounds else []


def _curves(axes: Axes, rows: Sequence[ScoredRow], x: str, label: Callable[[ScoredRow], str]) -> bool:
    """Draw the curves through the best rows, which come first. False if no curve has two points."""
    curves: dict[str, list[ScoredRow]] = defaultdict(list)
    for row in rows:
        if getattr(row, x) is not None:
            settings = "".join(f", {name} {value}" for name, value in row.settings.items())
            curves[label(row) + settings].append(row)
    drawn = [name for name in curves if len(curves[name]) > 1][:_MOST_CURVES]
    for name in drawn:
        points = sorted(curves[name], key=lambda row: getattr(row, x))
        xs, ys, bars = zip(
            *((getattr(row, x), row.score, row.gap_margin or 0) for row in points), strict=True
        )
        axes.errorbar(xs, ys, bars, marker="o", markersize=4, capsize=2, elinewidth=0.8, label=name)
    return bool(drawn)


def _by_length_and_time(record: Record) -> Iterator[Plot]:
    """Only from a first round that is as large as the final scoring, since a smaller one would mislead."""
    rows = [row for row in _first_round(record) if row.score is not None and row.at and not row.groups]
    if not rows or (rows[0].samples or 0) < (record.winner.samples or 0):
        return
    caption = "On the search's own data."
    if any(row.gap_margin for row in rows):
        caption += " Bars are 95% intervals of the difference from its leader."
    axes = new_axes("EMA length (std)", record.metric.title)
    if _curves(axes, rows, "std", lambda row: f"at {format_count(row.at or 0)}"):
        yield finished(axes, "Score against EMA length", caption)
    axes = new_axes("samples seen", record.metric.title)
    if _curves(axes, rows, "at", lambda row: "plain" if row.std is None else f"std {row.std:g}"):
        yield finished(axes, "Score against stopping point", caption)


def _weights(record: Record) -> Iterator[Plot]:
    axes, runs = new_axes(record.unit, "weight in the winner"), defaultdict(list)
    for row in record.checkpoints:
        runs[row.title].append((row.at, row.weight))
    for number, (title, points) in enumerate(runs.items()):
        label = title if len(runs) > 1 else ""
        axes.stem(*zip(*points, strict=True), linefmt=f"C{number}-", basefmt="none", label=label)
    axes.axhline(0, color="grey", linewidth=0.5)
    yield finished(axes, "Each checkpoint's weight", "The winner is the sum of the checkpoints times these.")


def _by_step(record: Record) -> Iterator[Plot]:
    """The first round of the winner's run: single checkpoints as dots, and means as lines over their span."""
    run, axes = record.winner.run, new_axes(record.unit, record.metric.title)
    rows = [row for row in _first_round(record) if row.run == run and row.at and row.score is not None]
    rows = [row for row in rows if row.strength == 1 and row.std is None]
    singles = sorted((row.at, row.score) for row in rows if not row.coefficients)
    spans = [(row.score, row.coefficients[0][0], row.at) for row in rows if row.coefficients]
    if singles and spans:
        axes.plot(*zip(*singles, strict=True), "o:", markersize=4, label="single checkpoints")
        axes.hlines(*zip(*spans, strict=True), color="C1", linewidth=1, label="means, over their span")
        yield finished(axes, "Score along the run", "On the search's first few examples, the same for all.")


def _training(metrics: Metrics, names: Sequence[str], title: str, caption: str) -> Iterator[Plot]:
    axes = new_axes("samples seen", names[0].removeprefix("score/") if len(names) == 1 else "loss")
    for name in names:
        points = np.array([(row["samples"], row[name]) for row in metrics if row.get(name) is not None])
        # Means over windows keep a long run's curve legible and its file small.
        points = np.array([part.mean(0) for part in np.array_split(points, min(len(points), 200))])
        marker, label = "o" if len(points) < 30 else "", name if len(names) > 1 else ""
        axes.plot(*points.T, marker=marker, markersize=4, label=label)
    yield finished(axes, title, caption)


def training_plots(metrics: Metrics) -> Iterator[Plot]:
    logged = dict.fromkeys(name for row in metrics for name, value in row.items() if value is not None)
    if losses := [name for name in logged if name.partition("/")[0] == "loss"]:
        yield from _training(metrics, losses, "Training loss", "On the training data.")
    for name in logged:
        if name.startswith("score/") and not name.startswith("score/best"):
            caption = "Of the first tracked average. Compare its points only with each other."
            yield from _training(metrics, [name], "Score during training", caption)


def draw_plots(record: Record, sections: Sections) -> list[Plot]:
    """Those that the record can fill, and then the sweep's own."""
    usual = (_weights, _by_step) if record.checkpoints else (_colours, _by_calls, _by_length_and_time)
    with matplotlib.rc_context(STYLE):
        plots = [plot for draw in usual for plot in draw(record)]
        return plots + [plot for draw in sections.plots for plot in draw()]

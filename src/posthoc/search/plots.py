"""The report's plots. One that a sweep's record or a run's metrics cannot fill is left out."""

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from posthoc.units import format_count

Row = Mapping[str, Any]
_STYLE: Any = {
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
    "svg.hashsalt": "posthoc",
}
_LENGTH = "EMA length (std)"
_MOST_CURVES = 4


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes


def _axes(x: str, y: str) -> Axes:
    axes = Figure(figsize=(5.2, 3.9), layout="constrained").add_subplot()
    axes.set(xlabel=x, ylabel=y)
    if x == "samples seen":
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return axes


def _plot(axes: Axes, title: str, caption: str) -> Plot:
    file, figure = io.BytesIO(), axes.figure
    assert isinstance(figure, Figure)
    if labels := axes.get_legend_handles_labels()[1]:
        figure.legend(loc="outside upper center", ncols=max(1, min(4, 70 // max(map(len, labels)))))
    figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Plot(title, caption, file.getvalue())


def _variant(row: Row, defaults: Row) -> str:
    """All that sets a candidate apart, but for its length and stopping point."""
    changed = [f"{name} {value}" for name, value in row["settings"].items() if value != defaults.get(name)]
    if guide := row["guide"]:
        changed.append(f"guide {guide['std']:g} at {format_count(guide['at'])}")
    return "".join(f", {part}" for part in changed)


def _curves(axes: Axes, rows: Sequence[Row], x: str, label: Callable[[Row], str], shortest: int) -> bool:
    """Draw the longest curve and the best ones; `rows` come best first. False if there are none."""
    curves: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if row[x] is not None:
            curves[label(row)].append(row)
    best = [name for name in curves if len(curves[name]) >= shortest]
    for name in list(dict.fromkeys([*sorted(best, key=lambda name: -len(curves[name]))[:1], *best]))[
        :_MOST_CURVES
    ]:
        points = sorted(curves[name], key=lambda row: row[x])
        xs, ys, bars = zip(*((row[x], row["score"], row["gap_margin"] or 0) for row in points), strict=True)
        axes.errorbar(xs, ys, bars, marker="o", markersize=4, capsize=2, elinewidth=0.8, label=name)
    return bool(best)


def _by_length(record: Row, rows: Sequence[Row], score: str, title: str, caption: str) -> Iterator[Plot]:
    axes, defaults = _axes(_LENGTH, score), record["defaults"]
    if not _curves(
        axes, rows, "std", lambda row: f"at {format_count(row['at'])}{_variant(row, defaults)}", 2
    ):
        return
    plain = [row for row in rows if row["std"] is None and not _variant(row, defaults)]
    if plain:
        last = max(plain, key=lambda row: row["at"])
        axes.axhline(last["score"], color="0.35", linestyle="--", linewidth=1.2, label="plain weights")
    yield _plot(axes, title, caption)


def _by_time(record: Row, rows: Sequence[Row], caption: str) -> Iterator[Plot]:
    axes = _axes("samples seen", record["metric"]["title"])

    def label(row: Row) -> str:
        return ("plain" if row["std"] is None else f"std {row['std']:g}") + _variant(row, record["defaults"])

    if _curves(axes, rows, "at", label, 2):
        yield _plot(axes, "Score against stopping point", caption)


def _map(record: Row, rows: Sequence[Row], setting: str) -> Iterator[Plot]:
    def level(row: Row) -> tuple[bool, Any]:
        return setting == "guidance" and bool(row["guide"]), row["settings"][setting]

    stds = sorted({row["std"] for row in rows}, key=lambda std: std or 0)
    levels = list(dict.fromkeys(map(level, rows)))
    if all(isinstance(value, int | float) for _, value in levels):
        levels.sort()
    if len(levels) < 2:
        return
    cells = np.full((len(levels), len(stds)), np.nan)
    for row in reversed(rows):
        cells[levels.index(level(row)), stds.index(row["std"])] = row["score"]
    # Shading by rank keeps one very bad cell from flattening the rest.
    sign = 1 if record["metric"]["lower_is_better"] else -1
    ranks = np.where(np.isnan(cells), np.nan, (sign * cells).ravel().argsort().argsort().reshape(cells.shape))
    axes = _axes(_LENGTH, setting)
    axes.pcolormesh(
        ranks, cmap="Blues_r", vmin=-0.2 * np.nanmax(ranks), vmax=1.15 * np.nanmax(ranks), edgecolor="w"
    )
    for y, x in np.argwhere(~np.isnan(cells)):
        colour = "white" if ranks[y, x] < 0.35 * np.nanmax(ranks) else "black"
        axes.text(
            x + 0.5, y + 0.5, f"{cells[y, x]:.4g}", ha="center", va="center", fontsize=6.5, color=colour
        )
    axes.set_xticks(
        np.arange(len(stds)) + 0.5, ["plain" if std is None else f"{std:g}" for std in stds], fontsize=8
    )
    axes.set_yticks(
        np.arange(len(levels)) + 0.5, [f"{'auto ' * auto}{value}" for auto, value in levels], fontsize=8
    )
    caption = "The best score in each cell; darker is better. Blank cells were not tried."
    yield _plot(axes, f"Length by {setting}", caption)


def _predicted_error(rows: Sequence[Row]) -> Iterator[Plot]:
    errors: dict[int, dict[float, float]] = defaultdict(dict)
    for row in rows:
        if row["predicted_error"] is not None:
            errors[row["at"]][row["std"]] = row["predicted_error"]
    axes = _axes(_LENGTH, "predicted error")
    for at in sorted(errors, reverse=True)[:_MOST_CURVES]:
        axes.plot(
            *zip(*sorted(errors[at].items()), strict=True),
            marker="o",
            markersize=4,
            label=f"at {format_count(at)}",
        )
    if errors:
        caption = "Distance from a directly tracked average: 0 is exact, 1 as far as the plain weights."
        yield _plot(axes, "Predicted reconstruction error", caption)


def _training(metrics: Sequence[Row], names: Sequence[str], title: str, caption: str) -> Iterator[Plot]:
    axes = _axes("samples seen", names[0].removeprefix("score/") if len(names) == 1 else "loss")
    for name in names:
        points = np.array([(row["samples"], row[name]) for row in metrics if row.get(name) is not None])
        # Means over windows keep a long run's curve legible and its file small.
        points = np.array([part.mean(0) for part in np.array_split(points, min(len(points), 200))])
        axes.plot(
            *points.T,
            marker="o" if len(points) < 30 else "",
            markersize=4,
            label=name if len(names) > 1 else "",
        )
    yield _plot(axes, title, caption)


def _all(record: Row, metrics: Sequence[Row]) -> Iterator[Plot]:
    rows, screen = (
        [row for row in found if row["score"] is not None and not row["groups"]]
        for found in (record["rounds"][0], record["screen"])
    )
    count = record["rounds"][0][0]["samples"]
    caption = f"The search's first round{f', {count:,} samples each' if count else ''}."
    if any(row["gap_margin"] for row in rows):
        caption += " Bars are 95% intervals of the difference from its leader."
    yield from _by_length(record, rows, record["metric"]["title"], "Score against EMA length", caption)
    for setting in record["defaults"]:
        yield from _map(record, rows, setting)
    yield from _by_time(record, rows, caption)
    yield from _by_length(
        record, screen, "held-out loss", "Held-out loss", "At fixed noise. It cannot see guidance."
    )
    yield from _predicted_error([*rows, *screen])
    logged = dict.fromkeys(name for row in metrics for name, value in row.items() if value is not None)
    if losses := [name for name in logged if name.partition("/")[0] == "loss"]:
        yield from _training(metrics, losses, "Training loss", "")
    for name in logged:
        if name.startswith("score/") and not name.startswith("score/best"):
            yield from _training(metrics, [name], "Score during training", "Of the first tracked average.")


def draw_plots(record: Row, metrics: Sequence[Row] = ()) -> list[Plot]:
    with matplotlib.rc_context(_STYLE):
        return list(_all(record, metrics))

"""A comparison's CSV and its plot."""

import csv
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from posthoc.errors import PosthocError, printable
from posthoc.scoring.evaluation import Name
from posthoc.storage.replacing import Recogniser, check_output, replacing
from posthoc.units import format_calls

Comparison = Mapping[str, Any]
_COLUMNS = (
    *("model", "calls", "metric", "samples", "score", "margin", "gap", "gap_margin", "tie"),
    *("agreement", "agreement_margin", "copies", "copies_margin", "second_judge", "second_judge_margin"),
)
_ENCODING = "utf-8-sig"  # Excel reads UTF-8 only after a byte order mark.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|\s")
_NUMBER_OR_DATE = re.compile(
    r"(?=.*\d)([\d\s.,:/%$()+\-e]|jan|feb|mar(ch)?|apr(il)?|may|june?|july?|aug|sept?|oct|nov|dec|[ap]m)+|true|false",
    re.IGNORECASE,
)
_PLOT_FORMATS = (".png", ".svg", ".pdf")
_PLOT_TITLE = "Made by posthoc compare"
_LONGEST_LABEL = 40


def as_cell(value: Any) -> Any:
    """An apostrophe stops a spreadsheet from running text as a formula, or reading `007` as 7."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if _FORMULA.match(text) or _NUMBER_OR_DATE.fullmatch(text) else text


def _write_csv(record: Comparison, path: Path, suffix: str) -> None:
    shared = {"metric": record["metric"]["title"], "samples": record["samples"]}
    with path.open("w", encoding=_ENCODING, newline="") as file:
        # All text is quoted, since a spreadsheet may also split at semicolons or spaces.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(_COLUMNS)
        writer.writerows([as_cell((shared | row).get(key)) for key in _COLUMNS] for row in record["rows"])


def _is_our_csv(path: Path) -> bool:
    with path.open(encoding=_ENCODING, newline="") as file:
        return tuple(next(csv.reader(file))) == _COLUMNS


def _label(row: Comparison) -> str:
    name = " ".join(printable(row["model"]).split())
    name = name if len(name) <= _LONGEST_LABEL else f"...{name[-_LONGEST_LABEL:]}"
    agreement = f", {row['agreement']:.0%} agreement" if "agreement" in row else ""
    return f"{name}\n{format_calls(row['calls'])}{agreement}"


def _write_plot(record: Comparison, path: Path, suffix: str) -> None:
    import matplotlib  # It takes half a second to import.
    from matplotlib.figure import Figure

    from posthoc.report.plots import STYLE

    rows, metric = record["rows"], record["metric"]
    # In an SVG, text stays text, so the viewer's fonts draw any script.
    with matplotlib.rc_context(STYLE | {"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 1.3 + 0.55 * len(rows)), layout="constrained")
        scores, gaps = figure.subplots(1, 2, sharey=True)
        for axes, value, margin in ((scores, "score", "margin"), (gaps, "gap", "gap_margin")):
            values, margins = [row[value] for row in rows], [row[margin] or 0 for row in rows]
            axes.errorbar(values, range(len(rows)), xerr=margins, fmt="o", capsize=3)
        scores.set_yticks(range(len(rows)), [_label(row) for row in rows])
        scores.set_ylim(len(rows) - 0.5, -0.5)
        direction = "lower" if metric["lower_is_better"] else "higher"
        scores.set_xlabel(f"{printable(metric['title'])}; {direction} is better")
        gaps.axvline(0, color="grey", linewidth=0.8, zorder=0)
        gaps.set_xlabel("behind the best by, paired seed by seed")
        figure.suptitle(f"{record['samples']:,} samples each, on the same seeds, with 95% intervals")
        figure.savefig(path, format=suffix[1:], dpi=150, metadata={"Title": _PLOT_TITLE})


def _is_our_plot(path: Path) -> bool:
    return _PLOT_TITLE.encode() in path.read_bytes()


@dataclass
class ComparisonFiles:
    csv: Name | None
    plot: Name | None
    inputs: Sequence[Name | None]

    def _wanted(self) -> Iterator[tuple[Path, str, Recogniser, Callable[[Comparison, Path, str], None]]]:
        if self.csv:
            yield Path(self.csv), "--csv", _is_our_csv, _write_csv
        if self.plot:
            yield Path(self.plot), "--plot", _is_our_plot, _write_plot

    def check(self) -> None:
        """Refuse, before any sampling, what may not be written."""
        if self.plot and Path(self.plot).suffix.lower() not in _PLOT_FORMATS:
            raise PosthocError(f"--plot is {self.plot}. Give a name that ends in .png, .svg or .pdf.")
        if self.csv and self.plot and Path(self.csv).resolve() == Path(self.plot).resolve():
            raise PosthocError(f"--csv and --plot both name {self.plot}. Give each its own file.")
        for path, flag, ours, _ in self._wanted():
            if path.is_dir():
                raise PosthocError(f"{path} is a folder, and {flag} takes a file.")
            check_output(path, ours, inputs=self.inputs, flag=flag)

    def write(self, record: Comparison) -> None:
        for path, flag, ours, write in self._wanted():
            with replacing(path, ours, inputs=self.inputs, flag=flag) as draft:
                write(record, draft, path.suffix.lower())

"""What a checkpoint's name says: its run, its step or epoch, its figure, and whether it is best or last."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from posthoc.ema.checkpoint import Figure
from posthoc.ema.finding.figures import HIGHER_IS_BETTER, LOWER_IS_BETTER, figure
from posthoc.errors import PosthocError
from posthoc.weights.files import SUFFIXES

DEFAULT_RUN = "checkpoint"
MARK = re.compile(r"(?i)(?<![a-z])(best|last|latest|final)(?![a-z])")
SEPARATORS = "-_.= "

_STEP = re.compile(r"(?i)(?:global_?)?(?:step|iter(?:ation)?)s?[=_-]?((?:\d+\.)?\d+[km](?![a-z])|\d+)")
_EPOCH = re.compile(r"(?i)(?:epochs?|(?<![a-z])ep)[=_-]?(\d+)[_-]?")
_METRIC = rf"(?:(?:val|valid|eval|test|train)[_-]?)?(?:{LOWER_IS_BETTER}|{HIGHER_IS_BETTER})"
# `mae_100` is step 100 of a model called mae, so a whole number counts only after `=` or beside a step.
_FIGURE = re.compile(rf"(?i)(?<![a-z])({_METRIC})(?:[=_-]?(-?\d+\.\d+)|=(-?\d+))[_-]?")
_WHOLE_FIGURE = re.compile(rf"(?i)(?<![a-z])({_METRIC})[_-]?(\d+)[_-]?")
_FIGURE_AFTER_NUMBER = re.compile(rf"(?i)(?<=\d)[_-]({_METRIC})(\d+)$")
_SETTING = re.compile(r"(?i)[a-z_]+=[\d.]*[_-]?")
_DATE = re.compile(r"(?<!\d)20\d\d-?[01]\d-?[0-3]\d[_T-]\d\d[-:_]?\d\d[-:_]?\d\d(?!\d)[_-]?")
_TRAILING_DECIMAL = re.compile(r"(?<=\d)[-_]\d+\.\d+$")  # Keras' habit: weights.03-0.52
_LAST_NUMBER = re.compile(r"(?<![\d.])\.?((?:\d+\.)?\d+[kK](?![a-zA-Z])|\d+)\D*$")
_PART = re.compile(r"(.+)_(high_noise|low_noise|clip_l|clip_g|t5xxl)(|(?<=noise)-(?:step)?\d+)", re.DOTALL)


@dataclass
class Name:
    run: str
    variant: str = ""  # dates, settings and endings: they tell runs apart, or else change with every file
    step: int | None = None
    epoch: int | None = None
    number: int | None = None  # without a label, so it may count either
    date: str | None = None  # in digits that sort
    figure: Figure | None = None
    marks: frozenset[str] = frozenset()

    @property
    def numbered(self) -> bool:
        return (self.step, self.epoch, self.number) != (None, None, None)


def split_suffix(path: Path) -> tuple[str, str]:
    """The stem and the weight file's suffix. `model.500` and `loss0.25` have none."""
    suffix = next((suffix for suffix in SUFFIXES if path.name.endswith(suffix)), "")
    return path.name.removesuffix(suffix), suffix


def split_part(stem: str) -> tuple[str, str | None]:
    """`NAME_high_noise` is a part of `NAME`, as are the text encoders that kohya saves beside SD3.

    musubi trains each expert apart, and counts after the name: `NAME_high_noise-000001`.
    """
    named = _PART.fullmatch(stem)
    return (named[1] + named[3], named[2]) if named else (stem, None)


def digits(date: object) -> str | None:
    """A date's digits, which sort as dates of one form do."""
    return (re.sub(r"\D", "", date) or None) if isinstance(date, str) else None


def _count(text: str) -> int:
    """`1500`, `1.5k` or `2M`."""
    factor = {"k": 10**3, "m": 10**6}.get(text[-1].lower())
    return int(Decimal(text[:-1]) * factor) if factor else int(text)


def _cut(pattern: re.Pattern[str], text: str) -> tuple[str, list[re.Match[str]]]:
    return pattern.sub("", text), list(pattern.finditer(text))


def _by_pattern(stem: str, pattern: str) -> tuple[str, int | None]:
    try:
        found = re.search(pattern, stem)
        if found and not found[1].strip().isdecimal():
            raise ValueError(f"in '{stem}' it finds '{found[1]}'")
        return (stem[: found.start()], int(found[1])) if found else (stem, None)
    except Exception as error:  # A pattern may fail to compile, or lack its group, in many ways.
        raise PosthocError(f"--step_pattern needs one group of digits, like 'it(\\d+)': {error}.") from None


def _validation_figure(found: list[re.Match[str]]) -> Figure | None:
    for match in sorted(found, key=lambda match: not match[1].lower().startswith(("val", "eval"))):
        if not match[1].lower().startswith("train"):
            return figure(match[1], float(match[match.lastindex or 0]))
    return None


def parse_name(stem: str, pattern: str | None = None) -> Name:
    """`unet2-500` is number 500 of the run `unet2`. `pattern` is a regular expression for the step."""
    marks = frozenset("best" if word.lower() == "best" else "last" for word in MARK.findall(stem))
    name, ending = Name("", marks=marks), ""
    text, dates = _cut(_DATE, stem)
    text, figures = _cut(_FIGURE, text)
    if pattern:
        text, name.step = _by_pattern(stem, pattern)
        text = _FIGURE.sub("", _DATE.sub("", text)).removesuffix("step")
    elif found := _STEP.search(text):
        name.step = _count(found[1])
        text, ending = text[: found.start()], _EPOCH.sub("", text[found.end() :])
    if found := _EPOCH.search(text):
        name.epoch = None if pattern else int(found[1])
        text, ending = text[: found.start()], text[found.end() :] + ending
        if name.step is None and not pattern and re.fullmatch(r"\d{1,18}", ending):
            name.number, ending = int(ending), ""
    if name.numbered:
        ending, whole = _cut(_WHOLE_FIGURE, ending)
        figures += whole
    else:
        text, whole = _cut(_FIGURE_AFTER_NUMBER, text)
        figures += whole
    text, settings = _cut(_SETTING, text)
    if not name.numbered and not pattern:
        text, decimals = _cut(_TRAILING_DECIMAL, text)
        settings += decimals
        if found := _LAST_NUMBER.search(text):
            name.number = _count(found[1])
            text = text[: found.start()] + text[found.end(1) :]
    name.run = text.strip(SEPARATORS) or DEFAULT_RUN
    variant = "".join(match[0] for match in dates + settings) + MARK.sub("", ending)
    name.variant = variant.strip(SEPARATORS)
    name.date = digits(dates[0][0]) if dates and not pattern else None
    name.figure = _validation_figure(figures)
    return name

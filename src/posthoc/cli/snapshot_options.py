"""The options that say how to read a folder of snapshots, and lists of numbers."""

from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any

import click

from posthoc.errors import PosthocError
from posthoc.units import parse_count

_MAX_LIST = 10_000
_MAX_EXPONENT = 300  # of ten, which float64 still holds


def _decimal(word: str) -> Decimal:
    try:
        number = Decimal(word)
        if number.is_finite() and abs(number.adjusted()) <= _MAX_EXPONENT:
            return number
    except InvalidOperation:
        pass
    raise PosthocError(f"'{word}' is not a number, or is far too large or small.")


def parse_list(text: str, parse: Callable[[str], Any] = _decimal) -> list[float]:
    """`0.01,0.02,...,0.05`: the dots go on with the step before them, in exact decimals."""
    words = [word.strip().replace("\u2026", "...") for word in text.split(",")]
    values: list[Decimal] = []
    for index, word in enumerate(words):
        if word != "...":
            values.append(Decimal(parse(word)))
            continue
        if index < 2 or index == len(words) - 1 or "..." in (*words[index - 2 : index], words[index + 1]):
            raise PosthocError("'...' needs two numbers before it and one after, as in 0.01,0.02,...,0.05.")
        start, step = values[-1], values[-1] - values[-2]
        steps = (Decimal(parse(words[index + 1])) - start) / step if step else Decimal(0)
        if not 1 <= steps <= _MAX_LIST or steps != steps.to_integral_value():
            raise PosthocError(
                f"{words[index + 1]} is not 1 to {_MAX_LIST:,} whole steps of {step} from {start}."
            )
        values += [start + step * count for count in range(1, int(steps))]
    return [float(value) for value in values]


class Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except PosthocError as error:
            self.fail(str(error), param, ctx)


NUMBERS = Parsed("list", parse_list)
COUNTS = Parsed("list", lambda text: parse_list(text, parse_count))
COUNT = Parsed("count", parse_count)
POSITIVE = click.IntRange(min=1)

_READ_OPTIONS = (
    click.option("--inprefix", "prefix", help="The run to read, where the folder holds several."),
    click.option("--instd", "stds", type=NUMBERS, help="Read only the snapshots with these stds."),
    click.option(
        "--training_batch",
        "--training-batch",
        type=POSITIVE,
        help="The run's batch size: an EDM2 pickle's time is its multiple in the file name's thousand.",
    ),
    click.option("--sigma_rels", "--sigma-rels", type=NUMBERS, help="ema-pytorch: the widths, in order."),
    click.option("--update_every", "--update-every", type=POSITIVE, help="ema-pytorch: as in training."),
    click.option("--key", help="Where a torch checkpoint keeps the weights, if it holds several sets."),
    click.option("--step_pattern", "--step-pattern", metavar="REGEX", help="Finds the step in a name."),
    click.option("--skip-bad", "--skip_bad", is_flag=True, help="Go on without damaged snapshots."),
    click.option("--tensorwise", is_flag=True, help="Average an adapter's tensors apart, not its effect."),
)


def read_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the keyword arguments of `SnapshotSet.open`."""
    for option in reversed(_READ_OPTIONS):
        function = option(function)
    return function


def format_error(error: float | None) -> str:
    return "unknown" if error is None else f"{error:.2g}"

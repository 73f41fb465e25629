"""A program of the user's, which is given a candidate's path and prints its score."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from posthoc.errors import PosthocError, suggestion
from posthoc.search.scores.base import Trial
from posthoc.search.scores.function import Function, OwnScore, values_of
from posthoc.search.scores.program import Program

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_LONGEST_LITERAL = 10_000


class CommandScore(OwnScore):
    """It prints last a number, a JSON list with one for each example, or JSON that has `metric` in it."""

    def __init__(
        self,
        command: str,
        maximize: bool,
        metric: str | None = None,
        timeout: float | None = None,
        recompute: Function | None = None,
    ) -> None:
        self._program, self._metric = Program(command, timeout=timeout), metric
        super().__init__(maximize, recompute, [self._program.identity, metric])
        self.name = self.title = metric or "score"
        self.data = f"what the command reads: {command}"

    def whole(self, trial: Trial) -> Tensor:
        with trial.on_disk() as path:
            output = self._program.run({"{}": path})
        result = _last_value(output, self._program.name)
        if isinstance(result, dict):
            result = _figure_in(result, self._metric, self._program.name)
        elif self._metric:
            raise PosthocError(
                f"'{self._program.name}' printed {result!r:.60}, not JSON with '{self._metric}' in it. "
                "Leave out --metric."
            )
        return values_of(result, f"'{self._program.name}' printed")


def _last_value(output: str, program: str) -> Any:
    """The last line, or the indented JSON that ends with it."""
    lines = _COLOUR.sub("", output).strip().splitlines() or [""]
    last = lines[-1].strip()
    with suppress(ValueError):
        return float(last)
    unindented = [number for number, line in enumerate(lines) if line.startswith(("{", "["))]
    for text in (last, *("\n".join(lines[number:]) for number in unindented[-1:])):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    if last.startswith("{") and len(last) < _LONGEST_LITERAL:  # As `print(trainer.evaluate())` gives.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(last)
    raise PosthocError(f"the last line that '{program}' printed is {last!r:.80}, not a number or JSON.")


def _figures(tree: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Its numbers and lists, by their keys with dots between."""
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _figures(value, f"{prefix}{key}.")
        elif isinstance(value, int | float | list):
            yield f"{prefix}{key}", value


def _figure_in(tree: dict[Any, Any], metric: str | None, program: str) -> Any:
    """`metric` may leave out the outer keys, as long as only one figure fits."""
    figures = dict(_figures(tree))
    if metric in figures:
        return figures[metric]
    fitting = [name for name in figures if metric is None or name.endswith(f".{metric}")]
    if len(fitting) == 1:
        return figures[fitting[0]]
    if fitting:
        raise PosthocError(
            f"'{program}' printed several figures. Name the score with --metric.{suggestion('', fitting)}"
        )
    raise PosthocError(f"'{program}' printed no figure '{metric or ''}'.{suggestion(metric or '', figures)}")

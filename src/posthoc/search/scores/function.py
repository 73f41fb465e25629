"""The user's own function of a candidate: of its state dict, its path or its loaded model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posthoc.ema.point import Weights
from posthoc.errors import PosthocError
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.transformers.loading import LoadedModel

Function = Callable[..., Any]
_MOST_FIGURES = 4
"""So few values are sooner a loss and an accuracy than one figure for each example."""


def values_of(result: Any, source: str = "score returned", expected: int | None = None) -> Tensor:
    """A number or one for each example, as a vector. `source` begins the message for anything else."""
    try:
        values = torch.as_tensor(result, dtype=torch.float64).detach().cpu().squeeze()
    except (TypeError, ValueError, RuntimeError, OverflowError):
        values = torch.empty(0)
    if not values.numel():
        raise PosthocError(f"{source} {result!r:.60}; it should return a number, or one for each example.")
    if expected is not None:
        if values.numel() != expected:
            raise PosthocError(f"score was given {expected} examples and returned {values.numel()} values.")
        return values.flatten()
    is_short_tuple = isinstance(result, tuple) and 1 < len(result) < FEWEST_EXAMPLES
    if is_short_tuple or min(values.shape, default=np.inf) <= _MOST_FIGURES:
        raise PosthocError(
            f"{source} {' x '.join(map(str, values.shape))} values, which look like several figures, such as "
            "a loss and an accuracy. Give only the one to rank by: a number, or one for each example."
        )
    return values.flatten()


def _code_of(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    constants = [item for item in code.co_consts if isinstance(item, int | float | str)] if code else []
    return [getattr(function, "__qualname__", ""), code and code.co_code.hex(), constants]


class OwnScore(Score):
    """The user's code, with their function for BatchNorm's statistics. What it reads cannot be seen."""

    def __init__(self, maximize: bool, recompute: Function | None, identity: list[Any]) -> None:
        self.maximize, self._recompute = maximize, recompute
        self.statistics_cost = 0 if recompute else None
        self.identity = [*identity, _code_of(recompute)]

    def statistics(self, trial: Trial) -> Weights:
        assert self._recompute
        state = self._recompute(trial.weights())
        if not isinstance(state, Mapping):
            raise PosthocError(f"recompute returned {state!r:.60}; it should return the model's state dict.")
        return dict(state)


class FunctionScore(OwnScore):
    def __init__(
        self,
        score: Function,
        maximize: bool,
        examples: int | None = None,
        confirm: Function | None = None,
        recompute: Function | None = None,
        takes: str | LoadedModel = "weights",
    ) -> None:
        """`takes` is "weights", "path", or the model that each candidate is put into."""
        if not callable(score):
            raise PosthocError(f"score is {score!r:.60}, but it should be a function of a state dict.")
        if examples is not None and (confirm or examples < FEWEST_EXAMPLES):
            raise PosthocError(
                f"examples must be at least {FEWEST_EXAMPLES}. Their last third judges the winner, "
                "in place of confirm."
            )
        form = takes if isinstance(takes, str) else "model"
        super().__init__(maximize, recompute, [_code_of(score), _code_of(confirm), examples, form])
        self._score, self._confirm, self._takes = score, confirm, takes
        self.name = self.title = getattr(score, "__name__", "score").replace("<lambda>", "score")
        self.data = f"what the function {self.name} reads"
        self.examples, self.confirms = examples, confirm is not None

    @contextmanager
    def _given(self, trial: Trial) -> Iterator[Any]:
        if isinstance(self._takes, LoadedModel):
            yield self._takes.open(trial)
        elif self._takes == "path":
            with trial.on_disk() as path:
                yield str(path.absolute())
        else:
            yield trial.weights()

    def part(self, trial: Trial, examples: range) -> Tensor:
        with self._given(trial) as candidate:
            return values_of(self._score(candidate, examples, **trial.settings), expected=len(examples))

    def whole(self, trial: Trial) -> Tensor:
        with self._given(trial) as candidate:
            return values_of(self._score(candidate, **trial.settings))

    def confirm(self, trial: Trial) -> Tensor:
        assert self._confirm
        with self._given(trial) as candidate:
            return values_of(self._confirm(candidate, **trial.settings), "confirm returned")

    def close(self) -> None:
        if isinstance(self._takes, LoadedModel):
            self._takes.close()

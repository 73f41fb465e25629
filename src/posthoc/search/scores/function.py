"""The user's own function of a state dict."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from posthoc.config.scoring import scoring_targets
from posthoc.config.targets import Importer
from posthoc.ema.point import Weights
from posthoc.errors import PosthocError
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial

Function = Callable[..., Any]


def _values(result: Any, expected: int | None = None) -> Tensor:
    try:
        values = torch.as_tensor(result, dtype=torch.float64).detach().cpu().flatten()
    except (TypeError, ValueError, RuntimeError):
        values = torch.empty(0)
    if not len(values):
        raise PosthocError(
            f"score returned {result!r:.60}; it should return a number, or one for each example."
        )
    if expected is not None and len(values) != expected:
        raise PosthocError(f"score was given {expected} examples and returned {len(values)} values.")
    return values


def _code_of(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    constants = [item for item in code.co_consts if isinstance(item, int | float | str)] if code else []
    return [getattr(function, "__qualname__", ""), code and code.co_code.hex(), constants]


class FunctionScore(Score):
    def __init__(
        self,
        score: Function,
        maximize: bool,
        examples: int | None = None,
        confirm: Function | None = None,
        recompute: Function | None = None,
    ) -> None:
        if not callable(score):
            raise PosthocError(f"score is {score!r:.60}, but it should be a function of a state dict.")
        if examples is not None and (confirm or examples < FEWEST_EXAMPLES):
            raise PosthocError(
                f"examples must be at least {FEWEST_EXAMPLES}. Their last third judges the winner, "
                "in place of confirm."
            )
        self._score, self._confirm, self._recompute = score, confirm, recompute
        self.name = self.title = getattr(score, "__name__", "score").replace("<lambda>", "score")
        self.data = f"what the function {self.name} reads"
        self.maximize, self.examples, self.confirms = maximize, examples, confirm is not None
        self.statistics_cost = 0 if recompute else None
        self.identity = [*map(_code_of, (score, confirm, recompute)), examples]

    @classmethod
    def named(
        cls, functions: Mapping[str, Any], importer: Importer, maximize: bool, examples: int | None
    ) -> "FunctionScore":
        """Of `score`, `confirm` and `recompute`, each may be given as FILE.py:NAME."""
        found = {key: importer.find(one) if isinstance(one, str) else one for key, one in functions.items()}
        score = cls(maximize=maximize, examples=examples, **found)
        score.identity.append(importer.fingerprint(scoring_targets(*functions.values())))
        return score

    def part(self, trial: Trial, examples: range) -> Tensor:
        return _values(self._score(trial.weights(), examples, **trial.settings), len(examples))

    def whole(self, trial: Trial) -> Tensor:
        return _values(self._score(trial.weights(), **trial.settings))

    def confirm(self, trial: Trial) -> Tensor:
        assert self._confirm
        return _values(self._confirm(trial.weights(), **trial.settings))

    def statistics(self, trial: Trial) -> Weights:
        assert self._recompute
        if not isinstance(state := self._recompute(trial.weights()), Mapping):
            raise PosthocError(f"recompute returned {state!r:.60}; it should return the model's state dict.")
        return dict(state)

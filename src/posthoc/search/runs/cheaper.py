"""The end of a denoising model's search: at each cost, the best of samplers that are fitted to its choice."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from posthoc import distributed
from posthoc.families.diffusion.fitting import SamplerFitting
from posthoc.methods.fitting.stored import Fitted
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.scorer import SEARCH_SEEDS
from posthoc.search.runs.evaluator import Evaluator
from posthoc.search.runs.sampler_space import SamplerSpace
from posthoc.search.space import Candidate
from posthoc.tasks.settings import USUAL_CALLS

_FITTING_SEEDS = 3 * SEARCH_SEEDS
_FEWEST_NOISES, _MOST_NOISES, _SAMPLES_A_NOISE = 16, 64, 20
_FEWEST_TRIALS, _MOST_TRIALS, _SAMPLES_A_TRIAL = 2, 14, 80
"""The fit grows with the allowance, so that it takes a steady share of the sweep."""
_DEAR = 8
"""With more calls than this, the exact levels matter less, and fewer are tried."""
_ENTRANTS = 6
_REAL_PICTURES_A_NOISE = 2


def costs_within(limit: int) -> list[int]:
    """The calls that get a sampler, from the most down: the limit, then powers of two."""
    lowest = 1 if limit <= 8 else 2
    return [limit, *(calls for calls in (16, 8, 4, 2, 1) if lowest <= calls < limit)]


@dataclass
class CheaperSamplers:
    """Every rank makes every call."""

    evaluator: Evaluator
    space: SamplerSpace
    allowance: int
    """The samples that it may score."""
    size: int
    """The samples of each entrant."""
    scored: dict[Candidate, Outcome] = field(default_factory=dict)

    @property
    def spent(self) -> int:
        return self.size * len(self.scored)

    def best_at_each(self, choice: Candidate, costs: Sequence[int], has_grain: bool) -> dict[int, Candidate]:
        """By their costs. At the choice's own cost there is one only if that can improve on it."""
        teacher = self._best_of([choice, *self._with_twice_the_steps(choice)], self.allowance // len(costs))
        most = (teacher.calls or 0) if has_grain else (teacher.calls or 0) - 1
        costs = [calls for calls in costs if calls <= min(most, USUAL_CALLS)]
        fitted, best = self._fitted(teacher, costs), {}
        for place, calls in enumerate(costs):
            entrants = [self._candidate(teacher, one) for one in fitted[calls]]
            entrants += self.space.rivals_at(choice, calls)
            best[calls] = self._best_of(entrants, (self.allowance - self.spent) // (len(costs) - place))
        return best

    def _with_twice_the_steps(self, choice: Candidate) -> list[Candidate]:
        """A strong model gains from them, while a weak one is often best with its coarse steps."""
        if (choice.calls or 0) > USUAL_CALLS:
            return []
        steps = choice.settings.get("steps") or dict(self.space.model.settings)["steps"]
        return [self.space.changed(choice, steps=2 * steps)]

    def _best_of(self, entrants: Sequence[Candidate], allowance: int) -> Candidate:
        """Of as many as the allowance pays for. They come the likeliest first."""
        entrants = list(dict.fromkeys(entrants))[: min(_ENTRANTS, max(1, allowance // self.size))]
        if len(entrants) == 1:
            return entrants[0]
        self.scored |= zip(entrants, self.evaluator.measure(entrants, self.size), strict=True)
        return min(entrants, key=lambda one: self.scored[one].rank)

    def _fitted(self, teacher: Candidate, costs: Sequence[int]) -> dict[int, list[Fitted]]:
        model, scorer = self.evaluator.model(teacher), self.evaluator.panel.scorer
        noises = min(max(self.allowance // _SAMPLES_A_NOISE, _FEWEST_NOISES), _MOST_NOISES)
        trials = min(max(self.allowance / _SAMPLES_A_TRIAL, _FEWEST_TRIALS), _MOST_TRIALS)
        seeds = range(_FITTING_SEEDS, _FITTING_SEEDS + noises)
        condition = scorer.condition(seeds)

        def fit() -> dict[int, list[Fitted]]:
            pictures = self.evaluator.panel.judge.reference.pictures
            real = torch.cat([*pictures.some(_REAL_PICTURES_A_NOISE * noises)]) if pictures else None
            with model.sampling():
                fitting = SamplerFitting(model, seeds, condition, scorer.batch, real)
                return {calls: fitting.samplers(calls, trials * min(1, _DEAR / calls)) for calls in costs}

        # Rank 0 fits for all, since ranks could differ in the last digit.
        return distributed.on_rank0(fit) if costs else {}

    def _candidate(self, teacher: Candidate, fitted: Fitted) -> Candidate:
        """The teacher's settings stay beside the fit, for whoever asks for other steps or guidance."""
        if any(fitted.guided):
            return self.space.changed(teacher, fitted=fitted)
        return self.space.changed(replace(teacher, guide=None), guidance=1.0, fitted=fitted)

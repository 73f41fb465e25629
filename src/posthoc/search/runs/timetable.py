"""Sharing out `sweep.within`, the time for the whole of a run's sweep. Costs count in judged samples."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from time import monotonic

from posthoc import distributed
from posthoc.config.sweep import SweepConfig

_REPORT_SECONDS = 3.0
_FINAL_SHARE, _FINALISTS = 0.35, 11
"""Until the search has named the finalists, it leaves this share for about so many."""
_OTHER_SHARE, _FITTING_SHARE = 0.1, 0.22
"""For held-out losses and the report's pictures; and for fitting, which the budget does not count."""
_JUDGING_SHARE = 0.4
"""Of a sample's cost. Fewer calls do not shorten it."""
_AFTERWARDS = 1.5
"""In finalists: checking the written winner, and scoring real pictures."""
_FEWEST_TO_FIT = 2000
_FEWEST_FINAL, _MOST_FINAL = 8, 5000
_FEWEST_TO_SEARCH, _MOST_TO_SEARCH = 32, 100_000
_SAMPLES_A_SCREENED, _SAMPLES_A_PICTURE = 10, 150


@dataclass(frozen=True)
class Timetable:
    """Every rank makes every call. `chosen` has the config keys that the user set, which stay."""

    deadline: float
    samples_a_second: float
    chosen: Collection[str]

    def affordable(self) -> float:
        """The samples that the time left pays for, by rank 0's clock."""
        seconds = distributed.gather_objects(self.deadline - monotonic())[0] - _REPORT_SECONDS
        return max(seconds, 0.0) * self.samples_a_second

    def shared_out(self, config: SweepConfig) -> SweepConfig:
        samples = self.affordable()
        config = self._changed(config, final_images=_final(_FINAL_SHARE * samples / _FINALISTS))
        fits = config.fit and samples >= _FEWEST_TO_FIT
        for_search = (1 - _OTHER_SHARE - _FITTING_SHARE * fits) * samples - _FINALISTS * config.final_images
        budget = int(min(max(for_search, _FEWEST_TO_SEARCH), _MOST_TO_SEARCH))
        return self._changed(
            config,
            budget=budget,
            time_limit=budget / self.samples_a_second,
            screen_images=min(config.screen_images, max(int(samples / _SAMPLES_A_SCREENED), _FEWEST_FINAL)),
            pictures=min(config.pictures, max(int(samples / _SAMPLES_A_PICTURE), 2)),
            fit=fits,
        )

    def for_finalists(
        self, config: SweepConfig, shares_of_calls: Sequence[float], scored: int
    ) -> SweepConfig:
        """With all the time left for the finalists, each of which makes a share of the most calls.

        `scored` of them have had `config.final_images` samples already.
        """
        costs = [_JUDGING_SHARE + (1 - _JUDGING_SHARE) * share for share in shares_of_calls]
        cost = sum(costs) + _AFTERWARDS
        paid = min(scored, len(costs)) * sum(costs) / len(costs)
        each = (self.affordable() + paid * config.final_images) / cost
        if each < config.final_images:
            each = self.affordable() / (cost - paid)
        return self._changed(config, final_images=_final(max(each, config.final_images / 2)))

    def _changed(self, config: SweepConfig, **changes: object) -> SweepConfig:
        return config.replace(
            **{key: value for key, value in changes.items() if f"sweep.{key}" not in self.chosen}
        )


def _final(count: float) -> int:
    return int(min(max(count, _FEWEST_FINAL), _MOST_FINAL))

"""What every score looks like from outside."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from posthoc.ema.point import Weights
from posthoc.metrics.estimate import Estimate
from posthoc.report.sections import Gallery

FEWEST_EXAMPLES = 12


@dataclass(frozen=True)
class Trial:
    """One candidate, in whichever way a score takes it. None is made until it is asked for."""

    key: Hashable
    """Equal for two trials of the same weights."""
    weights: Callable[[], Weights]
    """By the names that their model takes, with the values that would be delivered."""
    written: Callable[[], AbstractContextManager[Path]] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    is_delivered: bool = False
    """Whether this is the written winner, which is to be opened anew, by its format's own loader."""
    stored: Callable[[], Mapping[str, Tensor]] | None = None

    def tensors(self) -> Mapping[str, Tensor]:
        """As its files would hold them. Each is summed when it is asked for, so none need stay in memory."""
        assert self.stored, "only a sweep of checkpoints has stored tensors"
        return self.stored()

    def on_disk(self) -> AbstractContextManager[Path]:
        assert self.written, "only a sweep with a folder for its results writes candidates"
        return self.written()


class Score:
    """One that counts its `examples` has `part`, and any other has `whole`."""

    name = title = "score"
    meaning = ""
    maximize = False
    examples: int | None = None
    figures: Mapping[str, Any] = {}
    """What the further columns of `part` are."""
    confirms = False
    """Whether it has `confirm`, on other data than `whole`."""
    statistics_cost: int | None = None
    """The validation examples that `statistics` reads; None if it has no such method."""
    is_known = False
    """Whether `identity` covers all that its values depend on, so that they outlast a finished sweep."""
    identity: Any = None
    data = ""
    """What it scores on, in words."""

    @property
    def searched(self) -> int:
        """The first so many examples choose, and the rest confirm."""
        return (self.examples or 0) * 2 // 3

    def part(self, trial: Trial, examples: range) -> Tensor:
        """A value for each example, or a row that starts with it."""
        raise NotImplementedError

    def whole(self, trial: Trial) -> Tensor:
        """One value, or one for each example."""
        raise NotImplementedError

    def confirm(self, trial: Trial) -> Tensor:
        raise NotImplementedError

    def estimate(self, rows: Tensor) -> tuple[Estimate, dict[str, Estimate]]:
        """The score and the `figures` of some examples, from a row for each. By default, their means."""
        own, *others = map(Estimate.mean_of, rows.T.numpy())
        return own, dict(zip(self.figures, others, strict=True))

    def statistics(self, trial: Trial) -> Weights:
        """BatchNorm's buffers as data gives them under these weights, by the model's names."""
        raise NotImplementedError

    def gallery(self, sections: Mapping[str, Mapping[str, Trial]]) -> Gallery | None:
        """Same-seed pictures, where the model draws any."""
        return None

    def complete(self, model: Path) -> None:
        """Add to the winner what its loader needs and the checkpoints lack."""

    def close(self) -> None:
        """Let go of any model, and leave what it borrowed as it was. It may be asked for scores again."""

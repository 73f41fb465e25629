"""Which snapshots in a folder belong to a run's past."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from posthoc.ema.snapshots import parse_snapshot_name, snapshot_time
from posthoc.errors import PosthocError

_SEPARATOR = "-"


@dataclass(frozen=True)
class History:
    """An Averager's run, and the times at which that run has snapshots.

    A run's name is `FIRST-LATER`: hashes of its first weights, and of its weights when it first stores
    anything. So fine-tunes of one base differ, and a seeded run that is repeated keeps its name.
    Older files have names of one part.
    """

    run: str
    resumed_run: str = ""
    resumed_at: int = 0
    captured: frozenset[int] = frozenset()

    @classmethod
    def starting(cls, first_weights: str) -> Self:
        return cls(first_weights + _SEPARATOR)

    @property
    def is_named(self) -> bool:
        return not self.run.endswith(_SEPARATOR)

    def named(self, later_weights: str) -> Self:
        return replace(self, run=self.run + later_weights)

    def with_capture(self, time: int) -> Self:
        return replace(self, captured=self.captured | {time})

    def resumed(self, run: str, time: int) -> Self:
        history = replace(self, resumed_run=run, resumed_at=time)
        return history if history.continues(self.run) else type(self)(run, run, time)

    def continues(self, run: str) -> bool:
        """Whether the loaded state may be `run`'s. One from before the first step has half a name."""
        if self.resumed_run.endswith(_SEPARATOR):
            return run.startswith(self.resumed_run)
        return run == self.resumed_run

    def has_passed(self, time: int) -> bool:
        """False for a snapshot that an earlier attempt wrote after the state that this one resumed from."""
        return time <= self.resumed_at or time in self.captured


def snapshot_times(folder: Path, prefix: str | None = None) -> dict[Path, int]:
    """The time of each snapshot in `folder`, or of each whose name starts with `prefix`."""
    times = {}
    for path in folder.glob("[!.]*.safetensors"):
        named = parse_snapshot_name(path.name)
        if named and prefix in (None, named[0]):
            times[path] = named[1]
        elif prefix is None:
            # A damaged file does not hinder training. Reconstruction will name it.
            with suppress(PosthocError):
                times[path] = snapshot_time(path)
    return times

"""Learning-rate schedules, as pure functions of the samples seen."""

import math
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from posthoc.schema import Count, Extended


class Schedule(Extended):
    added: ClassVar[tuple[str, ...]] = ("decay_share", "length")
    kind: Literal["constant", "cosine", "linear", "wsd", "inverse_sqrt"] = "constant"
    """`wsd` is warm-up, stable, decay: `linear`, but falling only in the last `decay_share` of the run."""
    warmup: Count = 0
    decay_start: Count | None = None
    """When the rate starts to fall; by default, as the warm-up ends, except for `wsd`."""
    final: float = Field(0.0, ge=0, le=1)
    """The share of the rate at which `cosine`, `linear` and `wsd` end."""
    decay_share: float = Field(0.2, gt=0, le=1)
    """In a long run, a longer decay gains little (Hägele et al. 2024, section 3.2)."""
    length: Count = 0
    """The rate falls as in a run of at least this length."""

    @model_validator(mode="after")
    def _has_a_scale(self) -> Self:
        if self.kind == "inverse_sqrt" and not self._start:
            raise ValueError("inverse_sqrt needs decay_start, the time from which the rate falls, above 0.")
        return self

    @property
    def _start(self) -> int:
        return self.warmup if self.decay_start is None else self.decay_start

    def factor(self, time: int, end: int) -> float:
        """The multiple of the base rate for the step that starts at `time`, in a run of length `end`."""
        ramp = min(time / self.warmup, 1.0) if self.warmup else 1.0
        start, end = self._start, max(end, self.length)
        if self.kind == "wsd" and self.decay_start is None:
            start = max(self.warmup, round(end * (1 - self.decay_share)))
        if self.kind == "constant" or time <= start:
            return ramp
        if self.kind == "inverse_sqrt":
            return ramp * math.sqrt(start / time)
        progress = min((time - start) / max(end - start, 1), 1.0)
        left = (1 + math.cos(math.pi * progress)) / 2 if self.kind == "cosine" else 1 - progress
        return ramp * (self.final + (1 - self.final) * left)

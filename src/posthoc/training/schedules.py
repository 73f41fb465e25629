"""Learning-rate schedules, as pure functions of the samples seen."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from posthoc.schema import Count, Section


class Schedule(Section):
    kind: Literal["constant", "cosine", "inverse_sqrt"] = "constant"
    warmup: Count = 0
    decay_start: Count | None = None
    """When the rate starts to fall; by default, as the warm-up ends."""
    final: float = Field(0.0, ge=0, le=1)
    """The share of the rate at which the cosine ends."""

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
        if self.kind == "constant" or time <= self._start:
            return ramp
        if self.kind == "inverse_sqrt":
            return ramp * math.sqrt(self._start / time)
        progress = min((time - self._start) / max(end - self._start, 1), 1.0)
        return ramp * (self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2)

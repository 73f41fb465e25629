"""Features from a function or a network of the user's."""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from posthoc.data.types import DataSpec
from posthoc.errors import PosthocError
from posthoc.metrics.features.extractor import MOST_FEATURES, Extractor, Settings
from posthoc.seeding import Noise
from posthoc.storage.hashing import digest

OWN = "own-"
"""Starts the name of such features."""
_PROBES = 4


@dataclass(frozen=True)
class OwnCode:
    """A callable, with a hash of the files behind it."""

    function: Callable[..., Any]
    fingerprint: str | None = None


class OwnFeatures(Extractor):
    """The callable takes uint8 samples on the device, and gives one row for each. A class is built first."""

    takes = ("images", "clips")
    batch = 64

    def __init__(self, spec: DataSpec, settings: Settings, code: OwnCode) -> None:
        super().__init__(spec, settings)
        function = code.function() if isinstance(code.function, type) else code.function
        written = function if inspect.isroutine(function) else type(function)
        self.name = OWN + re.sub(r"\W", "", written.__name__, flags=re.ASCII)[:40]
        self._refuse_weights()
        if self.size is not None:
            raise PosthocError(f"'{self.name}' features get the pictures as they are, so they take no size.")
        self._function = (
            function.to(self.device).eval() if isinstance(function, torch.nn.Module) else function
        )
        self._fingerprint = code.fingerprint
        if self._fingerprint is None:
            with suppress(OSError, TypeError):  # Not every callable has a source.
                self._fingerprint = digest(inspect.getsource(written))
        self._response = self._probe()

    def _probe(self) -> list[float]:
        """A few numbers that change with what the code does not show, such as weights in another file."""
        spec, noise = self.spec, Noise.of(range(_PROBES), "probe")
        shape = [spec.channels, *([spec.frames] if spec.frames else []), spec.height, spec.width]
        rows = self((128 + 50 * noise.normal("pictures", *shape)).clamp(0, 255).byte()).nan_to_num(0, 0, 0)
        mixed = (rows * noise.normal("mix", rows.shape[1])).sum(1)
        return [float(f"{value:.5g}") for value in (*mixed.tolist(), *rows.norm(dim=1).tolist())]

    def describe(self) -> dict[str, Any]:
        return {"code_hash": self._fingerprint, "response": self._response}

    def extract(self, samples: Tensor) -> Tensor:
        # A copy, in case the function works in place.
        result = self._function(samples.clone())
        try:
            rows = torch.as_tensor(result)
        except (TypeError, ValueError, RuntimeError) as error:
            found = type(result).__name__
            raise PosthocError(f"'{self.name}' features must be a tensor, and are a {found}.") from error
        if rows.shape[:1] != samples.shape[:1] or not 0 < rows[0].numel() <= MOST_FEATURES:
            raise PosthocError(
                f"'{self.name}' features have the shape {tuple(rows.shape)} for {len(samples)} samples. "
                f"They need one row a sample, of 1 to {MOST_FEATURES:,} numbers."
            )
        return rows.reshape(len(samples), -1)

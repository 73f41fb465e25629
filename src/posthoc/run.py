"""`posthoc.Run`: a run's folder, to sweep and to take models from."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from posthoc import distributed, invocation, progress
from posthoc.config.files import Overrides, as_texts
from posthoc.metrics.metric import Metric
from posthoc.models.open import load, open_run
from posthoc.models.run import check_run
from posthoc.search.runs.sweep import sweep_run
from posthoc.tasks.model import Model
from posthoc.training.folder import RunFolder
from posthoc.training.summary import summarise_run


class Run:
    """What `posthoc.train` returns. It holds no weights, so it is cheap to keep."""

    def __init__(self, path: str | os.PathLike[str], device: str = "auto") -> None:
        self.path, self.device = Path(path), device
        self.last_sweep: dict[str, Any] | None = None
        """What `sweep` last returned."""

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, device: str = "auto") -> "Run":
        """One of our runs, or a folder of EDM2's snapshots."""
        check_run(path, Path(path))
        return cls(path, device)

    def __fspath__(self) -> str:
        """A run may stand wherever its folder may."""
        return os.fspath(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def is_swept(self) -> bool:
        folder = RunFolder(self.path)
        return all(path.exists() for path in (folder.best, folder.sweep, folder.report))

    def summary(self) -> dict[str, Any]:
        """The task, the samples seen and planned, the checkpoints, the latest metrics and the winner."""
        return summarise_run(self.path)

    def model(self, std: float | str | None = None, at: int | str | None = None, **choices: Any) -> Model:
        """The sweep's winner, or the weights of length `std` at `at`. `choices` are those of `load`."""
        choices.setdefault("device", self.device)
        return load(self.path, std=std, at=at, **choices)

    @invocation.noted
    def sweep(
        self,
        overrides: Overrides = (),
        *,
        out: str | os.PathLike[str] | None = None,
        ref: str | os.PathLike[str] | None = None,
        metric: str | Metric | None = None,
        features: str | Callable[..., Any] | None = None,
        show: bool = True,
        **settings: Any,
    ) -> dict[str, Any]:
        """Find the best weights, sampler and guidance, and return the content of `sweep.json`.

        `settings` are keys of the config's `sweep:` section, such as `calls` and `budget`; `overrides` may
        change any key. `out` is the folder for the results, by default the run's own. `ref` is the real data,
        if not the run's. `metric` and `features` are names, or objects of your own.
        """
        given = {"metric": metric, "features": features}
        names = {key: value for key, value in given.items() if isinstance(value, str)}
        changes = {f"sweep.{key}": value for key, value in (settings | names).items() if value is not None}
        if isinstance(overrides, Mapping):
            overrides = {**overrides, **changes}
        else:
            overrides = [*as_texts(overrides), *(f"{key}={_text(value)}" for key, value in changes.items())]
        distributed.start(self.device)
        with progress.shown(show):
            self.last_sweep = sweep_run(
                open_run(self.path, overrides, self.device),
                None if out is None else Path(out),
                None if ref is None else os.fspath(ref),
                None if isinstance(metric, str) else metric,
                None if isinstance(features, str) else features,
            )
        return self.last_sweep


def _text(value: Any) -> str:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else json.dumps(value)

"""Train once; choose the weights, the sampler and the guidance afterwards."""

import sys

# `python -m posthoc` puts the working folder first, where a stray file would stand in for any module.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == "posthoc":
    sys.path[:] = sys.path if sys.flags.safe_path else sys.path[1:]

from importlib import import_module
from typing import TYPE_CHECKING, Any

from posthoc.errors import PosthocError, PosthocWarning

if TYPE_CHECKING:
    from posthoc.ema.reconstruction import reconstruct
    from posthoc.ema.tracking.averager import Averager
    from posthoc.families.importing import Format
    from posthoc.launch import train
    from posthoc.methods.guidance import guide
    from posthoc.methods.solvers import SolverConfig, solve
    from posthoc.metrics.estimate import Estimate
    from posthoc.metrics.metric import Metric
    from posthoc.metrics.registry import register_metric
    from posthoc.models.open import load, register_format
    from posthoc.run import Run
    from posthoc.schema import Section
    from posthoc.scoring.compare import compare
    from posthoc.scoring.evaluation import evaluate
    from posthoc.search.checkpoints.sweep import sweep_checkpoints
    from posthoc.search.finished.sweep import sweep_pipeline
    from posthoc.search.function import sweep
    from posthoc.search.loras.entry import sweep_loras
    from posthoc.search.loras.pick_page import pick
    from posthoc.seeding import Noise
    from posthoc.tasks.base import Setup, Task
    from posthoc.tasks.model import Model
    from posthoc.tasks.settings import Range
    from posthoc.training.phase import Phase, Step

__version__ = "0.3.0.dev0"
__all__ = [
    "Averager",
    "Estimate",
    "Format",
    "Metric",
    "Model",
    "Noise",
    "Phase",
    "PosthocError",
    "PosthocWarning",
    "Range",
    "Run",
    "Section",
    "Setup",
    "SolverConfig",
    "Step",
    "Task",
    "compare",
    "evaluate",
    "guide",
    "load",
    "pick",
    "reconstruct",
    "register_format",
    "register_metric",
    "solve",
    "sweep",
    "sweep_checkpoints",
    "sweep_loras",
    "sweep_pipeline",
    "train",
]

# Names load on first use, so `posthoc --help` does without torch and `Averager` without the trainer.
_MODULES = {
    "Averager": "posthoc.ema.tracking.averager",
    "Estimate": "posthoc.metrics.estimate",
    "Format": "posthoc.families.importing",
    "Metric": "posthoc.metrics.metric",
    "Model": "posthoc.tasks.model",
    "Noise": "posthoc.seeding",
    "Phase": "posthoc.training.phase",
    "Range": "posthoc.tasks.settings",
    "Run": "posthoc.run",
    "Section": "posthoc.schema",
    "Setup": "posthoc.tasks.base",
    "SolverConfig": "posthoc.methods.solvers",
    "Step": "posthoc.training.phase",
    "Task": "posthoc.tasks.base",
    "compare": "posthoc.scoring.compare",
    "evaluate": "posthoc.scoring.evaluation",
    "guide": "posthoc.methods.guidance",
    "load": "posthoc.models.open",
    "pick": "posthoc.search.loras.pick_page",
    "reconstruct": "posthoc.ema.reconstruction",
    "register_format": "posthoc.models.open",
    "register_metric": "posthoc.metrics.registry",
    "solve": "posthoc.methods.solvers",
    "sweep": "posthoc.search.function",
    "sweep_checkpoints": "posthoc.search.checkpoints.sweep",
    "sweep_loras": "posthoc.search.loras.entry",
    "sweep_pipeline": "posthoc.search.finished.sweep",
    "train": "posthoc.launch",
}


def __getattr__(name: str) -> Any:
    if name in ("distributed", "media"):
        return import_module(f"posthoc.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'posthoc' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)

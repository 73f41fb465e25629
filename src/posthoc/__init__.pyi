# The public names. Type checkers read this file, and `lazy_loader` does at run time.
from . import distributed as distributed
from . import media as media
from .ema.reconstruction import reconstruct as reconstruct
from .ema.tracking.averager import Averager as Averager
from .errors import PosthocError as PosthocError
from .errors import PosthocWarning as PosthocWarning
from .families.importing import Format as Format
from .launch import train as train
from .methods.guidance import guide as guide
from .methods.solvers import SolverConfig as SolverConfig
from .methods.solvers import solve as solve
from .metrics.estimate import Estimate as Estimate
from .metrics.metric import Metric as Metric
from .metrics.registry import register_metric as register_metric
from .models.open import load as load
from .models.open import register_format as register_format
from .run import Run as Run
from .schema import Section as Section
from .scoring.compare import compare as compare
from .scoring.evaluation import evaluate as evaluate
from .search.checkpoints.sweep import sweep_checkpoints as sweep_checkpoints
from .search.finished.sweep import sweep_pipeline as sweep_pipeline
from .search.function import sweep as sweep
from .search.loras.entry import sweep_loras as sweep_loras
from .search.loras.pick_page import pick as pick
from .seeding import Noise as Noise
from .tasks.base import Setup as Setup
from .tasks.base import Task as Task
from .tasks.model import Model as Model
from .tasks.settings import Range as Range
from .training.phase import Phase as Phase
from .training.phase import Step as Step

__version__: str

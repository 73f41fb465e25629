"""BatchNorm's statistics are those of the weights that they were measured with. An average has others."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from posthoc.ema.checkpoint import are_copies
from posthoc.ema.plans import WeightedSum
from posthoc.ema.profiles import PLAIN
from posthoc.errors import PosthocError

if TYPE_CHECKING:
    from torch import Tensor

Recompute = Callable[[dict[str, "Tensor"]], Any]
STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
"""How the names of BatchNorm's buffers end."""
STALE_STATISTICS = (
    "the BatchNorm statistics are stale: they are the mean of the checkpoints', which can make an average "
    "far worse than any checkpoint. Run this again with --recompute FILE.py:NAME (recompute= in Python): a "
    "function that loads the state dict it is given, calls torch.optim.swa_utils.update_bn on training data, "
    "and returns the model's state dict."
)


def has_stale_statistics(target: WeightedSum) -> bool:
    """Whether it mixes checkpoints whose statistics differ. Frozen ones do not, and tracked ones keep up."""
    sources = [snapshot for snapshot in target.coefficients if snapshot.profile == PLAIN]
    if len(sources) < max(2, len(target.coefficients)):
        return False
    names = [name for name in target.latest.entries if name.endswith("running_var")]
    first, last = ({name: item.entries[name] for name in names} for item in (sources[0], sources[-1]))
    return not are_copies(first, last)


def recomputed_statistics(recompute: Recompute, weights: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Those of the `weights` that the user's function measures again."""
    names = [name for name in weights if name.endswith(STATISTICS)]
    state = recompute(weights)
    if not isinstance(state, Mapping):
        raise PosthocError(f"recompute returned {state!r:.60}; it should return the model's state dict.")
    for name in names:
        if name not in state:
            raise PosthocError(f"recompute returned a state dict without '{name}'.")
        if not state[name].isfinite().all():
            raise PosthocError(f"recompute returned inf or NaN in '{name}'.")
    return {name: state[name].detach().cpu().clone() for name in names}

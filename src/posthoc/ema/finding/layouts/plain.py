"""A loop of one's own: the keys under which people usually store the step, the epoch and the figure."""

from collections.abc import Iterable

from posthoc.ema.finding.facts import Facts, at, count
from posthoc.ema.finding.figures import figure
from posthoc.weights.contents import Contents

_SURE_KEYS = ("global_step", "step")
_LIKELY_KEYS = ("global_steps", "steps", "iteration", "iter_num", "iter", "num_updates")
STEP_KEYS = _SURE_KEYS + _LIKELY_KEYS
_FIGURE_KEYS = ("val_loss", "valid_loss", "eval_loss", "val_acc", "val_accuracy")


def _first_count(values: Iterable[object]) -> int | None:
    return next((number for number in map(count, values) if number is not None), None)


def complete(found: Facts, file: Contents) -> None:
    """Add what a trainer's own layout left open."""
    # Among a model's own tensors, one called `step` is a buffer.
    own = file.sets.get("", {}) if len(file.sets) == 1 else {}
    stored = {key: value for key, value in file.top.items() if key not in own}
    sure = [found.step, *map(stored.get, _SURE_KEYS), at(stored, "train_state", "step")]  # torchtitan's
    found.step, found.counter = _first_count(sure), _first_count(map(stored.get, _LIKELY_KEYS))
    if found.epoch is None:
        found.epoch = count(stored.get("epoch"))
    figures = [found.figure, *(figure(key, stored.get(key)) for key in _FIGURE_KEYS)]
    found.figure = next(filter(None, figures), None)

"""The `plan:` section, by which a recipe sizes itself to its data and to `--minutes`."""

from typing import Any

from pydantic import Field, PositiveFloat

from posthoc.schema import Count, Section, Unchecked


class Size(Section):
    """One network on a recipe's ladder of sizes. Its keys change those of the size before."""

    from_samples: Count = 0
    """The shortest run for which it is the best choice."""
    keys: Unchecked = Field(default_factory=dict)
    """Values by their dotted config keys."""


class PlanConfig(Section):
    """A run stores what its plan settled on, and not the plan. No key that the user set is changed."""

    epochs: PositiveFloat | None = None
    """Without `--minutes`, a run is this long, though no longer than the recipe's `train.samples`."""
    most_epochs: PositiveFloat | None = None
    """With `--minutes`, it ends early rather than go on past this."""
    fewest_samples: Count = 0
    """Neither limit makes a run shorter than this."""
    quickest_precision: bool = False
    sizes: tuple[Size, ...] = ()
    """From the smallest network up."""
    in_proportion: tuple[str, ...] = ()
    """Further keys that count samples, and that grow and shrink with the run."""

    def keys_of_size(self, number: int) -> dict[str, Any]:
        return {key: value for size in self.sizes[: number + 1] for key, value in size.keys.items()}

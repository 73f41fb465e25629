"""Which of a run's tensors are averaged together, and when an average would not mean anything."""

from collections.abc import Sequence
from functools import cached_property

from posthoc.ema.profiles import PLAIN
from posthoc.ema.snapshots import Snapshot
from posthoc.errors import PosthocError, warn
from posthoc.weights.adapters import Adapter, find_adapter
from posthoc.weights.coupled import changing_codes, find_spectral_norms


class Structure:
    def __init__(self, snapshots: Sequence[Snapshot], *, tensorwise: bool = False) -> None:
        self._snapshots, last = snapshots, snapshots[-1]
        folders = [file.path.parent for _, file in last.files]
        self._adapter = Adapter() if tensorwise else find_adapter(last.entries, folders)
        # BA can be averaged only from plain factors. Tracked averages of A and B are all that others have.
        has_plain = any(snapshot.profile == PLAIN for snapshot in snapshots)
        self.pairs = self._adapter.pairs if has_plain else []
        layers = find_spectral_norms(last.entries)
        self.spectral_norms = [layer for layer in layers if last.is_averaged(layer.weight)]

    @cached_property
    def refusal(self) -> str | None:
        """Why these checkpoints cannot be averaged, if they cannot. Each can still be taken as it is."""
        last = self._snapshots[-1]
        if last.kind != "checkpoint":  # Whoever tracked an average chose to average each tensor.
            return None
        if self._adapter.unknown:
            return (
                f"{last.path} holds {self._adapter.unknown}, whose mean effect posthoc cannot store in "
                "that form. Merge each checkpoint into its base and average those, or use --tensorwise to "
                "average each tensor apart, which is close only for nearby checkpoints of one run."
            )
        if name := changing_codes([snapshot.entries for snapshot in self._snapshots]):
            return (
                f"'{name}' in {last.path} holds {last.entries[name].dtype} codes that differ between "
                "checkpoints, and codes have no mean. Average them in 16 or 32 bits, then quantise."
            )
        return None

    def check(self, rank: int | None, *, mixed: bool) -> None:
        """`mixed` says that some output is made of more than one snapshot."""
        if mixed and self.refusal:
            raise PosthocError(self.refusal)
        if rank is not None and (rank < 1 or not self.pairs or not self._adapter.resizable):
            raise PosthocError(
                f"rank {rank} cannot be used: it must be at least 1, "
                "on plain checkpoints of a LoRA with two factors."
            )
        if mixed and self._adapter.unknown:
            warn(f"these snapshots hold {self._adapter.unknown}. Its tensors are averaged apart.")
        if self._adapter.pairs and not self.pairs:
            warn(
                "these snapshots hold averages of LoRA's A and B, whose product is not the average of BA. "
                "For that, save with plain=True."
            )

"""Averages of tensors that belong together, which are made whole and a layer at a time."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from posthoc.ema.plans import Plan
from posthoc.ema.summing.lokr import Factor, average_kronecker
from posthoc.ema.summing.lora import average_products, leading_singular, split_core, through_middle
from posthoc.weights.adapters import KronPair, LoraPair, Pair
from posthoc.weights.coupled import SpectralNorm
from posthoc.weights.layout import NotFiniteTensor

if TYPE_CHECKING:
    from torch import Tensor


class JointAverages:
    """`read` takes a source's index and a name; `put` an output's index, a name and the tensor."""

    def __init__(
        self, plan: Plan, read: Callable[[int, str], "Tensor"], put: Callable[[int, str, "Tensor"], None]
    ) -> None:
        import torch

        self._plan, self._sources, self._read, self._put = plan, plan.sources, read, put
        self._latest = [self._sources.index(target.latest) for target in plan.targets]
        self._coefficients = torch.from_numpy(plan.coefficients)

    def make(self, share: slice) -> None:
        if self._plan.pairs:
            self._refactor(self._plan.pairs[share])
        for layer in self._plan.spectral_norms[share]:
            self._renormalise(layer)

    def _finite(self, index: int, name: str) -> "Tensor":
        tensor = self._read(index, name)
        if not tensor.isfinite().all():
            raise NotFiniteTensor.named(self._sources[index].path, name)
        return tensor

    def _all(self, name: str) -> list["Tensor"]:
        return [self._finite(index, name) for index in range(len(self._sources))]

    def _scaled_by_alpha(self, name: str, gain: float) -> "Tensor":
        """Coefficients for products that keep the latest alpha, which grows with the rank by `gain`."""
        import torch

        alphas = torch.stack([alpha.double() for alpha in self._all(name)])
        for output, index in enumerate(self._latest):
            self._put(output, name, alphas[index] * gain)
        return self._coefficients * (alphas.flatten() / alphas.flatten()[self._latest, None]).nan_to_num(1)

    def _refactor_pair(self, pair: LoraPair) -> list[tuple[float, float]]:
        """Returns the squared norms that each output kept and lost."""
        stored = {name: self._all(name) for name in (pair.down, pair.up, pair.middle) if name}
        downs, old_rank = stored[pair.down], len(stored[pair.down][0])
        rank = self._plan.rank or old_rank
        coefficients = self._coefficients
        if pair.alpha:
            coefficients = self._scaled_by_alpha(pair.alpha, rank / old_rank)
        if pair.middle:
            downs = list(map(through_middle, downs, stored[pair.middle]))
        squares = []
        for output, factors in enumerate(average_products(downs, stored[pair.up], coefficients, rank)):
            made = {}
            if pair.middle:
                factors, made[pair.middle] = split_core(factors, stored[pair.middle][0].shape)
            made |= {pair.down: factors.down, pair.up: factors.up}
            if len(self._plan.targets[output].coefficients) == 1 and rank == old_rank:
                made = {name: tensors[self._latest[output]] for name, tensors in stored.items()}
                factors = factors._replace(lost=0.0)
            for name, tensor in made.items():
                self._put(output, name, tensor)
            squares.append((factors.kept, factors.lost))
        return squares

    def _refactor_kronecker(self, pair: KronPair) -> list[tuple[float, float]]:
        stored = {name: self._all(name) for name in (*pair.first, *pair.second)}
        first, second = (
            Factor(list(zip(*(stored[name] for name in names), strict=True)))
            for names in (pair.first, pair.second)
        )
        coefficients = self._scaled_by_alpha(pair.alpha, 1) if pair.alpha else self._coefficients
        squares = []
        for output, latest in enumerate(self._latest):
            made, kept, lost = average_kronecker(first, second, coefficients[output], latest)
            if len(self._plan.targets[output].coefficients) == 1:
                made, lost = [tensors[latest] for tensors in stored.values()], 0.0
            for name, tensor in zip(stored, made, strict=True):
                self._put(output, name, tensor)
            squares.append((kept, lost))
        return squares

    def _refactor(self, pairs: Sequence[Pair]) -> None:
        squares = [
            self._refactor_pair(pair) if isinstance(pair, LoraPair) else self._refactor_kronecker(pair)
            for pair in pairs
        ]
        for output, target in enumerate(self._plan.targets):
            kept, lost = (sum(layer[output][part] for layer in squares) for part in (0, 1))
            target.truncation = math.sqrt(lost / (kept + lost)) if lost else 0.0

    def _renormalise(self, layer: SpectralNorm) -> None:
        """Singular vectors may flip their sign from step to step, so the mean's are estimated again."""
        import torch

        us, vs = self._all(layer.u), self._all(layer.v)
        first = self._finite(0, layer.weight).double()
        changes = torch.zeros(len(self._latest), *first.shape, dtype=torch.float64)
        weight = first
        for index in range(1, len(self._sources)):
            weight = self._finite(index, layer.weight).double()
            for change, share in zip(changes, self._coefficients[:, index].tolist(), strict=True):
                change.add_(weight - first, alpha=share)
        # A transposed convolution is normalised along its second axis. The stored vectors tell which fits.
        u, v = us[-1].double().flatten(), vs[-1].double().flatten()
        axes = [axis for axis, length in enumerate(weight.shape) if length == len(u)]
        axis = max(axes, key=lambda axis: float(u @ weight.movedim(axis, 0).reshape(len(u), -1) @ v))
        for output, latest in enumerate(self._latest):
            mean, left, right = first + changes[output], us[latest], vs[latest]
            if changes[output].any() and len(self._plan.targets[output].coefficients) > 1:
                columns, _, rows = leading_singular(mean.movedim(axis, 0).reshape(len(u), -1), 1)
                left, right = columns[:, 0], rows[0]
            for name, tensor in zip(layer, (mean, left, right), strict=True):
                self._put(output, name, tensor)

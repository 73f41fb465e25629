"""Fitting a sampler's rows, one after another, to the teacher's states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from posthoc.devices import widest_float
from posthoc.methods.fitting.steps import Predict, terms_of
from posthoc.methods.fitting.stored import Fitted
from posthoc.methods.fitting.teacher import Teacher
from posthoc.methods.pixels import check_finite

_COARSE = 8
"""The first state has the mean picture up to this many cosines a side. Later ones get it from the network."""
_TINY = 1e-9
_MOST_GAIN = 2.0


class PlannedStep(NamedTuple):
    level: float
    """What the network is told."""
    guided: bool = False
    lead: float = 1.0
    """The state is fitted to the teacher's at `level * lead`."""


Plan = tuple[PlannedStep, ...]


@dataclass(frozen=True, eq=False)
class Fit:
    plan: Plan
    fitted: Fitted
    final: Tensor
    """Its results for the teacher's noises."""
    terms: list[list[Tensor]]
    """The coefficients that each step added, which a plan that begins alike can use again."""


def shared_steps(first: Plan, second: Plan) -> int:
    """How many steps at the start are the same."""
    pairs = list(zip(first, second, strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))


def fit(predict: Predict, teacher: Teacher, plan: Plan, earlier: Fit | None = None) -> Fit:
    """Each row is fitted on the sampler's own states, so it makes up for the errors of those before it.

    `predict` is called once a step with all the teacher's noises, but not for steps shared with `earlier`.
    """
    spectrum, shared = teacher.spectrum, shared_steps(plan, earlier.plan) if earlier else 0
    added = earlier.terms[:shared] if earlier else []
    rows = [row.model_dump() for row in earlier.fitted.rows[:shared]] if earlier else []
    terms = [spectrum.of(teacher.noise), *(term for step in added for term in step)]
    for step in plan[shared:]:
        rows.append(_fit_row(teacher, terms, step.level * step.lead))
        main, weaker = predict(spectrum.state(rows[-1], terms), step.level, step.guided)
        added.append([spectrum.of(term) for term in terms_of(main, weaker if step.guided else None)])
        check_finite(torch.stack(added[-1]))
        terms += added[-1]
    rows.append(_fit_row(teacher, terms, 0.0))
    final = teacher.clipped(spectrum.state(rows[-1], terms))
    values = {"levels": [step.level for step in plan], "guided": [step.guided for step in plan], "rows": rows}
    values |= {"axes": teacher.axes, "edges": teacher.edges}
    return Fit(plan, Fitted.model_validate(values | {"clip": teacher.clip}), final, added)


def _fit_row(teacher: Teacher, terms: Sequence[Tensor], level: float) -> dict[str, Any]:
    """The weights and the constant that bring `terms` nearest to the teacher's state at `level`."""
    columns = torch.stack([*terms, teacher.spectrum.of(teacher.state(level))])
    side = _COARSE if len(terms) == 1 else 1
    coarse = (slice(None), *[slice(side)] * (teacher.noise.ndim - 2))
    means = columns[:, :, *coarse].mean(1)
    columns[:, :, *coarse] -= means[:, None]

    flat, products = columns.flatten(2), []
    for members in teacher.members:
        cell = flat[:, :, members].flatten(1).to(widest_float(flat.device))
        products.append(cell @ cell.T)
    counts = torch.tensor([len(members) * len(teacher.noise) for members in teacher.members])
    weights = _least_squares(torch.stack(products).cpu().double(), counts).T.float()

    weighted = weights.to(means.device)[:, teacher.spectrum.cells[coarse]] * means[:-1]
    constant = means[-1] - weighted.sum(0)
    return {
        "weights": short(weights),
        "constant": short(constant.flatten()),
        "constant_shape": list(constant.shape),
    }


def _least_squares(products: Tensor, counts: Tensor) -> Tensor:
    """(cells, terms), from each cell's sums of products of the terms and, last, the target."""
    gram, pull, power = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1, -1]

    def solved(gram: Tensor, pull: Tensor, ridge: Tensor) -> Tensor:
        ridge = ridge + _TINY * gram.diagonal(dim1=-2, dim2=-1) + _TINY**3
        return torch.linalg.solve(gram + ridge.diag_embed(), pull)

    def power_of(weights: Tensor) -> Tensor:
        return torch.einsum("ci,cij,cj->c", weights, gram, weights)

    # A cell with few coefficients stays near the weights that suit all cells. This ridge is the one that
    # Bayes' rule gives if a cell's weights differ from those by about 1.
    pooled = solved(gram.sum(0), pull.sum(0), torch.zeros(1)).expand_as(pull)
    left = (power - 2 * (pooled * pull).sum(1) + power_of(pooled)).clamp(min=0) / counts
    weights = pooled + solved(gram, pull - torch.einsum("cij,cj->ci", gram, pooled), left[:, None])

    # Least squares shrinks toward the mean, which would blur. Each cell gets the teacher's power back.
    gain = (power / power_of(weights).clamp(min=_TINY**3)).sqrt().clamp(max=_MOST_GAIN)
    return weights * gain[:, None]


def short(values: Tensor) -> Any:
    """As nested lists, without the digits that float32 does not have."""
    return values.cpu().numpy().astype(str).astype(float).tolist()

"""Moving a fit's last row so that its pictures lose what a judge finds common to them, such as blur or grain.

Least squares weighs all errors alike, and the eye does not. This costs no call of the denoiser, and no
gradient of the judge: each of a few changes is tried once, and their effects are taken to add up.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from posthoc.methods.fitting.fit import Fit, short
from posthoc.methods.fitting.teacher import Teacher

MOST_LOSS = 1.08
"""The distance from the teacher's results may grow by this factor."""
_EDGES = (0.12, 0.3, 0.6)
"""The frequencies between the stretches of bands that move together."""
_TRIED = 0.6
"""The size of a tried change, as a share of the fit's error in its stretch."""
_RIDGES = torch.logspace(-2, 2, 41).tolist()
LOOKS = 3 * 2 * (len(_EDGES) + 1) + 3
"""How often it asks for features, at most."""


def _changes(made: Fit) -> list[Tensor]:
    """Of the last row's weights: more contrast, more of the last estimate, and more of what that removed."""
    weights, before = (torch.tensor(row.weights) for row in made.fitted.rows[:-3:-1])
    last_estimate = torch.zeros_like(weights)
    last_estimate[len(before)] = 1
    last_state = torch.cat([before, torch.zeros_like(weights[len(before) :])])
    return [weights, last_estimate - weights, last_state - last_estimate]


def _stretches(teacher: Teacher) -> list[Tensor]:
    """Masks of cells: for the strongest axis of the channels, and for the others."""
    bands = np.searchsorted(_EDGES, [0, *teacher.edges])
    groups = np.arange(len(teacher.axes).bit_length()).clip(max=1)
    numbers = torch.tensor(np.add.outer(groups * (len(_EDGES) + 1), bands)).flatten()
    return [numbers == number for number in numbers.unique()]


def polish(made: Fit, teacher: Teacher, features: Callable[[Tensor], Tensor], wanted: Tensor) -> Fit:
    """`features` gives a row for the result of each teacher's noise. `wanted` is the mean to reach."""
    spectrum, row = teacher.spectrum, made.fitted.rows[-1]
    terms = [spectrum.of(teacher.noise), *(term for step in made.terms for term in step)]
    corner = (slice(None), *[slice(1)] * (teacher.noise.ndim - 2))
    means = torch.stack([term[:, *corner].mean(0) for term in terms]).cpu()
    cells = spectrum.cells.cpu()

    def changed(change: Tensor) -> Fit:
        # The constant makes up for the change, so that the mean of each channel stays.
        constant = torch.tensor(row.constant) - (change[:, cells[corner]] * means).sum(0).flatten()
        values = {"weights": short(torch.tensor(row.weights) + change), "constant": short(constant)}
        new = row.model_validate(row.model_dump() | values)
        fitted = made.fitted.model_copy(update={"rows": (*made.fitted.rows[:-1], new)})
        return replace(made, fitted=fitted, final=teacher.clipped(spectrum.state(new.model_dump(), terms)))

    def gap(one: Fit) -> Tensor:
        return (features(one.final).mean(0) - wanted).double()

    start, error = gap(made), made.final - teacher.final
    errors = spectrum.of(error).square().mean(0).cpu()
    changes, shifts, effects = [], [], []
    for stretch in _stretches(teacher):
        size = _TRIED * (errors[stretch[cells]].sum() / len(errors)).sqrt()
        for change in _changes(made):
            small = 0.01 * change * stretch
            moved = (changed(small).final - made.final).square().mean().sqrt().cpu()
            if moved > 0 and size > 0:
                changes.append(small * size / moved)
                tried = changed(changes[-1])
                shifts.append((tried.final - made.final).flatten().cpu())
                effects.append(gap(tried) - start)
    if not changes:
        return made
    amounts = _amounts(torch.stack(effects), start, torch.stack(shifts), error.flatten().cpu())
    best = torch.einsum("d,dtc->tc", amounts.float(), torch.stack(changes))
    # The effects do not quite add up, so half the change, or none, may be better.
    gaps = {made: start} | {one: gap(one) for one in (changed(best), changed(best / 2))}
    return min(gaps, key=lambda one: float(gaps[one].norm()))


def _amounts(effects: Tensor, gap: Tensor, shifts: Tensor, error: Tensor) -> Tensor:
    """How much of each change closes most of the features' gap, for the error that may be added."""
    scale = error.square().sum().double()
    added, pull = (shifts @ shifts.T).double() / scale, (shifts @ error).double() / scale
    gram, push = effects @ effects.T, effects @ gap
    steady = added + 0.1 * added.diag().diag()  # Changes that cancel each other in pixels are not trusted.
    for ridge in _RIDGES:
        ridge *= max(float(gap @ gap), 1e-30)
        amounts = -torch.linalg.solve(gram + ridge * steady, push + ridge * pull)
        if 1 + 2 * amounts @ pull + amounts @ added @ amounts <= MOST_LOSS**2:
            return amounts
    return torch.zeros_like(push)

import copy

import pytest
import torch
from torch import nn

from posthoc import PosthocError
from posthoc.training.muon import orthogonalise
from posthoc.training.optimizers import OptimizerConfig, ScheduledOptimizer
from posthoc.training.schedules import Schedule

TAKE, SKIP = torch.tensor(0.0), torch.tensor(1.0)


def muon(network, **settings):
    return ScheduledOptimizer("net", network, OptimizerConfig(name="muon", **settings), Schedule())


def network():
    layers = {"conv": nn.Conv2d(3, 6, 3), "table": nn.Embedding(5, 4), "head": nn.Linear(4, 7)}
    return nn.ModuleDict(layers).to(memory_format=torch.channels_last)


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_singular_vectors_stay_and_singular_values_come_near_1(shape):
    matrix = torch.randn(shape, dtype=torch.float64)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalise(matrix[None])[0] @ right.T
    torch.testing.assert_close(values, values.diag().diag())
    assert 0.65 < values.diag().min() < values.diag().max() < 1.25


def test_kernels_follow_torchs_muon_and_the_rest_its_adamw_and_a_skipped_step_changes_nothing():
    ours = network()
    start = copy.deepcopy(dict(ours.named_parameters()))
    theirs = copy.deepcopy(start) | {"conv.weight": nn.Parameter(start["conv.weight"].flatten(1).clone())}
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizer = muon(ours, groups=[{"match": "head", "params": {"muon": False}}], **settings)
    references = [
        torch.optim.Muon([theirs["conv.weight"]], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW([p for name, p in theirs.items() if name != "conv.weight"], **settings),
    ]
    for step in range(5):
        for parameter in ours.parameters():
            parameter.grad = torch.full_like(parameter, torch.nan)
        optimizer.step(step, 5, SKIP)
        for name, parameter in ours.named_parameters():
            parameter.grad = torch.randn_like(parameter)
            theirs[name].grad = parameter.grad.reshape(theirs[name].shape).clone()
        optimizer.step(step, 5, TAKE)
        for reference in references:
            reference.step()
    for name, parameter in ours.named_parameters():
        expected = theirs[name].reshape(parameter.shape)
        # torch orthogonalises in bfloat16.
        tolerance = 0.03 if name == "conv.weight" else 1e-4
        assert (parameter - expected).norm() < tolerance * (expected - start[name]).norm()


@pytest.mark.parametrize(
    "settings",
    [
        {"params": {"amsgrad": True}},
        {"params": {"momentum": 1}},
        {"groups": [{"match": "head", "params": {"moun": False}}]},
    ],
)
def test_a_setting_that_muon_lacks_is_refused(settings):
    with pytest.raises(PosthocError, match="refused its settings"):
        muon(network(), **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"kind": "linear"}, {5: 0.5, 10: 1, 55: 0.5, 100: 0}),
        ({"kind": "linear", "final": 0.2}, {55: 0.6, 100: 0.2}),
        ({"kind": "wsd"}, {5: 0.5, 80: 1, 90: 0.5, 100: 0}),
        ({"kind": "wsd", "decay_start": 60}, {60: 1, 90: 0.25}),
    ],
)
def test_linear_decays(settings, expected):
    schedule = Schedule(warmup=10, **settings)
    assert {time: schedule.factor(time, 100) for time in expected} == pytest.approx(expected)

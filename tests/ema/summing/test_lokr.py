"""LoKr's averages, against the mean of the Kronecker products in float64."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

FIRST = {"whole": {"w1": (4, 3)}, "low": {"w1_a": (4, 2), "w1_b": (2, 3)}}
SECOND = {
    "whole": {"w2": (6, 5)},
    "conv": {"w2": (6, 5, 3, 3)},
    "low": {"w2_a": (6, 2), "w2_b": (2, 5)},
    "tucker": {"w2_a": (2, 6), "w2_b": (2, 5), "t2": (2, 2, 3, 3)},
}


def factors(state):
    part = {name.rpartition("lokr_")[2]: tensor.double() for name, tensor in state.items()}
    first = part["w1"] if "w1" in part else part["w1_a"] @ part["w1_b"]
    if "t2" in part:
        return first, torch.einsum("ijkl,ip,jr->prkl", part["t2"], part["w2_a"], part["w2_b"])
    return first, part["w2"] if "w2" in part else part["w2_a"] @ part["w2_b"]


def change(state):
    first, second = factors(state)
    return torch.kron(first.view(*first.shape, *[1] * (second.ndim - 2)), second.contiguous())


def averaged(cli, folder, states):
    for step, state in enumerate(states, 1):
        save_file(state | {"m.alpha": torch.tensor(2.0)}, folder / f"cat-{step}00.safetensors")
    printed = cli("reconstruct", "--indir", folder, "--outdir", folder, "--last", len(states), "--json").ok()
    (output,) = json.loads(printed.out)["outputs"]
    result = load_file(output["path"])
    assert result.pop("m.alpha") == 2
    return result, output["truncation_error"]


@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("second", SECOND)
def test_the_average_is_the_nearest_pair_to_the_mean_change(tmp_path, cli, first, second):
    shapes = FIRST[first] | SECOND[second]
    start = {f"m.lokr_{name}": torch.randn(shape) for name, shape in shapes.items()}
    near = [{name: value + 0.1 * torch.randn_like(value) for name, value in start.items()} for _ in range(4)]
    # (W1, W2) and (-W1, -W2) are one adapter.
    flipped = [name for name in start if name.endswith(("w1", "w1_a", "w2", "w2_a"))]
    states = [{n: -v if n in flipped and k % 2 else v for n, v in one.items()} for k, one in enumerate(near)]
    mean = sum(map(change, states)) / 4
    result, reported = averaged(cli, tmp_path, states)
    error = float((change(result) - mean).norm() / mean.norm())
    assert reported == pytest.approx(error, abs=1e-5)
    rearranged = sum(torch.outer(*(part.flatten() for part in factors(state))) for state in states) / 4
    least = float(torch.linalg.svdvals(rearranged)[1:].norm() / mean.norm())
    if first == "whole" and second in ("whole", "conv"):
        assert error == pytest.approx(least, abs=1e-5)
    apart = {name: sum(state[name] for state in near) / 4 for name in start}
    assert least - 1e-5 <= error <= (change(apart) - mean).norm() / mean.norm()


@pytest.mark.parametrize("zero", ["w1", "w2_a"])
def test_a_layer_that_never_left_zero_stays_there(tmp_path, cli, zero):
    shapes = FIRST["whole"] | SECOND["low"]
    state = {f"m.lokr_{name}": torch.randn(shape) * (name != zero) for name, shape in shapes.items()}
    result, reported = averaged(cli, tmp_path, [state, state])
    assert change(result).eq(0).all() and reported == 0

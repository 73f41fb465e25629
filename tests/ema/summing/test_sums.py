import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.summing import floats
from posthoc.ema.summing.blocks import Block, Group
from posthoc.ema.summing.device_sums import DeviceSums
from posthoc.ema.summing.sums import CpuSums


def bits_of(tensor):
    return tensor.view({2: torch.uint16, 4: torch.uint32, 8: torch.uint64}[tensor.itemsize]).numpy()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_widens_and_every_tie_narrows_as_in_torch(dtype):
    bits, wide = np.arange(2**16, dtype=np.uint16), np.empty(2**16, np.float32)
    floats.widen(bits, dtype, wide)
    expected = torch.from_numpy(bits).view(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(wide, expected.numpy())
    ties = (expected[1:] / 2 + expected[:-1] / 2)[expected[1:].isfinite() & expected[:-1].isfinite()]
    values = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), torch.tensor([np.inf, 1e38])]
    )
    np.testing.assert_array_equal(
        floats.narrow(values.numpy(), dtype), bits_of(values.to(getattr(torch, dtype)))
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_nan_narrows_to_a_number(dtype):
    for nan in (0x7FC00000, 0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF, 0xFF800001):
        assert not floats.all_finite(
            floats.narrow(np.full(70, nan, np.uint32).view(np.float32), dtype), dtype
        )


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(
    ("stored", "dtype"),
    [
        (["float16"] * 2, "float16"),
        (["bfloat16", "float32"], "bfloat16"),
        (["float64", "float16"], "float64"),
    ],
)
def test_a_block_is_its_float64_sum_or_none_if_not_finite(on_device, stored, dtype):
    coefficients = np.random.default_rng(0).dirichlet(np.ones(80), 3)
    sums = DeviceSums(torch.device("cpu"), coefficients) if on_device else CpuSums(coefficients)
    groups = [Group(kind, tuple(range(40 * index, 40 * index + 40))) for index, kind in enumerate(stored)]
    values = [torch.randn(40, 7001).to(getattr(torch, kind)) for kind in stored]
    block = Block(groups, dtype, width=7001)
    result = sums.outputs(block, zip(groups, map(bits_of, values), strict=True))
    exact = torch.from_numpy(coefficients) @ torch.cat([tensor.double() for tensor in values])
    kind = getattr(torch, dtype)
    torch.testing.assert_close(torch.from_numpy(result.copy()).view(kind), exact.to(kind))
    values[1][3, -1] = np.inf
    assert sums.outputs(block, zip(groups, map(bits_of, values), strict=True)) is None


def test_a_variance_is_never_negative(tmp_path):
    for step, value in ((1, 1.0), (2, 0.25)):
        state = {"norm.running_var": torch.tensor([value, 2]), "norm.running_mean": torch.tensor([value, 2])}
        save_file(state, tmp_path / f"step-{step}.safetensors")
    result = SnapshotSet.open(tmp_path).weights({1: -1, 2: 2})
    assert (result["norm.running_var"].tolist(), result["norm.running_mean"].tolist()) == ([0, 2], [-0.5, 2])

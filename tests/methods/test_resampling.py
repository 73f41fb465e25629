import numpy as np
import pytest
import torch
from scipy.signal import firwin

from posthoc.methods.resampling import fir, lowpass


@pytest.mark.parametrize(
    "design", [(12, 1 / 8, 6 / 8), (125, 2 / 250, 12 / 250), (12, 0.2, 0.2), (6, 0.3, 0.1)]
)
def test_lowpass_is_scipy_s(design):
    taps, cutoff, transition = design
    assert lowpass(*design).numpy() == pytest.approx(firwin(taps, cutoff, width=transition, fs=1), abs=1e-7)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("up", "down", "before", "after"), [(2, 1, 2, 1), (1, 2, 5, 5), (4, 3, -3, -2)])
@pytest.mark.parametrize("dim", [1, 2, -1])
def test_fir_follows_its_definition(layout, up, down, before, after, dim):
    torch.manual_seed(0)
    x, taps = torch.randn(2, 5, 7, 9).contiguous(memory_format=layout), torch.randn(4)

    def by_hand(line):
        spread = np.pad(np.kron(line, np.eye(up)[0]), 8)[8 - before : 8 + len(line) * up + after]
        return np.correlate(spread, up * taps.numpy(), "valid")[::down]

    filtered = fir(x, taps, dim, up, down, (before, after))
    assert filtered.numpy() == pytest.approx(np.apply_along_axis(by_hand, dim, x.numpy()), abs=1e-5)
    assert filtered.is_contiguous(memory_format=layout)

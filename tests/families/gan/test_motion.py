import numpy as np
import pytest
import torch

from posthoc.families.gan.motion import filtered_noise
from posthoc.seeding import Noise


def test_a_frame_s_signals_do_not_depend_on_the_range_or_the_batch():
    noise = Noise.of(range(3), "test")
    whole = filtered_noise(noise, range(300), (1, 8, 100), 2)
    for frames in (range(1), range(63, 65), range(64, 128), range(121, 300)):
        part = filtered_noise(noise[1:], frames, (1, 8, 100), 2)
        torch.testing.assert_close(part, whole[1:, frames.start : frames.stop])


@pytest.mark.parametrize("start", [0, 60, 10**9])
def test_signals_have_the_filter_s_covariance_at_any_time(start):
    signals = filtered_noise(Noise.of(range(4000), "test"), range(start, start + 8), (8,), 4)
    taps = np.hanning(10)[1:-1]
    expected = np.correlate(taps, taps, "full")[7:] / (taps @ taps)
    assert (signals * signals[:, :1]).mean((0, 2)).numpy() == pytest.approx(expected, abs=0.04)

import numpy as np
import pytest
import torch
from datafiles import encoded, write
from PIL import Image

import posthoc
from posthoc import PosthocError
from posthoc.metrics.colour import colour_similarity


def by_the_definition(clip):
    """Of uint8 (3, T, H, W)."""
    levels = np.rint(19 * ((clip / 127.5 - 1) + 1) / 2)
    histograms = [
        np.histogramdd(frame.reshape(3, -1).T, bins=[np.arange(21) - 0.5] * 3)[0]
        for frame in levels.swapaxes(0, 1)
    ]
    return [np.minimum(histograms[0], later).sum() / clip[0, 0].size for later in histograms]


@pytest.mark.parametrize(("edge", "lowest"), [(5, 215), (100, 0)])
def test_it_is_the_intersection_of_histograms_however_the_clips_are_cut(edge, lowest):
    clips = torch.randint(lowest, 256, (3, 3, 7, edge, edge + 1), dtype=torch.uint8)
    truth = np.array([by_the_definition(clip) for clip in clips.numpy()])
    assert 0.1 < truth[:, 1:].mean() < 0.9
    np.testing.assert_allclose(colour_similarity(clips), truth, atol=1e-6)
    assert torch.equal(colour_similarity(iter(clips.split(3, 2))), colour_similarity(clips))


def test_grey_counts_as_colour_and_floats_are_refused():
    grey = torch.randint(256, (1, 1, 4, 6, 6), dtype=torch.uint8)
    truth = by_the_definition(grey[0].repeat(3, 1, 1, 1).numpy())
    np.testing.assert_allclose(colour_similarity(grey)[0], truth, atol=1e-6)
    with pytest.raises(PosthocError, match="uint8"):
        colour_similarity(grey.float())


def wipe(frames, speed):
    """White covers `speed` more of 32 pixels in each frame."""
    return [encoded(Image.fromarray(np.arange(32).reshape(4, 8) < speed * t)) for t in range(frames)]


@pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")
def test_stored_clips_are_followed_as_far_as_most_videos_of_both_sides_go(cli, tmp_path):
    sets = {"real": [wipe(9, 4), wipe(9, 4), wipe(3, 1)], "slow": [wipe(9, 1), wipe(9, 3)]}
    for name, clips in sets.items():
        write(tmp_path / name, {f"{n}/{t}.png": f for n, c in enumerate(clips) for t, f in enumerate(c)})
    found = posthoc.evaluate(tmp_path / "slow", tmp_path / "real", frames=3)["colour_similarity"]
    lags = np.arange(9)
    assert (found["lags"], found["real"]["clips"], found["generated"]["clips"]) == (8, 2, 2)
    assert found["real"]["mean"] == pytest.approx(1 - 4 * lags / 32)
    assert found["generated"]["mean"] == pytest.approx(1 - 2 * lags / 32)
    assert found["generated"]["deviation"] == pytest.approx(lags / 32)
    assert (found["gap"], found["excess"]) == pytest.approx((9 / 32, 9 / 32))
    text = cli("eval", tmp_path / "real", "--ref", tmp_path / "slow", "--frames", 3).ok().out
    assert "0.500 +/- 0.250" in text and "lags 1 to 8 is 0.281" in text and "below" in text

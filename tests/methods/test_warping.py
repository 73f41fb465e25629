import math

import pytest
import torch
import torch.nn.functional as F

from posthoc.families.gan.adaptive import AdaptiveConfig, augment_adaptively
from posthoc.methods.corruption import CorruptionConfig, corrupt
from posthoc.methods.warping import Distortion, random_warp, warp
from posthoc.seeding import Noise

NOISE = Noise.of(range(2000), "test")
NONE = CorruptionConfig(zoom=0, unequal_zoom=0, rotation=0, shift=0, noise=0)
ALWAYS, NEVER = torch.tensor(1.0), torch.tensor(0.0)


def test_a_warp_is_grid_sample_with_reflection():
    images = torch.rand(50, 2, 6, 9)
    matrix = random_warp(NOISE[:50], 1, Distortion(0.5, 0.5, 1, 0.5), images.shape)
    pixels = torch.diag(torch.tensor([4, 2.5, 1]))
    grid = F.affine_grid((pixels.inverse() @ matrix @ pixels)[:, :2], images.shape, align_corners=True)
    expected = F.grid_sample(images, grid, padding_mode="reflection", align_corners=True)
    torch.testing.assert_close(warp(images, matrix), expected, atol=2e-5, rtol=0)


def read_from(config):
    """The corruption's matrices and shifts, read off a picture of each pixel's own place."""
    places = torch.stack(torch.meshgrid(torch.arange(-4.0, 5), torch.arange(-3.0, 4), indexing="xy"))
    moved = corrupt(places.expand(2000, -1, -1, -1), NOISE, config)
    centre = moved[..., 3, 4]
    return torch.stack([moved[..., 3, 5] - centre, moved[..., 4, 4] - centre], 2), centre


def test_each_part_of_the_corruption_has_its_amount_half_the_time():
    zoom, unequal, turn = (
        read_from(NONE.replace(**part))[0]
        for part in ({"zoom": 0.08}, {"unequal_zoom": 0.08}, {"rotation": 0.016})
    )
    shift = read_from(NONE.replace(shift=0.016))[1]
    level = corrupt(torch.zeros(2000, 3, 8, 8), NOISE, NONE.replace(noise=0.08)).std((1, 2, 3))
    torch.testing.assert_close(zoom[:, 0, 0], zoom[:, 1, 1])
    torch.testing.assert_close(unequal[:, 0, 0], 1 / unequal[:, 1, 1])
    # A uniform angle has a third of its limit's square, and each of two applies with 1 - sqrt(0.5).
    angle = 0.016 * math.pi * math.sqrt(2 * (1 - 0.5**0.5) / 3 / 0.5)
    for amounts, deviation in (
        (zoom[:, 0, 0].log2(), 0.08),
        (unequal[:, 0, 0].log2(), 0.08),
        (turn[:, 1, 0].asin(), angle),
        (shift[:, 0] / 9, 0.016),
        (shift[:, 1] / 7, 0.016),
        (level, 0.08),
    ):
        applied = amounts[amounts.abs() > 1e-6]
        assert len(applied) == pytest.approx(1000, abs=70)
        assert applied.square().mean().sqrt() == pytest.approx(deviation, rel=0.08)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: corrupt(x, NOISE[:20], CorruptionConfig(noise=0)),
        lambda x: augment_adaptively(x, NOISE[:20], ALWAYS / 2, AdaptiveConfig()),
    ],
)
def test_a_clip_gets_one_draw_also_under_autocast(change):
    clips = torch.rand(20, 3, 4, 6, 10)
    with torch.autocast("cpu"):
        changed = change(clips)
    assert not torch.equal(changed, clips)
    torch.testing.assert_close(changed, torch.stack([change(frame) for frame in clips.unbind(2)], 2))


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_nothing_changes_at_probability_0(channels):
    images = torch.rand(20, channels, 5, 8)
    torch.testing.assert_close(augment_adaptively(images, NOISE[:20], NEVER, AdaptiveConfig()), images)
    assert torch.equal(corrupt(images, NOISE[:20], CorruptionConfig(probability=0)), images)


def test_all_eight_flips_and_turns_occur():
    image = torch.rand(1, 1, 4, 4)
    changed = augment_adaptively(
        image.expand(2000, -1, -1, -1), NOISE, ALWAYS / 4, AdaptiveConfig(color=False)
    )
    for view in (image, image.flip(-1)):
        for turns in range(4):
            assert (changed == view.rot90(turns, (2, 3))).flatten(1).all(1).any()


def test_the_five_colour_changes_have_the_paper_s_amounts():
    # Black's midpoint, a grey, and two hues of unit length at a right angle.
    hues = F.normalize(torch.tensor([[1.0, -1, 0], [1, 1, -2]]))
    image = torch.cat([torch.zeros(1, 3), torch.ones(1, 3), hues]).T.reshape(1, 3, 1, 4)
    changed = augment_adaptively(
        image.expand(2000, -1, -1, -1), NOISE, ALWAYS, AdaptiveConfig(geometry=False)
    )
    middle, grey, first, second = changed[:, :, 0].unbind(2)
    contrast = (grey - middle)[:, 0]
    first, second = (first - middle) @ hues.T, (second - middle) @ hues.T
    torch.testing.assert_close(second, torch.stack([-first[:, 1], first[:, 0]], 1), atol=1e-4, rtol=0)
    assert (contrast < 0).float().mean() == pytest.approx(0.5, abs=0.04)
    for amounts, deviation in (
        (middle[:, 0] / contrast, 0.2),
        (contrast.abs().log2(), 0.5),
        (first[:, 1].atan2(first[:, 0]), math.pi / math.sqrt(3)),
        ((first.norm(dim=1) / contrast.abs()).log2(), 1),
    ):
        assert amounts.std() == pytest.approx(deviation, rel=0.06)


def test_both_derivatives_match_finite_differences():
    def changed(x):
        return augment_adaptively(x, NOISE[:2], ALWAYS, AdaptiveConfig()).square()

    clips = torch.rand(2, 3, 2, 4, 5, dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(changed, clips, fast_mode=True)


def test_the_blur_is_gaussian_and_half_the_time_none():
    dot = torch.zeros(2000, 1, 1, 41)
    dot[..., 20] = 1
    blurred = corrupt(dot, NOISE, NONE.replace(blur=2))[:, 0, 0]
    variance = (blurred * torch.arange(-20, 21).square()).sum(1)
    assert (variance == 0).float().mean() == pytest.approx(0.5, abs=0.04)
    assert variance.mean() == pytest.approx(2**2 / 2, rel=0.12)

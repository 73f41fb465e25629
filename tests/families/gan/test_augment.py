import pytest
import torch

from posthoc.families.gan.augment import DiffAugmentConfig, augment
from posthoc.methods.resampling import translate
from posthoc.seeding import Noise

NONE = DiffAugmentConfig(color=0, shift=0, cutout=0, stretch=0)
FULL = DiffAugmentConfig(color=1, shift=0.25, cutout=0.5, stretch=1)
NOISE = Noise.of(range(400), "test")


def test_a_still_clip_is_changed_as_its_image_is():
    images = torch.rand(400, 3, 8, 12)
    clips = augment(images[:, :, None].expand(-1, -1, 5, -1, -1), NOISE, FULL.replace(stretch=0))
    for frame in clips.unbind(2):
        torch.testing.assert_close(frame, augment(images, NOISE, FULL))
    assert torch.equal(augment(images, NOISE, NONE), images)


def test_shifts_cover_their_range_in_whole_pixels():
    dot = torch.zeros(400, 1, 9, 17)
    dot[..., 4, 8] = 1
    _, _, down, across = (augment(dot, NOISE, NONE.replace(shift=0.25)) == 1).nonzero().T
    assert len(down) == 400
    assert (set((down - 4).tolist()), set((across - 8).tolist())) == (set(range(-2, 3)), set(range(-4, 5)))


def test_a_cutout_is_one_rectangle_of_at_most_its_share():
    holes = augment(torch.ones(400, 1, 8, 12), NOISE, NONE.replace(cutout=0.5))[:, 0] == 0
    heights, widths = holes.any(2).sum(1), holes.any(1).sum(1)
    assert torch.equal(holes.sum((1, 2)), heights * widths)
    assert (heights.max(), widths.max(), heights.min(), widths.min()) == (4, 6, 2, 3)


def test_colours_cover_their_ranges():
    # Two grey pixels and two of a pure hue, around a mean of 0.
    image = torch.tensor([[1, -1, 1, -1], [1, -1, -1, 1], [1, -1, 0, 0.0]]).view(1, 3, 1, 4)
    changed = augment(image.expand(400, -1, -1, -1), NOISE, NONE.replace(color=1))
    brightness = changed.mean((1, 2, 3))
    contrast = changed[:, 0, 0, 0] - brightness
    saturation = (changed[:, 0, 0, 2] - brightness) / contrast
    for values, limits in ((brightness, (-0.5, 0.5)), (contrast, (0.5, 1.5)), (saturation, (0, 2))):
        assert (values.min(), values.max()) == pytest.approx(limits, abs=0.03)


def test_time_runs_from_half_to_double_speed():
    clock = torch.arange(1.0, 17).view(1, 1, 16, 1, 1).expand(400, -1, -1, -1, -1)
    speeds = augment(clock, NOISE, NONE.replace(stretch=1)).flatten(1).diff()
    speeds = torch.stack([row[row > 0].median() for row in speeds])
    assert (speeds.min(), speeds.median(), speeds.max()) == pytest.approx((0.5, 1, 2), rel=0.1)


def test_both_derivatives_match_finite_differences():
    clips = torch.rand(2, 2, 3, 4, 4, dtype=torch.float64, requires_grad=True)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x: augment(x, NOISE[:2], FULL).square(), clips, fast_mode=True)


def test_fractional_shifts_match_grid_sample():
    images, offsets = torch.rand(5, 2, 6, 9), torch.randn(5, 2) * 2
    theta = torch.cat(
        [torch.eye(2).expand(5, 2, 2), (-2 * offsets / torch.tensor([6, 9])).flip(1)[..., None]], 2
    )
    grid = torch.nn.functional.affine_grid(theta, images.shape, align_corners=False)
    expected = torch.nn.functional.grid_sample(images, grid, align_corners=False)
    torch.testing.assert_close(translate(images, offsets), expected)

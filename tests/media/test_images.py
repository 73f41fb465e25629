import numpy as np
import pytest
import torch
from PIL import Image

from posthoc import PosthocError, media


def shades(count, channels=1):
    return torch.arange(1, count + 1, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, channels, 2, 3)


def test_seven_images_make_a_near_square_with_blank_cells():
    assert media.image_grid(shades(7))[0, ::2, ::3].tolist() == [[1, 2, 3], [4, 5, 6], [7, 0, 0]]


def test_rows_and_padding():
    grid = media.image_grid(shades(4), rows=1, padding=1)
    assert grid[0, 0].tolist() == [1, 1, 1, 0, 2, 2, 2, 0, 3, 3, 3, 0, 4, 4, 4]


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB"), (4, "RGBA")])
def test_every_channel_count_is_written_exactly(tmp_path, channels, mode):
    images = torch.randint(256, (5, channels, 4, 1), dtype=torch.uint8)
    media.save_image_grid(images, tmp_path / "new/grid.png", max_samples=4)
    with Image.open(tmp_path / "new/grid.png") as picture:
        assert (picture.mode, picture.size) == (mode, (2, 8))
        assert (np.atleast_3d(picture)[4:, 1:] == images[3].permute(1, 2, 0).numpy()).all()


def test_floats_are_rounded_and_clipped():
    values = torch.tensor([-3, -1, 0.01, 1, 3, float("nan")]).view(1, 1, 1, -1)
    assert media.image_grid(values).flatten().tolist() == [0, 0, 129, 255, 255, 0]
    assert media.image_grid(values, value_range=(0, 1)).flatten().tolist() == [0, 0, 3, 255, 255, 0]


@pytest.mark.parametrize(
    ("images", "name", "phrase"),
    [
        (shades(0), "a.png", "at least one"),
        (shades(2, channels=2), "a.png", "1, 3 or 4 channels"),
        (shades(2).long(), "a.png", "uint8 or floating point"),
        (shades(2), "a.xyz", "image format"),
        (shades(2, channels=4), "a.jpg", "JPEG cannot"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, images, name, phrase):
    with pytest.raises(PosthocError, match=phrase):
        media.save_image_grid(images, tmp_path / name)
    assert not list(tmp_path.iterdir())

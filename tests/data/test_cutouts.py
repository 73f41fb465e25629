import math

import numpy as np
import pytest
from datafiles import encoded, everything, opened, speckled, write
from PIL import Image
from scipy import ndimage

from posthoc.data.cutouts import composite, gaussian_blob, outline, scale_subject
from posthoc.data.stream import Stream


def square():
    image = np.zeros((32, 40, 4), np.uint8)
    image[8:24, 12:28] = (200, 0, 0, 255)
    return image


@pytest.mark.parametrize(
    ("factor", "box"), [(0.5, (16, 12, 24, 20)), (1, (12, 8, 28, 24)), (1.5, (8, 4, 32, 28))]
)
def test_scaling_keeps_the_canvas(factor, box):
    scaled = scale_subject(square(), factor)
    assert scaled.shape == (32, 40, 4) and Image.fromarray(scaled[..., 3] > 127).getbbox() == box


@pytest.mark.parametrize("width", [0, 1, 3, 5])
def test_the_outline_is_all_within_its_width_and_covers_nothing(width):
    image = speckled(24, 30, 4)
    solid = image[..., 3] > 252
    image[..., 3] = solid * 255
    drawn, near = outline(image, "lime", width), ndimage.distance_transform_edt(~solid) <= width
    assert np.array_equal(drawn[solid], image[solid]) and np.array_equal(drawn[..., 3], near * 255)
    assert (drawn[near & ~solid] == (0, 255, 0, 255)).all()


def test_compositing_follows_alpha():
    image = speckled(8, 8, 4)
    alpha = image[..., 3:] / 255
    assert (
        np.abs(
            composite(image, (9, 99, 199)) - (image[..., :3] * alpha + np.multiply((9, 99, 199), 1 - alpha))
        ).max()
        <= 1
    )
    corners = [tuple(composite(square(), "random", seed=seed)[0, 0]) for seed in (0, 0, 1)]
    assert corners[0] == corners[1] != corners[2]


def test_the_blob_follows_its_formula():
    blob = gaussian_blob(21, 31)
    assert blob.shape == (21, 31) and blob[10, 15] == 0
    assert blob[13, 19] == round(255 * (1 - math.exp(-25 / (2 * 0.2**2 * 21 * 31))))


@pytest.mark.parametrize("change", [lambda x: scale_subject(x, 0.5), outline, composite])
def test_inputs_are_left_alone(change):
    array, image = square(), Image.fromarray(square())
    assert np.array_equal(change(array), np.asarray(change(image)))
    assert np.array_equal(array, square()) and np.array_equal(image, square())


def test_the_same_steps_from_a_config(tmp_path):
    write(tmp_path, {"a.png": encoded(Image.fromarray(square()))})
    steps = [{"scale_subject": {"factor": 0.5}}, {"outline": {"color": "blue", "width": 2}}]
    subject = outline(scale_subject(square(), 0.5), "blue", 2)
    for last, background in (({"composite": {"color": "black"}}, "black"), ("blob", gaussian_blob(32, 40))):
        image = everything(tmp_path, transforms=[*steps, last])["image"][0]
        assert np.array_equal(image.permute(1, 2, 0), composite(subject, background))
    images = Stream(opened(tmp_path, transforms=[*steps, {"composite": {"color": "random"}}])).at(0, 20)[
        "image"
    ]
    assert len(images[..., 0, 0].unique(dim=0)) == 20 and images[..., 16, 20].tolist() == [[200, 0, 0]] * 20

import math

import numpy as np
import pytest
from datafiles import encoded, everything, opened, speckled, write
from PIL import Image
from scipy import ndimage

from posthoc.data.cutouts import composite, contour, gaussian_blob, outline, scale_subject, zoom
from posthoc.data.stream import Stream
from posthoc.errors import PosthocError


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


def test_a_contour_is_centred_on_every_edge_and_covers_the_subject():
    ring = np.zeros((40, 40, 4), np.uint8)
    ring[6:34, 6:34] = (200, 0, 0, 255)
    ring[16:24, 16:24] = 0
    row = contour(ring, "blue", 4)[20, :20].tolist()
    empty, line, subject = [0, 0, 0, 0], [0, 0, 255, 255], [200, 0, 0, 255]
    assert row == [empty] * 4 + [line] * 4 + [subject] * 6 + [line] * 4 + [empty] * 2
    outside, inside = contour(ring, "blue", 0.5)[20, 5:7].tolist()
    assert (outside, inside) == ([0, 0, 255, 64], [150, 0, 64, 255])


@pytest.mark.parametrize("factor", [0.3, 0.7, 0.95])
def test_a_zoom_keeps_the_centre_and_is_not_rounded(factor):
    picture = np.zeros((31, 40, 4), np.uint8)
    picture[4:-4, 4:-4] = 255
    alpha = np.asarray(zoom(Image.fromarray(picture), factor))[..., 3] / 255
    assert ndimage.center_of_mass(alpha) == pytest.approx((15, 19.5), abs=0.01)
    assert (alpha[:, 20].sum(), alpha[15].sum()) == pytest.approx((23 * factor, 32 * factor), abs=0.2)


@pytest.mark.parametrize("frames", [None, 2])
def test_random_steps_vary_by_sample_but_not_by_frame(tmp_path, frames):
    write(tmp_path, {f"a/{n}.png": encoded(Image.fromarray(square())) for n in range(2)})
    steps = [{"scale_subject": {"factor": [0.5, 1]}}, {"contour": {"width": 2, "probability": 0.5}}]
    data = opened(tmp_path, frames=frames, transforms=[*steps, {"composite": {"color": "random_grey"}}])
    images = Stream(data).at(0, 24)["image"].view(24, 3, -1, 32, 40)
    assert (images == images[:, :, :1]).all()
    greys = images[..., 0, 0, 0]
    assert (greys == greys[:, :1]).all() and len(greys.unique()) > 16
    # Without a contour, green and blue are equal everywhere.
    assert 5 < (images[:, 1] != images[:, 2]).flatten(1).any(1).sum() < 19
    assert len((images[:, 0] == 200).sum((1, 2, 3)).unique()) > 8
    plain = everything(tmp_path, frames=frames, transforms=steps)["image"]
    assert np.array_equal(plain, everything(tmp_path, frames=frames)["image"])


@pytest.mark.parametrize("factor", [0, 17, [1, 0.5], [0, 1], [0.5], "big", float("nan")])
def test_a_size_that_cannot_be(factor):
    with pytest.raises(PosthocError, match="factor"):
        opened("digits", transforms=[{"scale_subject": {"factor": factor}}])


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

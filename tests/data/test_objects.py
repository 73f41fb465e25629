import json

import numpy as np
import pytest
import torch
from datafiles import encoded, everything, flat, opened, write, zipped
from PIL import Image
from voxels import CRM_AXES, SIZE, cells, facing, files, render

from posthoc.errors import PosthocError, PosthocWarning
from posthoc.seeding import Noise

Z_UP = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
CRM_STEPS = [
    {"scale_subject": {"factor": [0.5, 1]}},
    {"contour": {"width": [0.5, 2], "probability": 0.5, "reference_only": True}},
    {"composite": {"color": "random_grey"}},
]


def tiles(sheet):
    """(C, 2H, 3W) as (6, H, W, C)."""
    rows = np.split(sheet.permute(1, 2, 0).numpy(), 2)
    return np.stack([tile for row in rows for tile in np.split(row, 3, axis=1)])


def drawn(data, count):
    return data.reference.load([0] * count, Noise.of(range(count), "test"))


@pytest.mark.parametrize("axes", [CRM_AXES, Z_UP, np.eye(3, dtype=int)], ids=["CRM", "z up", "y up"])
def test_any_reference_gives_what_a_render_of_the_turned_object_shows(tmp_path, axes):
    write(tmp_path, files(2, axes))
    centres, colours = cells(1)
    for reference in range(6):
        views, maps = render(facing(centres, reference), colours, axes)
        options = {"references": [reference], "background": 0}
        first = opened(tmp_path, **options).reference.load([1])
        second = opened(tmp_path, objects="maps", **options).reference.load([1])
        assert np.array_equal(tiles(first["image"][0]), views)
        assert np.array_equal(first["source"][0].permute(1, 2, 0), views[0, ..., :3])
        assert torch.equal(second["source"], first["image"])
        assert np.array_equal(tiles(second["image"][0]), maps * (views[..., 3:] > 0))


def test_each_sample_draws_its_reference_among_those_named(tmp_path):
    write(tmp_path, files(1))
    views = [view[..., :3].tobytes() for view in render(*cells(0))[0]]
    for references, expected in ((None, range(6)), ([1, 4], [1, 4])):
        sources = drawn(opened(tmp_path, background=0, references=references), 60)["source"]
        assert {views.index(one.permute(1, 2, 0).numpy().tobytes()) for one in sources} == set(expected)


def test_maps_whose_colours_follow_no_axis_get_a_warning(tmp_path):
    with pytest.warns(PosthocWarning, match="do not follow the views' axes"):
        opened(write(tmp_path, files(1, axes=0 * CRM_AXES)), objects="maps")


def test_a_group_shares_its_size_and_grey_and_only_the_reference_has_a_contour(tmp_path):
    square = Image.new("RGBA", (32, 32))
    square.paste((200, 0, 0, 255), (4, 4, 28, 28))
    write(tmp_path, {f"a/{kind}{n:03d}.png": encoded(square) for n in range(6) for kind in ("", "xyz_new_")})
    data = opened(tmp_path, transforms=CRM_STEPS)
    batch, sides, greys, outlined = drawn(data, 64), [], [], 0
    for sheet, source in zip(batch["image"], batch["source"], strict=True):
        views = tiles(sheet).astype(int)
        assert (views == views[0]).all()
        assert np.abs(views[0] - views[0, ::-1, ::-1]).max() <= 2
        assert len({*views[0, 0, 0, :3], *source[:, 0, 0].tolist()}) == 1
        sides.append(views[0, 16, :, 3].sum() / 255)
        greys.append(views[0, 0, 0, 0])
        outlined += not np.array_equal(source.permute(1, 2, 0), views[0, ..., :3])
    assert 11.9 < min(sides) < 13.5 < 22.5 < max(sides) < 24.1
    assert min(greys) < 32 < 224 < max(greys)
    assert 20 < outlined < 44
    plain = data.reference.load([0])
    assert torch.equal(plain["source"][0], plain["image"][0, :3, :32, :32])

    # These maps are copies of their views, so they must stay so.
    steps = [CRM_STEPS[0], CRM_STEPS[2]]
    batch = drawn(opened(tmp_path, objects="maps", references=[0], transforms=steps), 4)
    assert torch.equal(batch["image"], batch["source"][:, :3])


def test_other_ways_to_keep_the_same_objects(tmp_path):
    clean = everything(write(tmp_path / "clean", files()), objects="maps")
    assert clean["caption"] == [f"thing, {seed}" for seed in range(4)]
    assert "label" not in clean
    bare = "".join(f'o{seed};"thing, {seed}"\r\n' for seed in range(4))
    others = [
        write(tmp_path / "apart", files(views="renders/", maps="xyz/")),
        write(
            tmp_path / "split", files(views="train/", maps="train/") | files(4, views="test/", maps="test/")
        ),
        write(tmp_path / "no header", files() | {"caption.csv": bare.encode("utf-16"), "o1/.DS_Store": "x"}),
        zipped(tmp_path / "all.zip", files(views="set/", maps="set/")),
    ]
    for path in others:
        batch = everything(path, objects="maps")
        assert batch["caption"] == clean["caption"]
        assert torch.equal(batch["image"], clean["image"])


def test_the_check_names_missing_and_odd_files(cli, tmp_path):
    damaged = files(7) | {"o2/004.png": flat(0, (16, 16)), "o3/xyz_new_001.png": flat(0, (4, 8))}
    damaged["o4/005.png"] = damaged["o4/005.png"][:60]
    del damaged["o0/003.png"], damaged["o1/xyz_new_005.png"]
    report = json.loads(cli("data", "check", write(tmp_path, damaged), "--json").ok().out)
    assert (report["kind"], report["images"], report["classes"], report["captions"]) == ("objects", 2, [], 2)
    reasons = {problem["path"][-2:]: problem["reason"] for problem in report["problems"]}
    assert reasons.pop("o4").startswith("has a picture, 005.png, that is")
    assert reasons == {
        "o0": "lacks 003.png",
        "o1": "lacks xyz_new_005.png",
        "o2": "has pictures of different sizes: 004.png is 16x16, and most are 8x8",
        "o3": "has pictures of different sizes: xyz_new_001.png is 8x4, and most are 8x8",
    }
    with pytest.raises(PosthocError, match=r"5 unusable files(.|\n)*o1: lacks xyz_new_005"):
        opened(tmp_path, objects="maps")
    # The first stage needs no maps.
    with pytest.warns(PosthocWarning, match="skipping 3"):
        assert len(opened(tmp_path, objects="views", skip_bad=True).reference) == 4


def test_classes_of_six_numbered_pictures_stay_classes(tmp_path):
    write(tmp_path / "a", {f"{name}/{n:03d}.png": n for name in ("cat", "dog") for n in range(6)})
    assert opened(tmp_path / "a").spec.classes == ("cat", "dog")
    views = {name: file for name, file in files(2).items() if "xyz" not in name and name != "caption.csv"}
    assert opened(write(tmp_path / "b", views)).spec.objects
    assert opened(tmp_path / "b", objects=False).spec.classes == ("o0", "o1")
    assert not opened(tmp_path / "b" / "o0").spec.objects
    with pytest.raises(PosthocError, match="has no objects' coordinate maps"):
        opened(tmp_path / "b", objects="maps")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip": True}, "cannot be flipped"),
        ({"resolution": (SIZE, 2 * SIZE)}, "must be square"),
        ({"channels": 1}, "channels are fixed"),
        ({"transforms": ["blob"]}, "need their silhouettes"),
        ({"references": [6]}, "references"),
        ({"source": {"shrink": 2}}, "source"),
        ({"objects": False, "transforms": CRM_STEPS}, "reference_only is for objects"),
    ],
)
def test_options_that_do_not_fit_objects(tmp_path, options, message):
    with pytest.raises(PosthocError, match=message):
        opened(write(tmp_path, files(1)), **options)


def test_a_fault_in_captions_without_a_header_is_named_by_its_own_line(cli, tmp_path):
    write(tmp_path, files(2) | {"caption.csv": "o0,a box\no1,a box, open\n"})
    cli("data", "check", tmp_path).refused("line 2 of")

import json

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import DIGITS, STUDENT, assert_same, checkpoint, train
from voxels import CRM_AXES, SIZE, cells, facing, folder, render, stage

import posthoc
from posthoc.data.sheets import VIEWS, aligned, rays, to_sheet, to_tiles
from posthoc.data.types import DataSpec
from posthoc.families.diffusion.multi_view import MultiView
from posthoc.families.diffusion.objectives import FlowObjective
from posthoc.families.diffusion.views import ViewAttention
from posthoc.tasks.base import Setup

NETWORKS = {
    "dit": {"architecture": "dit", "patch": 4, "width": 8, "heads": 2, "depth": 1},
    "edm2": {"channels": 8, "multipliers": [1, 1], "blocks": 0, "head_channels": 4},
}


def read_cloud(path):
    header, _, body = path.read_bytes().partition(b"end_header\n")
    vertices = np.frombuffer(body, [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    assert f"element vertex {len(vertices)}\n".encode() in header
    return vertices


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("across", [True, False])
def test_a_view_hears_its_objects_other_views_through_attention_alone(network, across):
    objects = {"target": "views", "background": (0, 0, 0)}
    spec = DataSpec(channels=4, height=16, width=24, source=(3, 8, 8), objects=objects)
    model = MultiView.ModelConfig.parse(NETWORKS[network] | {"across_views": across})
    denoiser = MultiView(Setup(spec, model, FlowObjective())).main
    for parameter in denoiser.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    x, source = torch.randn(2, 4, 16, 24, requires_grad=True), torch.randn(2, 3, 16, 24)
    to_tiles(denoiser(x, torch.ones(2), None, source, for_loss=True).value)[1, 4].square().sum().backward()
    heard = to_tiles(x.grad).flatten(2).any(2).tolist()
    assert heard == [[False] * 6, [across or view == 4 for view in range(6)]]


def test_rays_and_mirrored_views_agree_with_a_render():
    views, maps = render(*cells(0))
    silhouettes = aligned(torch.from_numpy(views).permute(0, 3, 1, 2)[None])[0, :, 3]
    assert torch.equal(silhouettes[:3], silhouettes[3:])
    for view, starts in enumerate(rays(SIZE).permute(0, 2, 3, 1).numpy()):
        inside = views[view, ..., 3] > 0
        points = facing((maps[view][inside] - 127.0) / 16 @ CRM_AXES, view)
        assert np.array_equal(facing(SIZE * starts[inside], view), points * [1, 1, 0] + [0, 0, SIZE])


def test_guided_heads_lose_nothing_between_places_that_see_the_same_point():
    views, _ = render(np.array([[1, 3, -5]]), np.ones((1, 3)))
    seen = aligned(torch.from_numpy(views).permute(0, 3, 1, 2)[None])[0, :, 3].flatten() > 0
    along, meeting, free = ViewAttention().bias(SIZE, 3)[0]
    assert (meeting[seen][:, seen] == 0).all() and (free == 0).all()
    assert torch.equal(along[seen][:, seen] == 0, torch.eye(3).repeat(2, 2).bool())
    assert (along == 0).sum(1).unique() == 2 and (meeting == 0).sum(1).unique() == 2 + 4 * SIZE


@pytest.mark.parametrize("recipe", ["objects", "objects-maps"])
def test_resuming_changes_no_bit(runs, tmp_path, recipe):
    for stop in (["train.time_limit=0.000001"], []):
        train(tmp_path, *stage(runs, recipe), *stop)
    assert_same(checkpoint(tmp_path), checkpoint(runs.trained(*stage(runs, recipe))))


def test_the_cloud_of_true_maps_is_the_objects_surface(runs, tmp_path):
    task = posthoc.load(runs.trained(*stage(runs, "objects-maps"))).task
    centres, colours = cells(0)
    views, maps = (torch.from_numpy(tiles).permute(0, 3, 1, 2).float() for tiles in render(centres, colours))
    # As on an edge, every pixel is mixed with the background.
    alpha = views[:, 3:] * 0.8
    views, maps = (torch.lerp(torch.tensor(30.0), tiles[:, :3], alpha / 255) for tiles in (views, maps))
    sheets = (to_sheet(tiles[None])[0].round().byte() for tiles in (maps, torch.cat([views, alpha], 1)))
    task.write_files(*sheets, tmp_path / "a")
    assert {path.name[1:] for path in tmp_path.iterdir()} == set(task.file_endings)
    cloud = read_cloud(tmp_path / "a.ply")
    assert len(cloud) == (alpha > 0).sum()
    distances = np.abs(cloud["xyz"][:, None] - centres @ CRM_AXES.T * 16 / 127).max(2)
    assert distances.min(1).max() < 0.01
    assert np.abs(cloud["rgb"] - colours[distances.argmin(1)]).max() <= 1


def test_from_a_picture_to_views_and_a_cloud(cli, runs, tmp_path):
    first, second = (runs.trained(*stage(runs, recipe)) for recipe in ("objects", "objects-maps"))
    picture = folder(runs) / "o0/000.png"
    sample = ["sample", "--seeds", "0", "--out"]
    cli(*sample, tmp_path / "views", first, "--image", picture).ok()
    for _ in range(2):  # It may replace its own files.
        cli(*sample, tmp_path / "both", first, "--then", second, "--image", picture).ok()
    views = {path.name: path.read_bytes() for path in (tmp_path / "views").iterdir()}
    assert views.keys() == {"000000.png", *(f"000000-{view}.png" for view in VIEWS)}
    assert views == {name: (tmp_path / "both" / name).read_bytes() for name in views}
    alphas = [np.asarray(Image.open(tmp_path / f"both/000000-{view}.png"))[..., 3] for view in VIEWS]
    assert len(read_cloud(tmp_path / "both/000000.ply")) == (np.stack(alphas) > 127).sum() > 0
    cli(*sample, tmp_path / "maps", second, "--image", tmp_path / "views/000000.png").ok()
    cli(*sample, tmp_path / "no", second, "--image", picture).refused("is not a sheet of six views")
    scores = json.loads(cli("eval", first, "--ref", folder(runs), "--images", 8, "--json").ok().out)
    assert "fit" in json.dumps(scores)
    cli("convert", first, "--then", second, "--out", tmp_path / "model").ok()
    for reference in (folder(runs), first):
        cli("eval", tmp_path / "model", "--ref", reference).refused("one by one")


def test_a_student_takes_a_picture_and_writes_views_too(cli, runs, tmp_path):
    student = train(tmp_path / "run", *STUDENT, f"model.teacher={runs.trained(*stage(runs))}")
    cli("sample", student, "--image", folder(runs) / "o0/000.png", "--seeds", 0, "--out", tmp_path).ok()
    assert Image.open(tmp_path / "000000-back.png").size == (SIZE, SIZE)


def test_a_picture_is_prepared_as_training_prepares_a_reference(runs):
    run = runs.trained(*stage(runs))
    task = posthoc.load(run).task
    view = torch.from_numpy(render(*cells(0))[0][0]).permute(2, 0, 1)
    expected = view[:3].where(view[3:] > 0, 127)
    # The second lacks only empty columns, which padding gives back.
    sources = task.read_sources([folder(runs) / "o0/000.png", view[:, :, 1:-1]])
    assert torch.equal(sources, expected.expand(2, -1, -1, -1))


def test_other_tasks_and_other_data_are_refused(cli, runs, tmp_path):
    out = ["--out", tmp_path / "run"]
    cli("train", *DIGITS, f"data.path={folder(runs)}", *out).refused("holds objects", "data.objects=false")
    cli("train", *stage(runs), "data.path=digits", *out).refused("needs objects")
    cli("data", "pack", folder(runs), "--out", tmp_path / "a.zip").refused("zip the folder")

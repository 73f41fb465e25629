"""Sweeping a finished pipeline, and exporting its winner."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from pipelines import SMALL, pictures, saved

import posthoc
from posthoc.search.finished.budget import Costs, affordable

pytestmark = pytest.mark.usefixtures("no_plots")
SLOW = pytest.mark.slow


def swept(runs, kind):
    def sweep(out):
        settings = SMALL.get(kind, {})
        posthoc.sweep_pipeline(saved(runs, kind)[0], out, calls=4, budget=1, show=False, steps=10, **settings)

    folder = runs.made(f"{kind}-fitted", sweep)
    return folder, json.loads((folder / "sweep.json").read_text())


def with_role(record, title):
    return next(row for row in record["final"] if title in row["roles"])


def as_tensor(image):
    """A picture, or a clip's frames, as diffusers returns them."""
    array = np.asarray(image)
    return torch.tensor(array * (1.0 if array.dtype == np.uint8 else 255.0)).movedim(-1, 0)


@pytest.mark.parametrize(
    "kind", ["text", *(pytest.param(kind, marks=SLOW) for kind in ("pixel", "sdxl", "flux", "wan", "pixart"))]
)
def test_the_fit_is_nearer_the_teacher_and_its_export_draws_our_picture(
    cli, runs, tmp_path, monkeypatch, kind
):
    folder, record = swept(runs, kind)
    fitted, own = with_role(record, "search"), with_role(record, "own scheduler")
    assert fitted["calls"] <= 4 and fitted["apart"] < own["apart"]
    assert with_role(record, "best stock scheduler, twice the calls")["calls"] == 8
    assert not set(record["prompts"]["fitting"]) & set(record["prompts"]["confirming"])

    model = posthoc.load(folder)
    assert model.calls == record["winner"]["calls"]
    cli("export", folder, "--to", "diffusers", "--out", tmp_path / "out").ok()
    texts = [
        path.read_text() for path in (tmp_path / "out").rglob("*") if path.suffix in (".json", ".md", ".py")
    ]
    assert not any(str(runs.folder) in text for text in texts)
    ours = model.sample([0, 1])
    assert torch.equal(posthoc.load(tmp_path / "out").sample([0, 1]), ours)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setitem(sys.modules, "posthoc", None)
    card = (tmp_path / "out/README.md").read_text()
    try:
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    finally:
        for name in [name for name in sys.modules if name.startswith("diffusers_modules")]:
            del sys.modules[name]
    assert (as_tensor(names["image"]) - ours[0]).abs().max() <= 1


@pytest.mark.parametrize(
    "kind", ["text", *(pytest.param(kind, marks=SLOW) for kind in ("pixel", "flux", "wan"))]
)
def test_the_recipe_without_our_code_draws_that_finalists_picture(runs, kind):
    import diffusers

    folder, record = swept(runs, kind)
    plain = record["without_our_code"]
    settings = next(row["settings"] for row in record["final"] if row["label"] == plain["label"])
    pipe = diffusers.DiffusionPipeline.from_pretrained(saved(runs, kind)[0])
    exec(plain["python"], names := {"pipe": pipe, "diffusers": diffusers, "torch": torch})
    ours = posthoc.load(folder).sample([0], **{"fitted": None, "levels": None, "wiring": None} | settings)
    assert (as_tensor(names["image"]) - ours[0]).abs().max() <= 1


def test_a_winner_refuses_other_steps_and_edits_with_a_stock_scheduler(cli, runs, tmp_path):
    folder, base = swept(runs, "text")[0], saved(runs, "text")[0]
    cli("sample", folder, "--steps", "9", "--grid", tmp_path / "a.png").refused("fitted=null")
    cli("sample", folder, "--calls", "1", "--grid", tmp_path / "a.png").refused("--calls 1")
    cli("sample", folder, "--calls", "4", "--seeds", "0", "--grid", tmp_path / "a.png").ok()
    assert "fitted at" in cli("inspect", folder).ok().out
    given = {"prompt": "a cat", "image": torch.full((3, 8, 8), 99, dtype=torch.uint8)}
    assert torch.equal(posthoc.load(folder).sample([0], **given), posthoc.load(base).sample([0], **given))


@SLOW
def test_real_pictures_and_the_users_prompts_judge_when_given(cli, runs, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a cat\n<b>a dog</b>\n")
    given = [
        "--prompts",
        prompts,
        "--ref",
        pictures(tmp_path / "real"),
        "--budget",
        "1",
        "--out",
        tmp_path / "out",
    ]
    cli("sweep", saved(runs, "text")[0], "--calls", "2", *given, "sample.guidance=2", "steps=9").ok()
    record = json.loads((tmp_path / "out/sweep.json").read_text())
    assert record["metric"]["name"] == "mmd" and record["winner"]["settings"]["guidance"] == 2
    assert record["prompts"] == {"fitting": ["a cat"], "confirming": ["<b>a dog</b>"]}
    assert "<b>a dog" not in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--calls", "32"], "the teacher"),
        (["scheduler=ddim"], "chooses the sampler"),
        (["guidance=3"], "takes no guidance_scale"),
        (["--metric", "kid"], "is a finished model"),
    ],
)
def test_a_sweep_that_cannot_be_made_is_refused(cli, runs, tmp_path, more, message):
    cli("sweep", saved(runs, "pixel")[0], "--out", tmp_path / "out", *more).refused(message)
    assert not (tmp_path / "out").exists()


def test_the_sizes_stay_within_the_budget_and_grow_with_it():
    costs = Costs(calls=5, teacher=32, looking=0.1, stock_schedulers=8)
    sizes = [affordable(calls, costs) for calls in (3000, 20_000, 60_000)]
    assert [one.cost(costs) <= calls for one, calls in zip(sizes, (3000, 20_000, 60_000), strict=True)] == [
        True
    ] * 3
    assert sizes[0].searched < sizes[1].searched < sizes[2].searched

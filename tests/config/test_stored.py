"""A run's own config.yaml: it reads back as written, and does nothing."""

import json
import os

import numpy as np
import pytest
import yaml
from PIL import Image
from tiny import DIGITS

from posthoc.config.files import load_stored, load_values
from posthoc.config.run import RunConfig
from posthoc.errors import PosthocError
from posthoc.storage.remote import localise

SWEEP = ["sweep.features=pixels", "sweep.budget=200", "sweep.final_images=8", "sweep.reference_images=32"]


@pytest.fixture
def run(runs, tmp_path):
    return runs.copy(tmp_path / "run", *DIGITS)


def edit(run, section, **changes):
    values = yaml.safe_load((run / "config.yaml").read_text())
    values[section] |= changes
    (run / "config.yaml").write_text(yaml.safe_dump(values))


def test_references_in_it_are_text(run, monkeypatch):
    monkeypatch.setenv("SECRET", "hidden")
    edit(run, "log", project="${oc.env:SECRET}")
    (run.parent / "mine.yaml").write_text("recipe: run/config.yaml\ndata: {captions: '${oc.env:SECRET}'}")
    for values in (load_stored(run / "config.yaml", ["train.seed=1"]), load_values(run / "config.yaml")):
        assert values["log"]["project"] == "${oc.env:SECRET}"
    mine = load_values(run.parent / "mine.yaml")
    assert (mine["log"]["project"], mine["data"]["captions"]) == ("${oc.env:SECRET}", "hidden")


@pytest.mark.parametrize(
    ("section", "key", "name", "features"),
    [
        ("sweep", "guide", "{url}/${{oc.env:HOME}}", "pixels"),
        ("sweep", "guide", "them/guide@main", "pixels"),
        ("sweep", "feature_weights", "them/judge", "dinov2"),
        ("data", "path", "hf://datasets/them/pictures", "pixels"),
    ],
)
def test_what_it_names_is_not_fetched_unasked(cli, hub, run, section, key, name, features):
    edit(run, section, **{key: name.format(url=hub.url)})
    outcome = cli("sweep", run, *SWEEP, f"sweep.features={features}")
    outcome.refused("config.yaml", "no config or override of yours")
    assert not hub.asked


def test_a_url_in_a_blueprint_is_not_fetched_unasked(cli, hub, run, tmp_path):
    record = json.loads((run / "run.json").read_text())
    record["blueprint"] |= {"task": "finetune", "model": {"base": f"{hub.url}/x"}, "loss": {}, "sample": {}}
    (run / "run.json").write_text(json.dumps(record))
    (run / "config.yaml").write_text("task: finetune\ndata: {path: digits}\ntrain: {samples: 48}\n")
    cli("sample", run, "--out", tmp_path / "samples").refused(f"{hub.url}/x", "no config or override")
    assert not hub.asked


def test_what_the_user_has_named_once_is_fetched_later(hub, run):
    hub.publish({"file": b"guide"}, "them/later")
    edit(run, "sweep", guide="them/later")
    load_stored(run / "config.yaml")
    with pytest.raises(PosthocError, match="hf download them/later"):
        localise("them/later")
    load_stored(run / "config.yaml", ["sweep.guide=them/later"])
    load_stored(run / "config.yaml")
    assert (localise("them/later") / "file").read_bytes() == b"guide"


def test_new_keys_and_retuned_sampling_do_not_stop_a_resume(cli, run):
    values = yaml.safe_load((run / "config.yaml").read_text())
    del values["optimizer"]["groups"], values["model"]["dropout"], values["networks"], values["sweep"]
    (run / "config.yaml").write_text(yaml.safe_dump(values))
    cli("train", *DIGITS, "train.samples=56", "sample.steps=3", "sweep.budget=1k", "--out", run).ok()
    cli("train", *DIGITS, "model.dropout=0.37", "--out", run).refused("model.dropout", "0.37")


def test_names_in_latin_1_bytes(cli, tmp_path):
    data, run = tmp_path / os.fsdecode(b"caf\xe9"), tmp_path / os.fsdecode(b"r\xe9sultat")
    try:
        (data / os.fsdecode(b"th\xe9")).mkdir(parents=True)
    except OSError:
        pytest.skip("this file system holds UTF-8 names only")
    (data / "tea").mkdir()
    pictures = np.random.default_rng(0).integers(256, size=(2, 12, 8, 8), dtype=np.uint8)
    for folder, own in zip(sorted(data.iterdir()), pictures, strict=True):
        for number, picture in enumerate(own):
            Image.fromarray(picture).save(folder / f"{number}.png")
    for samples in (48, 56):
        cli("train", *DIGITS, f"data.path={data}", f"train.samples={samples}", "--out", run).ok()
    assert RunConfig.parse(load_stored(run / "config.yaml")).data.path == str(data)
    for file in ("config.yaml", "run.json", "log.txt", "environment.json"):
        assert (run / file).read_text("utf-8")
    cli("sweep", run, *SWEEP).ok()
    cli("inspect", run).ok()
    cli("sample", run, "--class", os.fsdecode(b"th\xe9"), "--seeds", "0", "--out", tmp_path / "samples").ok()

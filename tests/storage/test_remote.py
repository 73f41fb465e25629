import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from hub import files_of
from huggingface_hub import constants
from safetensors.torch import save

from posthoc import PosthocError, progress, reconstruct
from posthoc.storage.remote import download, from_hub, localise, pinned

RUNS = {f"runs/checkpoint-{n}/model.safetensors": save({"w": torch.ones(1) * n}) for n in (10, 20)}
RUNS |= {"runs/checkpoint-20/optimizer.pt": b"large", "other.safetensors": b"elsewhere"}
TWINS = {"model.safetensors": b"safe", "pytorch_model.bin": b"twin", "vae/pytorch_model.bin": b"only"}


def test_a_url_is_fetched_once(hub):
    hub.plain["/model.pkl"] = b"weights"
    for _ in range(2):
        path = localise(f"{hub.url}/model.pkl?download=1")
    assert (path.name, path.read_bytes(), len(hub.asked)) == ("model.pkl", b"weights", 1)


@pytest.mark.parametrize(("name", "phrase"), [("cut", "broke off"), ("absent", "404")])
def test_a_failed_download_leaves_nothing(hub, tmp_path, name, phrase):
    hub.plain, hub.cut = {"/cut": b"weights"}, ["/cut"]
    with pytest.raises(PosthocError, match=phrase):
        download(f"{hub.url}/{name}", tmp_path / "file")
    assert not list(tmp_path.iterdir())


def test_a_mistyped_local_path_is_not_looked_up(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(PosthocError, match=r"^runs/digts does not exist\.$"):
        localise("runs/digts")
    assert not hub.asked


@pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")
def test_checkpoints_on_a_hub_are_fetched_without_training_state(hub):
    hub.publish(RUNS)
    assert reconstruct("me/model/runs", window=10)["w"].item() == pytest.approx(15)
    assert not [path for path in hub.asked if "optimizer" in path or "other" in path]
    with pytest.raises(PosthocError, match="me/absent is no file or folder here"):
        localise("me/absent")


@pytest.mark.parametrize("trouble", ["offline", "silent", 429, 500, 503])
def test_without_the_hub_a_fetched_model_opens_and_another_is_refused_at_once(hub, monkeypatch, trouble):
    hub.publish(TWINS)
    hub.publish(TWINS, "me/other")
    folder = localise("me/model")
    assert sorted(hub.sent) == ["model.safetensors", "vae/pytorch_model.bin"]

    if trouble == "offline":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    elif trouble == "silent":
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        hub.answering.clear()
    else:
        hub.status = trouble
    hub.asked.clear()
    assert localise("me/model") == folder
    with pytest.raises(PosthocError, match="the Hub did not provide it"):
        localise("me/other")
    assert len(hub.asked) <= 2


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_a_pull_request_is_a_revision(hub, revision):
    main = hub.publish({"a/file": b"main"})
    hub.publish({"a/file": b"proposed"}, revision="refs/pr/1")
    assert (localise(f"me/model@{revision}") / "a/file").read_bytes() == b"proposed"
    assert localise(f"hf://me/model@{revision}/a/file").read_bytes() == b"proposed"
    assert localise(pinned(f"me/model@{revision}/a/file", main)).read_bytes() == b"main"


def test_a_mirror_that_serves_single_files_only(hub, monkeypatch):
    hub.publish(TWINS | {"config.json": b"{}"})
    hub.lists_trees = False
    assert list(files_of(localise("me/model", only=["config.json"]))) == ["config.json"]
    whole = files_of(localise("me/model"))
    assert sorted(whole) == ["config.json", "model.safetensors", "vae/pytorch_model.bin"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert files_of(localise("me/model")) == whole


def test_a_data_set_comes_the_same_way(hub):
    hub.publish({"a.txt": b"caption"}, "me/data")
    assert (from_hub("hf://datasets/me/data") / "a.txt").read_bytes() == b"caption"
    assert hub.asked[0].startswith("/api/datasets/")


def test_downloads_report_their_bytes(hub, monkeypatch, capsys):
    bars, real = [], progress.bar

    @contextmanager
    def watched(*arguments):
        with real(*arguments) as work:
            bars.append(work)
            yield work

    monkeypatch.setattr(progress, "bar", watched)
    hub.publish(TWINS | {"model.safetensors": bytes(50_000_000)})
    hub.plain["/file"] = b"weights"
    with progress.shown():
        for name in ("me/model", "me/model", f"{hub.url}/file"):
            localise(name)
    assert [(work.done, work.total) for work in bars] == [(50_000_004, 50_000_004), (0, None), (7, 7)]
    assert capsys.readouterr().err.count("downloading me/model (50 MB)") == 1


def test_the_hub_works_in_a_process_that_has_not_imported_its_client(hub):
    hub.publish(RUNS)
    code = "from posthoc.storage.remote import localise; print(*os.listdir(localise('me/model/runs')))"
    done = subprocess.run([sys.executable, "-c", f"import os; {code}"], capture_output=True, text=True)
    assert sorted(done.stdout.split()) == ["checkpoint-10", "checkpoint-20"], done.stderr

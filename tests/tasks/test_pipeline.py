"""Pipelines on the Hub, through its real client and a local server."""

import hashlib
import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
import torch
import yaml
from pipelines import finetuned, overrides, saved

import posthoc


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` as the repository me/model, at the commit `server.commit`, and `server.older`."""

    def do_GET(self):
        path, hub = self.path.partition("?")[0], self.server
        commit = next((old for old in hub.older if old in path), hub.commit)
        files, body = hub.older.get(commit, hub.files), None
        if path.startswith("/api/models/me/model/tree"):
            rows = [{"type": "file", "path": n, "size": len(d), "oid": commit} for n, d in files.items()]
            body = json.dumps(rows).encode()
        elif path.startswith("/api/models/me/model"):
            names = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "me/model", "sha": commit, "siblings": names}).encode()
        elif path.startswith("/me/model/resolve/") and (name := path.split("/", 5)[5]) not in hub.lost:
            body = files.get(name)
            hub.sent += [name] * (self.command == "GET")
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.sent, server.lost, server.commit, server.older = {}, [], [], "a" * 40, {}
        where = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "hub"}
        local = partial(huggingface_hub.snapshot_download, token=False, **where)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", local)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.getbasetemp()


def files_of(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}


def test_only_the_needed_weights_are_announced_and_fetched(cli, hub, root, tmp_path, monkeypatch):
    monkeypatch.setattr("posthoc.storage.remote._LARGE", 20_000)
    copies = ["v1.ckpt", "v1.safetensors", "unet/diffusion_pytorch_model.bin"]
    copies += [f"unet/diffusion_pytorch_model.{variant}.safetensors" for variant in ("fp16", "non_ema")]
    hub.files = files_of(saved(root, "text")[0]) | {name: name.encode() for name in copies}
    hub.files["README.md"] = b"---\nlicense: creativeml-openrail-m\n---\n"
    settings = overrides(root, "text", "model.base=me/model", "train.samples=4")
    trained = cli("train", "finetune", *settings, "--out", tmp_path / "run").ok()
    assert trained.err.count("downloading me/model") == 1 and not set(copies) & set(hub.sent)

    # The run keeps to the commit that it began with.
    hub.older, hub.commit, hub.files = {hub.commit: hub.files}, "b" * 40, {}
    cli("export", tmp_path / "run", "--to", "diffusers", "--out", tmp_path / "out").ok()
    header = yaml.safe_load((tmp_path / "out/README.md").read_text().split("---")[1])
    assert (header["base_model"], header["license"]) == ("me/model", "creativeml-openrail-m")
    assert not any(file.is_symlink() for file in (tmp_path / "out").rglob("*"))


def test_an_unsupported_pipeline_costs_no_download(cli, hub, root):
    hub.files = files_of(saved(root, "text")[0]) | {"model_index.json": b'{"_class_name": "FluxPipeline"}'}
    cli("train", "finetune", *overrides(root, "text", "model.base=me/model"), "--check").refused(
        "FluxPipeline"
    )
    assert not [name for name in hub.sent if name.endswith(".safetensors")]


@pytest.mark.parametrize("name", ["me/absent", "me/model"])
def test_a_failed_download_gets_one_message(cli, hub, root, name):
    hub.files, hub.lost = files_of(saved(root, "pixel")[0]), ["unet/diffusion_pytorch_model.safetensors"]
    cli("train", "finetune", *overrides(root, "pixel", f"model.base={name}"), "--check").refused(name, "Hub")


@pytest.mark.parametrize("form", ["diffusers", "safetensors"])
def test_an_export_loads_from_the_hub(cli, hub, root, tmp_path, form):
    cli("export", finetuned(root, "pixel"), "--to", form, "--out", tmp_path / "out").ok()
    hub.files = files_of(tmp_path / "out")
    assert torch.equal(posthoc.load("me/model").sample([0]), posthoc.load(tmp_path / "out").sample([0]))

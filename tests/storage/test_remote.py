import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from safetensors.torch import save

from posthoc import PosthocError, reconstruct
from posthoc.storage.remote import download, localise

COMMIT = "a" * 40
FILES = {f"runs/checkpoint-{n}/model.safetensors": save({"w": torch.ones(1) * n}) for n in (10, 20)}
FILES |= {"runs/checkpoint-20/optimizer.pt": b"large", "other.safetensors": b"elsewhere"}


class Handler(BaseHTTPRequestHandler):
    """Plain files, and as much of the Hub's protocol as its client needs for one repository."""

    def body(self, path):
        if path.startswith("/api/models/me/run/tree"):
            rows = [{"type": "file", "path": n, "size": len(d), "oid": COMMIT} for n, d in FILES.items()]
            return json.dumps(rows).encode()
        if path.startswith("/api/models/me/run"):
            return json.dumps(
                {"id": "me/run", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]}
            ).encode()
        if path.startswith("/me/run/resolve/"):
            return FILES.get(path.split("/", 5)[5])
        return b"weights" if path in ("/model.pkl", "/cut.pkl") else None

    def do_GET(self):
        body = self.body(self.path.partition("?")[0])
        self.server.asked.append(self.path)
        self.send_response(404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"") + (self.path == "/cut.pkl")))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_url_is_fetched_once(server):
    for _ in range(2):
        path = localise(f"{server.url}/model.pkl?download=1")
    assert (path.name, path.read_bytes(), len(server.asked)) == ("model.pkl", b"weights", 1)


def test_a_failed_download_leaves_nothing(server, tmp_path):
    for name, sha256, phrase in [
        ("cut", None, "broke off"),
        ("absent", None, "404"),
        ("model", "0", "SHA-256"),
    ]:
        with pytest.raises(PosthocError, match=phrase):
            download(f"{server.url}/{name}.pkl", tmp_path / "file", sha256)
    assert not list(tmp_path.iterdir())


def test_a_mistyped_local_path_is_not_looked_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(PosthocError, match=r"^runs/digts does not exist\.$"):
        localise("runs/digts")


@pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")
def test_checkpoints_on_a_hub_are_fetched_without_training_state(server, tmp_path, monkeypatch):
    from functools import partial

    import huggingface_hub

    local = partial(huggingface_hub.snapshot_download, endpoint=server.url, cache_dir=tmp_path, token=False)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", local)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    assert reconstruct("me/run/runs", window=10)["w"].item() == pytest.approx(15)
    assert not [path for path in server.asked if "optimizer" in path or "other" in path]
    with pytest.raises(PosthocError, match="me/absent does not exist here"):
        localise("me/absent")


def test_the_hub_works_in_a_process_that_has_not_imported_its_client(server, tmp_path):
    local_hub = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    done = subprocess.run(
        [sys.executable, "-c", "from posthoc.storage.remote import localise; localise('me/run/runs')"],
        env=os.environ | local_hub | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert len(list(tmp_path.rglob("model.safetensors"))) == 2

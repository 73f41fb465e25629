"""A small Hub on loopback, for the real huggingface_hub client."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

_API = re.compile(r"/api/(?:models|datasets)/([^/]+(?:/[^/]+)??)(?:/(revision|tree)/([^/]+))?/?")
_HISTORY = re.compile(r"/api/models/([^/]+/[^/]+)/(refs|commits/main)")
_FILE = re.compile(r"(?:/datasets)?/([^/]+(?:/[^/]+)?)/resolve/([^/]+)/(.+)")


def files_of(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.revisions = {}
        self.titles = {}  # Of the commits, the earliest first.
        self.plain = {}  # Bytes by path, for ordinary URLs.
        self.lost, self.cut = [], []  # Files that give 404; paths that break off.
        self.lists_trees = True  # Mirrors may not.
        self.gated = False  # Listings are public, and files are refused.
        self.status = None  # An error for every request.
        self.answering = threading.Event()  # Clear it, and requests hang.
        self.answering.set()
        self.asked, self.sent = [], []

    def publish(self, files, repository="me/model", revision="main", title="Upload"):
        """A new commit. Earlier ones stay reachable by their hash."""
        commit = hashlib.sha1(str(len(self.revisions)).encode() + repr(sorted(files)).encode()).hexdigest()
        self.revisions[repository, revision] = self.revisions[repository, commit] = commit, dict(files)
        self.titles[commit] = title
        return commit

    def history(self, repository, kind):
        commits = {name: at for (where, name), (at, _) in self.revisions.items() if where == repository}
        if kind == "refs":
            named = [{"name": n, "ref": n, "targetCommit": at} for n, at in commits.items() if n != at]
            return {"branches": named, "converts": [], "tags": []}
        usual = {"authors": [], "date": "2026-01-01T00:00:00.000Z", "message": ""}
        return [
            {"id": at, "title": self.titles[at], **usual} for at in reversed(self.titles) if at in commits
        ]

    def handle_error(self, *_):
        """A client that has given up is no error."""


class _Handler(BaseHTTPRequestHandler):
    def find(self, path):
        hub = self.server
        if match := _HISTORY.fullmatch(path):
            return "", json.dumps(hub.history(match[1], match[2])).encode()
        if match := _API.fullmatch(path):
            commit, files = hub.revisions[match[1], unquote(match[3] or "main")]
            if match[2] == "tree":
                if not hub.lists_trees:
                    raise KeyError(path)
                answer = [
                    {"type": "file", "path": n, "size": len(d), "oid": commit} for n, d in files.items()
                ]
            else:
                siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
                answer = {"id": match[1], "sha": commit, "siblings": siblings}
            return commit, json.dumps(answer).encode()
        if (match := _FILE.fullmatch(path)) and (name := unquote(match[3])) not in hub.lost:
            commit, files = hub.revisions[match[1], unquote(match[2])]
            hub.sent += [name] * (self.command == "GET")
            return commit, files[name]
        return "", hub.plain[path]

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(self.path)
        hub.answering.wait()
        try:
            status, (commit, body) = hub.status or 200, self.find(path)
        except KeyError:
            status, commit, body = hub.status or 404, "", b""
        is_gated = hub.gated and _FILE.fullmatch(path)
        self.send_response(401 if is_gated else status)
        if is_gated:
            self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", str(len(body) + (path in hub.cut)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """The client, in this process and in those it starts, sees only this Hub and an empty cache."""
    from huggingface_hub import constants

    home = tmp_path_factory.mktemp("hub")
    with Hub() as server:
        settings = {
            "HF_HUB_CACHE": str(home),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()

"""Models on the Hugging Face Hub or behind a URL, brought to the local cache."""

import hashlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from posthoc.errors import PosthocError, require
from posthoc.storage.atomic import atomic_path
from posthoc.storage.cache import cache_folder

_LARGE = 50 * 10**6
_HUB_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?(?:/(.*))?")
# Training state and other frameworks' copies of the weights.
_NEVER_NEEDED = [
    *("*optimizer*.pt", "*optimizer*.bin", "*rng_state*", "*random_states*", "*.tfevents.*"),
    *("*.onnx", "*.onnx_data", "*.msgpack", "*.h5", "*.ot", "*.tflite", "*openvino*", "*.mlpackage/*"),
]


def _announce(name: str, size: int) -> None:
    if size >= _LARGE and os.environ.get("RANK", "0") == "0":
        print(f"downloading {name} ({size / 1e6:,.0f} MB)", file=sys.stderr, flush=True)


def download(url: str, path: str | os.PathLike[str], sha256: str | None = None) -> Path:
    """Fetch `url` to `path`, which appears only once it is whole and has the given checksum."""
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    if not url.lower().startswith(("http://", "https://")):
        raise PosthocError(f"{url} is not an HTTP or HTTPS address.")
    digest = hashlib.sha256()
    with atomic_path(path) as partial:
        try:
            request = Request(url, headers={"User-Agent": "posthoc"})
            with urlopen(request, timeout=60) as response, partial.open("wb") as file:
                expected = int(response.headers.get("Content-Length") or 0)
                _announce(url, expected)
                while chunk := response.read(2**20):
                    digest.update(chunk)
                    file.write(chunk)
        except (OSError, HTTPException, ValueError) as error:
            raise PosthocError(f"could not download {url}: {error}.") from error
        if (size := partial.stat().st_size) < expected:
            raise PosthocError(f"the download of {url} broke off after {size:,} of {expected:,} bytes.")
        if sha256 is not None and digest.hexdigest() != sha256.lower():
            raise PosthocError(f"{url} has the SHA-256 checksum {digest.hexdigest()}, not {sha256}.")
    return Path(path)


def _from_url(url: str) -> Path:
    try:
        name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path).rpartition("/")[2]).lstrip(".")[-100:]
    except ValueError as error:
        raise PosthocError(f"{url} is not a valid address: {error}.") from error
    path = cache_folder("downloads-v1") / hashlib.sha256(url.encode()).hexdigest()[:16] / (name or "model")
    return path if path.is_file() else download(url, path)


def _fetch(hub: ModuleType, repository: str, *, bars: bool, **options: Any) -> Any:
    from huggingface_hub import utils

    hide = not bars and not utils.are_progress_bars_disabled()
    if hide:
        utils.disable_progress_bars()
    try:
        return hub.snapshot_download(repository, **options)
    finally:
        if hide:
            utils.enable_progress_bars()


def _from_hub(name: str, repository: str, revision: str | None, inner: str, only: Sequence[str]) -> Path:
    hub = require("huggingface_hub", "hub", f"{name} is not a local path, and looking for it on the Hub")
    patterns = [f"{inner}/{pattern}".lstrip("/") for pattern in only] + ([inner] if inner else [])
    options = {"revision": revision, "allow_patterns": patterns, "ignore_patterns": list(_NEVER_NEEDED)}
    try:
        files = _fetch(hub, repository, bars=False, dry_run=True, **options)
    except Exception:  # Offline, the cache may still have it; any other cause comes up again below.
        files = []
    safe = {Path(file.filename).parent for file in files if file.filename.endswith(".safetensors")}
    twins = [
        file.filename
        for file in files
        if re.search(r"model[^/]*\.bin(\.index\.json)?$", file.filename)
        and Path(file.filename).parent in safe
    ]
    options["ignore_patterns"] = [*_NEVER_NEEDED, *twins]
    size = sum(file.file_size for file in files if file.will_download and file.filename not in twins)
    _announce(name, size)
    try:
        path = Path(_fetch(hub, repository, bars=size >= _LARGE, **options)) / inner
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise PosthocError(f"{name} does not exist here, and the Hub did not provide it: {reason}") from error
    if not path.exists():
        raise PosthocError(f"the Hub repository {repository} has no '{inner}'.")
    return path


def localise(name: str | os.PathLike[str], only: Sequence[str] = ("*",)) -> Path:
    """A local path for a path, an HTTP(S) URL or a Hub name, `[hf://]owner/repository[@revision][/path]`.

    `only` limits which files of a Hub folder are fetched. A `Path` is always local.
    """
    if isinstance(name, str) and name.lower().startswith(("http://", "https://")):
        return _from_url(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.exists():
        return path
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    # A mistyped name inside a folder that is here must not turn into a download.
    if match and ".." not in path.parts and not Path(path.parts[0]).exists():
        return _from_hub(str(name), match[1], match[2], (match[3] or "").strip("/"), only)
    raise PosthocError(f"{name} does not exist.")

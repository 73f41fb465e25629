"""Models on the Hugging Face Hub or behind a URL, brought to the local cache."""

import glob
import hashlib
import os
import re
import shlex
import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from posthoc import progress
from posthoc.errors import PosthocError, first_line
from posthoc.storage.atomic import atomic_path
from posthoc.storage.cache import cache_folder

_LARGE = 50 * 10**6
_HUB_NAME = re.compile(
    r"(?P<scheme>hf://(?P<dataset>datasets/)?)?"
    r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*|(?(scheme)|(?!))))"  # Old repositories have no owner.
    r"(?:@(?P<revision>(?:refs/(?:pr|convert|heads|tags)/)?[\w.%-]+))?(?P<inner>/.*)?"
)
_WEIGHT_STEMS = (
    "model",
    "pytorch_model",
    "diffusion_pytorch_model",
    "adapter_model",
    "open_clip_pytorch_model",
)
# Training state and other frameworks' copies of the weights.
_NEVER_NEEDED = [
    *("*optimizer*.pt", "*optimizer*.bin", "*rng_state*", "*random_states*", "*.tfevents.*"),
    *("*.onnx", "*.onnx_data", "*.msgpack", "*.h5", "*.ot", "*.tflite", "*openvino*", "*.mlpackage/*"),
]
_ALLOWED = ".allowed"
_held: dict[str, str] = {}
"""The URLs and Hub repositories that stored files have named, each with that file."""


@contextmanager
def _downloading(name: str, size: int) -> Iterator[progress.Bar]:
    if size >= _LARGE:
        progress.message(f"downloading {name} ({size / 1e6:,.0f} MB)")
    with progress.bar(f"downloading {name}", size or None) as work:
        yield work


def download(url: str, path: str | os.PathLike[str]) -> Path:
    """Fetch `url` to `path`, which appears only once it is whole."""
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    if not is_url(url):
        raise PosthocError(f"{url} is not an HTTP or HTTPS address.")
    with atomic_path(path) as unfinished:
        try:
            request = Request(url, headers={"User-Agent": "posthoc"})
            with urlopen(request, timeout=60) as response, unfinished.open("wb") as file:
                expected = int(response.headers.get("Content-Length") or 0)
                with _downloading(url, expected) as work:
                    while chunk := response.read(2**20):
                        work.advance(file.write(chunk))
        except (OSError, HTTPException, ValueError) as error:
            raise PosthocError(f"could not download {url}: {error}.") from error
        size = unfinished.stat().st_size
        if size < expected:
            raise PosthocError(f"the download of {url} broke off after {size:,} of {expected:,} bytes.")
    return Path(path)


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def remote_names(values: Any) -> set[str]:
    """The URLs among nested values, and the Hub repositories that they might name."""
    if isinstance(values, dict | list | tuple):
        return set().union(*map(remote_names, values.values() if isinstance(values, dict) else values))
    if not isinstance(values, str):
        return set()
    if is_url(values):
        return {str(values)}
    match = _HUB_NAME.fullmatch(values)
    return {match["repository"]} if match else set()


def hold(names: Iterable[str], source: object) -> None:
    """These come from a stored file, so only the cache may provide them unless the user names them too."""
    _held.update(dict.fromkeys(names, str(source)))


def allow(names: Iterable[str]) -> None:
    """Note that the user has named these, so that their runs may fetch them later."""
    for name in names:
        _held.pop(name, None)
        if not os.path.exists(name):  # noqa: PTH110 (Path.exists raises for an overlong name)
            with suppress(OSError):  # A cache that is read-only must not stop the work.
                _folder_of(name).mkdir(parents=True, exist_ok=True)
                (_folder_of(name) / _ALLOWED).touch()


def check_asked(name: str, *command: str) -> None:
    """Refuse a URL or Hub repository that is held. `command` is how the user can fetch it."""
    if name in _held and not (_folder_of(name) / _ALLOWED).exists():
        raise PosthocError(
            f"{_held[name]} names {name}, which no config or override of yours has named. posthoc does not "
            f"fetch it on a stored file's word. If you trust it, fetch it once: {shlex.join(command)}"
        )


def _folder_of(url: str) -> Path:
    digest = hashlib.sha256(url.encode(errors="backslashreplace")).hexdigest()
    return cache_folder("downloads-v1") / digest[:16]


def _from_url(url: str) -> Path:
    try:
        name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path).rpartition("/")[2]).lstrip(".")[-100:]
    except ValueError as error:
        raise PosthocError(f"{url} is not a valid address: {error}.") from error
    path = _folder_of(url) / (name or "model")
    if path.is_file():
        return path
    check_asked(url, "posthoc", "inspect", url)
    return download(url, path)


def _twins(files: Collection[str]) -> list[str]:
    """Patterns for the pickled copies of weights that are there as safetensors too."""
    folders = {file[: file.rfind("/") + 1] for file in files if file.endswith(".safetensors")}
    # A leading `*` would reach into subfolders, so the libraries' names for weights are spelled out.
    return [f"{glob.escape(folder)}{stem}*.bin*" for folder in folders for stem in _WEIGHT_STEMS]


def _reporting_to(work: progress.Bar) -> Any:
    """A class of progress bar for the Hub's client that draws nothing itself."""
    from huggingface_hub.utils import tqdm

    lock = threading.Lock()

    class Reporter(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})
            self.counts_bytes, self.seen = options.get("unit") == "B", 0.0

        def update(self, n: float | None = 1) -> None:
            with lock:
                self.seen += n or 0
                # Bytes are counted as they arrive and again as they are written.
                if self.counts_bytes and self.seen > work.done:
                    work.advance(self.seen - work.done)

    return Reporter


def _fetched(hub: ModuleType, name: str, repository: dict[str, Any], wanted: list[str]) -> Path:
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
    from huggingface_hub.utils import filter_repo_objects

    # Unlike the client's own look-up, this one has a time limit and is not retried.
    listing = hub.HfApi().repo_info(
        **repository, files_metadata=True, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT
    )
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings}
    patterns: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": _NEVER_NEEDED}
    patterns["ignore_patterns"] = _NEVER_NEEDED + _twins(list(filter_repo_objects(sizes, **patterns)))
    commit = repository | {"revision": listing.sha}

    def missing() -> list[str]:
        files = filter_repo_objects(sizes, **patterns)
        return [f for f in files if not isinstance(hub.try_to_load_from_cache(filename=f, **commit), str)]

    with _downloading(name, sum(sizes[file] for file in missing())) as work:
        # Some mirrors lack the listing that this asks for, and serve single files only.
        with suppress(HfHubHTTPError, LocalEntryNotFoundError):
            hub.snapshot_download(**repository, **patterns, tqdm_class=_reporting_to(work))
        for file in missing():
            hub.hf_hub_download(**repository, filename=file)
    return _cached(hub, repository, wanted)


def _cached(hub: ModuleType, repository: dict[str, Any], wanted: list[str]) -> Path:
    look_up = partial(hub.snapshot_download, **repository, local_files_only=True)
    folder = Path(look_up(ignore_patterns="*"))
    present = [file.relative_to(folder).as_posix() for file in folder.rglob("*.safetensors")]
    return Path(look_up(allow_patterns=wanted, ignore_patterns=_NEVER_NEEDED + _twins(present)))


def _parts(name: str) -> re.Match[str]:
    match = _HUB_NAME.fullmatch(name)
    if not match:
        raise PosthocError(f"{name} is not a Hub name. Write it like owner/repository[@revision][/path].")
    return match


def pinned(name: str, revision: str) -> str:
    """The same Hub name at another revision."""
    parts = _parts(name)
    return f"{name[: parts.end('repository')]}@{revision}{parts['inner'] or ''}"


def _refusal(name: str, error: Exception) -> str:
    """Why the Hub did not provide `name`. Its client wraps the server's answer in errors of its own."""
    from huggingface_hub.errors import GatedRepoError

    name = name.removeprefix("hf://")
    cause: BaseException = error
    while cause.__cause__ and not isinstance(cause, GatedRepoError):
        cause = cause.__cause__
    if isinstance(cause, GatedRepoError):
        return (
            f"{name} is gated. Accept its licence on its page on the Hugging Face Hub, and log in here with "
            "`hf auth login`."
        )
    message = f"{name} is no file or folder here, and the Hub did not provide it: {first_line(error)}"
    if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
        message += " If it is private or gated, get access on its page and log in with `hf auth login`."
    return message


def from_hub(name: str, only: Sequence[str] = ("*",)) -> Path:
    """A model's or data set's files: from the Hub, or from its cache when the Hub does not answer."""
    import huggingface_hub as hub

    parts = _parts(name)
    inner, revision = (parts["inner"] or "").strip("/"), parts["revision"] and unquote(parts["revision"])
    kind = "dataset" if parts["dataset"] else "model"
    repository = {"repo_id": parts["repository"], "repo_type": kind, "revision": revision}
    wanted = [f"{inner}/{pattern}".lstrip("/") for pattern in only] + ([inner] if inner else [])
    options = ["--repo-type", kind, *(["--revision", revision] if revision else [])]
    try:
        check_asked(parts["repository"], "hf", "download", parts["repository"], *options)
        folder = _fetched(hub, name, repository, wanted)
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        try:
            folder = _cached(hub, repository, wanted)
        except (OSError, ValueError):
            if isinstance(error, PosthocError):
                raise error from None
            raise PosthocError(_refusal(name, error)) from error
    if not (folder / inner).exists():
        raise PosthocError(f"the Hub repository {parts['repository']} has no '{inner}'.")
    return folder / inner


def file_of(source: str, name: str) -> Path:
    """One file of a folder or of a Hub repository. The Hub is not asked for what its cache has."""
    folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not folder.exists():
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # `from_hub` says what is wrong with the name.
            cached = try_to_load_from_cache(source, name)
            if isinstance(cached, str):
                return Path(cached)
        folder = from_hub(f"hf://{source.removeprefix('hf://')}", only=[name])
    if not (folder / name).is_file():
        raise PosthocError(f"{source} is not a folder or Hub repository with a {name}.")
    return folder / name


def stored_base(name: str, named_in: object, only: Sequence[str] = ("*",)) -> Path:
    """The model that a stored file says it is built on: a local path or a Hub model, and nothing else."""
    if is_url(name) or name.startswith("hf://datasets/"):
        raise PosthocError(
            f"{named_in} names {name} as its base, which posthoc does not fetch on a stored file's word. "
            "If you trust it, give it as --base."
        )
    has_no_owner = re.fullmatch(r"\w[\w.-]*", name) and not os.path.exists(name)  # noqa: PTH110
    return localise(f"hf://{name}" if has_no_owner else name, only)


def localise(name: str | os.PathLike[str], only: Sequence[str] = ("*",)) -> Path:
    """A local path for a path, an HTTP(S) URL or a Hub name, `[hf://]owner/repository[@revision][/path]`.

    `only` limits which files of a Hub folder are fetched. A `Path` is always local.
    """
    if isinstance(name, str) and is_url(name):
        return _from_url(name)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.exists():
        return path
    match = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    # A mistyped name inside a folder that is here must not turn into a download.
    if match and ".." not in path.parts and not Path(path.parts[0]).exists():
        return from_hub(str(name), only)
    raise PosthocError(f"{name} does not exist.")

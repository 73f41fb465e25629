"""A run that is stored as one Hub revision for each step, named like `owner/repository@step*`."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType

from posthoc import progress
from posthoc.errors import PosthocError, first_few, first_line, require
from posthoc.storage.remote import from_hub

_NAME = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)@([^/]*[*?,\[][^/]*)(/.*)?")
_PUSHED_BY_TRAINER = re.compile(r"Training in progress, (step|epoch) (\d+)")


def names_revisions(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and not Path(name).exists()


def _on_the_hub(hub: ModuleType, repository: str, patterns: list[str]) -> dict[str, str]:
    """What to ask for, by name: branches and tags, or else the commits of a Trainer's `push_to_hub`."""
    api = hub.HfApi()
    api.repo_info(repository, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)  # The listings have no time limit.
    refs = api.list_repo_refs(repository)
    known = {ref.name: ref.name for ref in (*refs.branches, *refs.tags)}
    if not _matching(known.keys() - {"main"}, patterns):
        for commit in reversed(api.list_repo_commits(repository)):
            if pushed := _PUSHED_BY_TRAINER.fullmatch(commit.title):
                known[pushed[1] + pushed[2]] = commit.commit_id
    return known


def _in_the_cache(hub: ModuleType, repository: str) -> dict[str, str]:
    if not Path(hub.constants.HF_HUB_CACHE).is_dir():
        return {}
    cached = [
        item for item in hub.scan_cache_dir(hub.constants.HF_HUB_CACHE).repos if item.repo_id == repository
    ]
    return {name: name for item in cached for name in item.refs}


def _matching(names: set[str], patterns: list[str]) -> list[str]:
    return sorted(name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns))


def fetch_revisions(name: str) -> dict[str, Path]:
    """The folder of each revision that the name's patterns, separated by commas, match."""
    hub = require("huggingface_hub", "hub", f"reading {name}")
    parts = _NAME.fullmatch(name)
    assert parts
    repository, patterns, inner = parts[1], parts[2].split(","), parts[3] or ""
    try:
        known = _on_the_hub(hub, repository, patterns)
    except Exception as error:  # The Hub's client raises its own errors and those of its HTTP library.
        known = _in_the_cache(hub, repository)
        if not _matching(set(known), patterns):
            raise PosthocError(
                f"the Hub did not list the revisions of {repository}: {first_line(error)}"
            ) from error
    for pattern in patterns:
        if not _matching(set(known), [pattern]):
            raise PosthocError(
                f"{repository} has no revision like '{pattern}'. It has {first_few(sorted(known), 6)}."
            )
    chosen = _matching(set(known), patterns)
    progress.message(f"{name} is {len(chosen):,} revisions.")
    return {label: from_hub(f"{repository}@{known[label].replace('/', '%2F')}{inner}") for label in chosen}

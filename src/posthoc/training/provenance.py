"""What a run records of the code and the machine that made it."""

import platform
import subprocess
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import posthoc
from posthoc import distributed
from posthoc.storage.atomic import atomic_path, write_json, write_text
from posthoc.storage.text import read_json
from posthoc.training.folder import RunFolder

_PACKAGES = ("torch", "numpy", "safetensors", "pillow", "transformers", "diffusers", "peft")


def _git(*arguments: str) -> str | None:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace")


def _versions() -> dict[str, str]:
    found = {name: dist.version for name in _PACKAGES for dist in metadata.distributions(name=name)}
    return {"python": platform.python_version(), "posthoc": posthoc.__version__, **found}


def record_launch(run: RunFolder, device: torch.device, sources: Mapping[Path, Path]) -> None:
    """Describe the first launch in environment.json, and each later one under its `resumed`.

    `sources` maps each name under source/ to the user's file that is copied there.
    """
    commit = _git("rev-parse", "HEAD")
    launch: dict[str, Any] = {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": sys.argv[1:],
        "versions": _versions(),
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": distributed.world_size(),
        "threads": torch.get_num_threads(),
        "git_commit": commit and commit.strip(),
    }
    folder = run.source
    if run.environment.exists():
        record = read_json(run.environment)
        record["resumed"].append(launch)
        folder = run.source / f"resumed-{len(record['resumed'])}"
    else:
        record = {**launch, "resumed": []}
    run.source.mkdir(exist_ok=True)
    if commit and (diff := _git("diff", "--no-ext-diff", "--no-textconv", "HEAD")):
        write_text(folder / "git.diff", diff)
    for name, path in sources.items():
        with atomic_path(folder / name) as copy:
            copy.write_bytes(path.read_bytes())
    write_json(run.environment, record)

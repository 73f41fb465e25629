"""Checking an export in a Python that cannot import posthoc."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from torch import Tensor

from posthoc.errors import PosthocError

ROUNDING = 0.5
"""The mean difference from our pictures, in levels of 255, that rounding in float32 can explain."""
_FRAME = """
import json, sys
sys.modules["posthoc"] = None
code, given, result = json.load(sys.stdin)
exec(code)
import numpy
numpy.save(result, pictures)
"""


def check_alone(code: str, given: Any, folder: Path, ours: Tensor, allowed: float = ROUNDING) -> int:
    """Run `code` in `folder`. It reads the plain values `given`, and must leave `pictures` like `ours`.

    Returns the most levels by which a pixel differed.
    """
    with TemporaryDirectory() as scratch:
        result = Path(scratch, "pictures.npy")
        done = subprocess.run(
            [sys.executable, "-P", "-c", _FRAME],  # -P keeps the files in the folder from being imported.
            input=json.dumps([code, given, str(result)]).encode(),
            cwd=folder,
            env=os.environ | {"HF_MODULES_CACHE": scratch},
            capture_output=True,
        )
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise PosthocError(f"the export does not run, so nothing was written: {cause}")
        differences = np.abs(ours.cpu().numpy().astype(int) - np.load(result))
    if differences.mean() > allowed:
        raise PosthocError(
            f"the export's pictures differ from the model's by {differences.mean():.1f} of 255 levels on "
            "average, so nothing was written. Use --to safetensors for this model."
        )
    return int(differences.max())

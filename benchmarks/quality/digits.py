"""Time `posthoc train digits`, then judge its samples with scikit-learn and SciPy alone.

python -m benchmarks.quality.digits [--out RUN] [key=value ...]
"""

import argparse
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.linalg import sqrtm
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.svm import SVC


def posthoc(*arguments):
    subprocess.run([sys.executable, "-m", "posthoc", *map(str, arguments)], check=True)


def frechet(a, b):
    first, second = np.cov(a.T), np.cov(b.T)
    # Some border pixels never vary, so the product is singular.
    with warnings.catch_warnings(action="ignore"):
        root = sqrtm(first @ second).real
    return np.square(a.mean(0) - b.mean(0)).sum() + np.trace(first + second - 2 * root)


def judge(name, run, folder, *flags):
    """Seeds take the classes in turn, so 1,000 of them hold 100 of each."""
    posthoc("sample", run, "--seeds", "5000-5999", "--batch", 250, "--out", folder, *flags)
    samples = np.stack([np.array(Image.open(path)).ravel() / 255 for path in sorted(folder.iterdir())])
    digits = load_digits()
    real = digits.data / 16
    as_asked = np.mean(SVC().fit(real, digits.target).predict(samples) == np.arange(1000) % 10)
    nearest = np.median(cdist(samples, real).min(1))
    print(
        f"{name}: {as_asked:.1%} as asked, Frechet {frechet(samples, real):.4f}, nearest real {nearest:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run, began = options.out or Path(scratch, "run"), time.perf_counter()
        posthoc("train", "digits", *options.overrides, "--out", run)
        print(f"training and sweep: {time.perf_counter() - began:.0f} s")
        judge("best", run, Path(scratch, "best"))
        judge("plain", run, Path(scratch, "plain"), "--std", "plain")

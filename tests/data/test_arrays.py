import gzip
import hashlib
import struct
from dataclasses import replace

import numpy as np
import pytest
from datafiles import everything, opened, speckled, write
from sklearn.datasets import load_digits

from posthoc import progress
from posthoc.data.readers.arrays import FASHION, fashion_folder
from posthoc.errors import PosthocError


def idx(values):
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


def test_digits_are_scikit_learns():
    batch, truth = everything("digits"), load_digits()
    assert np.abs(batch["image"][:, 0].numpy() / 255 - truth.images / 16).max() < 0.51 / 255
    assert np.array_equal(batch["label"], truth.target)
    assert opened("digits", flip=True, holdout=0.1).reference.loading == "inline"


@pytest.mark.skipif(not FASHION.installed.is_dir(), reason="dataset-fashion-mnist is not installed")
def test_fashion_mnist_by_name_and_by_folder(capsys):
    with progress.shown():
        named, given = opened("fashion-mnist", split="test"), opened(FASHION.installed, split="test")
    (note,) = capsys.readouterr().err.splitlines()
    assert note.startswith(f"note: {FASHION.installed}: left out")
    assert named.fingerprint() == given.fingerprint()
    assert (len(named.reference), given.spec.classes[9], given.spec.height) == (10_000, "Ankle boot", 28)


def test_a_download_is_kept_only_if_its_checksum_is_right(hub, tmp_path, monkeypatch):
    values = {"train-images-idx3-ubyte.gz": speckled(2, 4, 4), "train-labels-idx1-ubyte.gz": np.uint8([0, 9])}
    hub.plain = {f"/{name}": gzip.compress(idx(array)) for name, array in values.items()}
    monkeypatch.setenv("POSTHOC_CACHE", str(tmp_path))
    mirror = replace(FASHION, installed=tmp_path / "absent", url=hub.url)
    with pytest.raises(PosthocError, match=r"checksum.*Debian"):
        fashion_folder(None, mirror)
    assert not list((tmp_path / "fashion-mnist").iterdir())
    checksums = {name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in values.items()}
    folder = fashion_folder(None, replace(mirror, checksums=checksums))
    # The name stands for Debian's copy, where there is one.
    assert everything(folder if FASHION.installed.is_dir() else "fashion-mnist")["label"].tolist() == [0, 9]


def test_idx_folders(tmp_path):
    images = speckled(3, 5, 4)
    files = {
        "train-images.idx3-ubyte": idx(images),
        "train-labels.idx1-ubyte.gz": gzip.compress(idx(np.uint8([2, 0, 1]))),
    }
    write(tmp_path, {**files, "t10k-images-idx3-ubyte.gz": gzip.compress(idx(images))[:-20]})
    batch = everything(tmp_path)
    assert np.array_equal(batch["image"][:, 0], images) and batch["label"].tolist() == [2, 0, 1]
    with pytest.raises(PosthocError, match=r"t10k.*truncated"):
        opened(tmp_path, split="test")


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x,
        lambda x: x.transpose(0, 3, 1, 2),
        lambda x: x / 255,
        lambda x: (x / 127.5 - 1).astype(np.float32),
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16) * 257,
    ],
)
def test_numpy_layouts_and_ranges(tmp_path, stored):
    images = speckled(2, 5, 6, 3)
    np.save(tmp_path / "images.npy", stored(images))
    np.save(tmp_path / "labels.npy", [[1], [0]])
    np.savez_compressed(tmp_path / "both.npz", x=stored(images), y=[1, 0])
    for name in ("images.npy", "both.npz"):
        batch = everything(tmp_path / name)
        assert np.array_equal(batch["image"].permute(0, 2, 3, 1), images) and batch["label"].tolist() == [
            1,
            0,
        ]
    assert everything(tmp_path / "both.npz", resolution=4, channels=1)["image"].shape == (2, 1, 4, 4)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"images": np.zeros((4, 64))}, "has shape"),
        ({"images": np.zeros((0, 8, 8))}, "has shape"),
        ({"images": np.full((1, 8, 8), np.nan)}, "has values from nan"),
        ({"images": np.array([{}])}, "not a whole NumPy file of numbers"),
        ({"images": np.zeros((2, 8, 8)), "labels": [1]}, "2 images, but labels"),
        ({"images": np.zeros((1, 8, 8)), "labels": [-1]}, "label -1"),
        ({"mu": [0], "sigma": [0]}, "holds mu, sigma"),
    ],
)
def test_unfit_arrays_are_refused(tmp_path, content, cause):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(PosthocError, match=cause):
        opened(tmp_path / "a.npz")

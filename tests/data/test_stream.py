import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from datafiles import encoded, levels, opened, speckled, write
from PIL import Image

from posthoc.data.stream import Stream
from posthoc.errors import PosthocError


def numbered(folder, count, first=0):
    folder.mkdir(exist_ok=True)
    np.save(folder / "a.npy", np.arange(first, first + count, dtype=np.uint8).reshape(-1, 1, 1))
    return folder / "a.npy"


def take(batches, count):
    return list(itertools.islice(batches, count))


@pytest.mark.parametrize("size", [1, 3, 37])
@pytest.mark.parametrize("world", [1, 2, 4])
def test_each_item_comes_once_an_epoch_whatever_the_ranks(tmp_path, size, world):
    stream = Stream(opened(numbered(tmp_path, size)), 5)
    steps = zip(*(take(stream.batches(0, 8, rank, world), size) for rank in range(world)), strict=True)
    shares = [share for step in steps for share in step]
    seen = [level for share in shares for level in levels(share)]
    assert torch.cat([share["position"] for share in shares]).tolist() == list(range(8 * size))
    assert seen == levels(stream.at(0, 8 * size))
    assert (np.sort(np.reshape(seen, (8, size))) == np.arange(size)).all()


def test_epochs_and_seeds_differ_and_late_epochs_are_whole(tmp_path):
    data = opened(numbered(tmp_path, 37))
    epochs = np.reshape(Stream(data, 0).indices(37 * 10**12, 37 * 500), (500, 37))
    assert (np.sort(epochs) == np.arange(37)).all() and len(np.unique(epochs, axis=0)) == 500
    assert Stream(data, 0).indices(0, 37) != Stream(data, 1).indices(0, 37)


def test_the_order_is_fixed_for_good(tmp_path):
    """Runs that were saved by an earlier release resume into this order."""
    assert Stream(opened(numbered(tmp_path, 10)), 0).indices(0, 12) == [1, 9, 6, 0, 5, 4, 2, 3, 7, 8, 1, 8]


@pytest.mark.parametrize("workers", [0, 3])
def test_resuming_gives_the_same_augmented_samples_and_no_generator_is_touched(tmp_path, workers):
    write(tmp_path, {f"{n}.png": encoded(Image.fromarray(speckled(6, 6, 4, seed=n))) for n in range(5)})
    options = {"flip": True, "transforms": [{"composite": {"color": "random"}}]}
    whole = Stream(opened(tmp_path, **options), 1).at(0, 40)["image"]
    states = torch.get_rng_state(), np.random.get_state()[1:3], random.getstate()
    resumed = take(Stream(opened(tmp_path, workers=workers, **options), 1).batches(13, 6, 1, 2), 4)
    assert all(torch.equal(batch["image"], whole[batch["position"]]) for batch in resumed)
    assert resumed[1]["position"].tolist() == [22, 23, 24]
    np.testing.assert_equal(
        (torch.get_rng_state().numpy(), np.random.get_state()[1:3], random.getstate()),
        (states[0].numpy(), *states[1:]),
    )


def test_half_of_the_samples_are_mirrored_and_the_data_stays(tmp_path):
    np.save(tmp_path / "a.npy", np.uint8([[[1, 2]]]))
    data = opened(tmp_path, flip=True)
    assert 450 < levels(Stream(data).at(0, 1000)).count(2) < 550
    assert levels(data.reference.load([0])) == [1]


def test_weights_set_the_shares_and_each_set_has_its_own_epochs(tmp_path):
    small, large = numbered(tmp_path / "a", 5), numbered(tmp_path / "b", 50, first=100)
    stream = Stream(opened(None, sets={"a": {"path": small, "weight": 3}, "b": {"path": large, "weight": 1}}))
    seen = np.array(levels(stream.at(0, 140_000)))
    assert (np.abs((seen < 100).reshape(-1, 20).sum(1) - 15) <= 1).all()
    assert (np.sort(seen[seen < 100].reshape(-1, 5)) == np.arange(5)).all()
    assert (np.sort(seen[seen >= 100].reshape(-1, 50)) == np.arange(100, 150)).all()
    assert levels(stream.at(70_001, 9)) == seen[70_001:70_010].tolist()
    unweighted = Stream(opened(None, sets={"a": {"path": small}, "b": {"path": large}}))
    assert set(Counter(levels(unweighted.at(0, 110))).values()) == {2}


def test_an_uneven_share_is_refused(tmp_path):
    with pytest.raises(PosthocError, match="evenly by 2"):
        Stream(opened(numbered(tmp_path, 3))).batches(0, 5, 0, 2)

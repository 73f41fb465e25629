import multiprocessing
import os
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from datafiles import speckled
from PIL import Image

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.data.stream import Stream
from posthoc.errors import PosthocError

IMAGES = speckled(3, 5, 6, 3)
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


def own(items, **options):
    return open_data(DataConfig.parse({"target": "mine.Set", **options}), lambda target, params: items)


@pytest.mark.parametrize(
    ("items", "labels", "captions"),
    [
        ([Image.fromarray(image) for image in IMAGES], None, None),
        (list(zip(IMAGES, "abc", strict=True)), None, list("abc")),
        (torch.utils.data.TensorDataset(TENSORS / 255, torch.tensor([0, 4, 1])), [0, 4, 1], None),
        (
            [{"image": x / 127.5 - 1, "label": [0.5, 1], "text": "t"} for x in TENSORS],
            [[0.5, 1]] * 3,
            ["t"] * 3,
        ),
    ],
)
def test_the_usual_kinds_of_item(items, labels, captions):
    batch = own(items).reference.load([0, 1, 2])
    assert torch.equal(batch["image"], TENSORS) and batch.get("caption") == captions
    assert (batch["label"].tolist() if "label" in batch else None) == labels


def test_clips_and_resizing():
    data = own([torch.zeros(3, 4, 8, 8, dtype=torch.uint8)], resolution=4, channels=1)
    assert data.spec.frames == 4 and data.reference.load([0])["image"].shape == (1, 1, 4, 4, 4)


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([], "no items"),
        (iter(IMAGES), "__len__"),
        (["a.png"], "is a str"),
        ([torch.randn(3, 8, 8)], "has values from"),
        ([IMAGES[0], IMAGES[0, :4]], "differ in size"),
        ([(IMAGES[0], 1), IMAGES[1]], "Set.1. has no label"),
    ],
)
def test_unfit_items_are_refused(items, cause):
    with pytest.raises(PosthocError, match=cause):
        own(items)


class Augmenting:
    fatal = False

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.fatal:
            os._exit(1)
        return np.uint8([[index, random.randrange(256), np.random.randint(256), torch.randint(256, ())]])


def test_users_augmentation_depends_on_the_position_alone_and_workers_outlast_signals():
    state = torch.get_rng_state(), random.getstate()
    data = own(Augmenting())
    whole = Stream(data).at(0, 100)["image"]
    assert data.reference.varies and all(len(column.unique()) > 50 for column in whole.flatten(1).T[1:])
    others = set(multiprocessing.active_children())
    batches = Stream(data, workers=1).batches(10, 4)
    for _ in range(8):
        batch = next(batches)
        assert torch.equal(batch["image"], whole[batch["position"]])
        (worker,) = set(multiprocessing.active_children()) - others
        os.kill(worker.pid, signal.SIGINT)
        os.kill(worker.pid, signal.SIGTERM)
        os.kill(worker.pid, signal.SIGUSR1)
    batches.close()
    assert multiprocessing.connection.wait([worker.sentinel], 20)
    assert torch.equal(torch.get_rng_state(), state[0]) and random.getstate() == state[1]


SIGNALLED_FROM_THE_START = """
import multiprocessing, os, signal, threading, time
from posthoc.data.parallel import in_processes

def pester():
    while not time.sleep(0.02):
        os.killpg(0, signal.SIGUSR1)

multiprocessing.set_start_method("forkserver")
signal.signal(signal.SIGUSR1, lambda *_: None)
threading.Thread(target=pester, daemon=True).start()
print(list(in_processes(abs, range(-3, 0), 1, 1)), flush=True)
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
"""


def test_a_signal_to_the_whole_group_spares_workers_that_are_not_forked():
    command = [sys.executable, "-c", SIGNALLED_FROM_THE_START]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True, check=False)
    assert (done.stdout, done.stderr) == ("[3, 2, 1]\n", "")


def test_a_dead_worker_is_an_error_and_not_a_hang():
    data = own(items := Augmenting())
    items.fatal = True
    with pytest.raises(PosthocError, match="worker died"):
        next(Stream(data, workers=2).batches(0, 4))

"""Shared by the quality benchmarks: a timed run, and a classifier that no sweep has seen."""

import os
import subprocess
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

from posthoc import media
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data


def fashion(split):
    dataset = open_data(DataConfig(path="fashion-mnist", split=split)).reference
    batch = dataset.load(range(len(dataset)))
    return batch["image"], batch["label"]


def train(out, *arguments):
    if (out / "best").exists():
        return
    began, before = time.monotonic(), sum(os.times()[2:4])
    subprocess.run([sys.executable, "-m", "posthoc", "train", *arguments, "--out", out], check=True)
    print(f"{out}: {time.monotonic() - began:.0f} s, of CPU time {sum(os.times()[2:4]) - before:.0f} s")


def fashion_classifier(path, restyle=torch.clone):
    """From uint8 images to class probabilities. It learns from the training set and `restyle` of it."""
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(1, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    if not path.exists():
        images, labels = fashion("train")
        images, labels = torch.cat([images, restyle(images)]), labels.repeat(2)
        batches, optimizer = torch.randperm(len(images)).split(64), torch.optim.Adam(network.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, total_steps=len(batches))
        for rows in batches:
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows] / 255), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        torch.save(network.state_dict(), path)
    network.load_state_dict(torch.load(path))

    network.requires_grad_(False)
    return lambda images: network(images / 255).softmax(1)


def save_rows(rows, path):
    enlarged = torch.cat(rows).repeat_interleave(2, -1).repeat_interleave(2, -2)
    media.save_image_grid(enlarged, path, rows=len(rows), padding=2)

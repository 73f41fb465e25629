"""Shared by the quality benchmarks: a timed run, and judges that share no code with the sweep's."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from posthoc import media
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.devices import autocast

FRESH_SEEDS = range(100_000, 100_600)
"""A sweep chooses on seeds from 10^9 and confirms on seeds from 0."""
REAL_IMAGES = 2000


def labelled(path, **settings):
    dataset = open_data(DataConfig(path=str(path), **settings)).reference
    batch = dataset.load(range(len(dataset)))
    return batch["image"], batch["label"]


def fashion(split):
    return labelled("fashion-mnist", split=split)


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


def frechet(first, second):
    """In float64. The trace of the root is the sum of the singular values of the centred rows' product."""
    a, b = ((rows.double() - rows.double().mean(0)) / (len(rows) - 1) ** 0.5 for rows in (first, second))
    means = (first.double().mean(0) - second.double().mean(0)).square().sum()
    return float(means + a.square().sum() + b.square().sum() - 2 * torch.linalg.svdvals(a @ b.T).sum())


class Judges:
    """Frechet distances to real test images, through transformers' own networks, and the right classes.

    DINOv2-small sees 56 px. Of microsoft/resnet-50, which no sweep uses, the pooled third stage sees 64 px.
    `folder` keeps the real images' features and the classifier. By default the data is Fashion-MNIST; for
    other `real` images and labels, the classifier is a linear one on their ResNet features.
    """

    def __init__(self, folder, real=None, device="cpu", precision="fp32"):
        from sklearn.linear_model import RidgeClassifier
        from transformers import Dinov2Model, ResNetModel

        self.precision = precision
        (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
        self.dino = Dinov2Model.from_pretrained("facebook/dinov2-small").eval().to(device)
        self.resnet = ResNetModel.from_pretrained("microsoft/resnet-50").eval().to(device)
        del self.resnet.encoder.stages[3]
        images, labels = (part[:REAL_IMAGES] for part in real or fashion("test"))
        if not (cached := folder / "real-features.pt").exists():
            torch.save(self.features(images), cached)
        self.real = torch.load(cached)
        if real is None:
            classifier = fashion_classifier(folder / "classifier.pt")
            self.classify = lambda images, _: classifier(images).argmax(1)
        else:
            linear = RidgeClassifier(alpha=100).fit(self.real["resnet"], labels)
            self.classify = lambda _, features: torch.as_tensor(linear.predict(features["resnet"]))

    @torch.no_grad()
    def features(self, images):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

        def through(network, edge):
            resized = F.interpolate(images / 255, edge, mode="bicubic", antialias=True).clamp(0, 1)
            parts = ((resized - mean) / std).to(network.device).split(50)
            with autocast(network.device, self.precision):
                return torch.cat([network(part).pooler_output.flatten(1) for part in parts]).float().cpu()

        return {"dinov2": through(self.dino, 56), "resnet": through(self.resnet, 64)}

    def __call__(self, images, labels):
        """For uint8 images and the classes that they were asked to show."""
        features = self.features(images)
        distances = {name: frechet(features[name], self.real[name]) for name in features}
        return distances | {"right": float((self.classify(images, features) == labels).float().mean())}

    def of_model(self, model, **sampling):
        """On `FRESH_SEEDS`, with the classes in turn."""
        labels = torch.tensor(FRESH_SEEDS) % len(model.task.spec.classes)
        return {"calls": model.calls} | self(model.sample(FRESH_SEEDS, **sampling), labels)


def save_rows(rows, path):
    enlarged = torch.cat(rows).repeat_interleave(2, -1).repeat_interleave(2, -2)
    media.save_image_grid(enlarged, path, rows=len(rows), padding=2)

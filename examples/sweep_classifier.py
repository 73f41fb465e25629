"""Train a digit classifier in a plain loop, then let `posthoc.sweep` choose its average and stopping point.

A third of the training labels are random, so the network first learns the digits and then memorises the
mistakes. When to stop, and how long to average, are both decided afterwards.

    python examples/sweep_classifier.py [FOLDER]
"""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import posthoc

STEPS, BATCH, TRAINING_IMAGES = 1600, 32, 900
folder = Path(sys.argv[1] if sys.argv[1:] else tempfile.mkdtemp(prefix="classifier-"))

torch.manual_seed(0)
digits = load_digits()
order = torch.randperm(len(digits.data))
images, labels = torch.tensor(digits.data).float()[order] / 16, torch.tensor(digits.target)[order]
x, y = images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES]
y = torch.where(torch.rand(len(y)) < 1 / 3, torch.randint_like(y, 10), y)
x_valid, y_valid = images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:]

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
ema = posthoc.Averager(model, stds=(0.05, 0.10))
for step in range(1, STEPS + 1):
    batch = torch.randint(len(x), (BATCH,))
    optimizer.zero_grad()
    F.cross_entropy(model(x[batch]), y[batch]).backward()
    optimizer.step()
    ema.update(BATCH)
    if step % 100 == 0:
        ema.save(folder / "snapshots", plain=step == STEPS)


@torch.no_grad()
def accuracy(weights, indices):
    """One value an example, from which the sweep gets its intervals."""
    model.load_state_dict(weights)
    return model(x_valid[indices]).argmax(1) == y_valid[indices]


result = posthoc.sweep(
    folder / "snapshots", accuracy, examples=len(x_valid), times=(1 / 8, 1 / 4, 1 / 2), out=folder
)
model.load_state_dict(result.weights)
print(result)
print(f"Report: {folder / 'report.html'}")

"""Post-hoc EMA in an accelerate loop, with gradient accumulation and resuming.

accelerate launch examples/accelerate_loop.py OUT [EPOCHS]
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import posthoc


def train(out: Path, epochs: int) -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2)
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    data = TensorDataset(pixels[:1536].float() / 16, labels[:1536])
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=32))

    ema = posthoc.Averager(model, stds=(0.05, 0.10))
    accelerator.register_for_checkpointing(ema)
    if (out / "state").exists():
        accelerator.load_state(out / "state")

    samples = 0
    for _ in range(ema.samples // len(data), epochs):
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(inputs), targets))
                optimizer.step()
                optimizer.zero_grad()
            samples += len(inputs) * accelerator.num_processes
            if accelerator.sync_gradients:  # The optimizer has stepped.
                ema.update(samples)
                samples = 0
        ema.save(out / "snapshots")  # On every rank; only the first writes.
        accelerator.save_state(out / "state")

    accelerator.wait_for_everyone()
    network = accelerator.unwrap_model(model).cpu()
    for std in (0.02, 0.075, 0.2):
        network.load_state_dict(posthoc.reconstruct(out / "snapshots", std=std))
        right = network(pixels[1536:].float() / 16).argmax(1) == labels[1536:]
        accelerator.print(f"std {std}: {right.float().mean():.1%} of the held-out digits are right")


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 8)

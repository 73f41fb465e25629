"""Synthetic snapshots for the reconstruction benchmarks: a random walk over tensors shaped like a U-Net's."""

import copy
import itertools
import pickle

import torch
from safetensors.torch import save_file
from torch import nn

from posthoc import Averager

STDS = (0.05, 0.10)
INTERVAL = 1024 * 1000


def network(parameters):
    """Residual blocks of EDM2's smallest widths. 31M parameters make about 200 tensors."""
    blocks, total = nn.ModuleList(), 0
    for width in itertools.cycle((64, 128, 192, 256)):
        if total >= parameters:
            return blocks
        shapes = {
            "gain": (),
            "conv0": (width, width, 3, 3),
            "emb": (width, 256),
            "conv1": (width, width, 3, 3),
        }
        blocks.append(nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()}))
        total += sum(parameter.numel() for parameter in blocks[-1].parameters())
    return blocks


@torch.no_grad()
def write_snapshots(folder, parameters, count, formats=("safetensors",)):
    """`count` float16 snapshots in `folder / format`, for safetensors, pickle, folders and ema-pytorch."""
    model = network(parameters)
    half = copy.deepcopy(model).half() if formats != ("safetensors",) else None
    ema = Averager(model, STDS)
    noise = torch.randn(2**21) * 0.1
    for kind in formats:
        (folder / kind).mkdir(parents=True)
    for time in range(1, count // len(STDS) + 1):
        for weight in model.parameters():
            start = int(torch.randint(2**20, ()))
            weight += noise[start : start + weight.numel()].view(weight.shape)
        ema.update(INTERVAL)
        pending = ema.capture(dtype="float16")
        if "safetensors" in formats:
            pending.write(folder / "safetensors")
        for index, (_, tensors) in enumerate(pending.averages):
            if "pickle" in formats:
                half.load_state_dict(tensors)
                name = f"network-snapshot-{ema.samples // 1000:07d}-{STDS[index]:.3f}.pkl"
                with (folder / "pickle" / name).open("wb") as file:
                    pickle.dump({"ema": half}, file)
            if "folders" in formats:  # The two averages stand in for two steps' weights.
                checkpoint = folder / "folders" / f"checkpoint-{500 * (len(STDS) * (time - 1) + index + 1)}"
                checkpoint.mkdir()
                (checkpoint / "config.json").write_text("{}")
                save_file(tensors, checkpoint / "model.safetensors", {"format": "pt"})
            if "ema-pytorch" in formats:
                state = {f"ema_model.{name}": tensor for name, tensor in tensors.items()}
                state |= {"initted": torch.tensor(1.0), "step": torch.tensor(time)}
                torch.save(state, folder / "ema-pytorch" / f"{index}.{time}.pt")

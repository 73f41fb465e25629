"""Whether an edit stays with its input whatever the sampler is, how a filling joins, and the docs' picture.

python -m benchmarks.quality.editing MODEL [--picture FILE]

MODEL draws Fashion-MNIST by class. The inputs are real pictures.
"""

import argparse

import torch

import posthoc
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data

COUNT = 64
SAMPLERS = {
    "Heun, 16 steps from 80": {"solver": "heun", "steps": 16},
    "Euler, 4 steps from 30": {"solver": "euler", "steps": 4, "sigma_max": 30, "sigma_min": 0.2, "rho": 2},
}


def distance(first, second):
    return (first.float() - second.float()).square().mean((1, 2, 3)).sqrt()


def seam(pictures, row):
    """The mean step in grey levels from the row above the mask to its first."""
    return float((pictures[:, :, row].float() - pictures[:, :, row - 1].float()).abs().mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--picture")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = posthoc.load(options.model, device=options.device)
    real = open_data(DataConfig(path="fashion-mnist")).reference.load(range(COUNT))
    seeds, given = range(COUNT), {"image": real["image"], "label": real["label"].tolist()}
    for name, sampler in SAMPLERS.items():
        edit = model.sample(seeds, **given, **sampler)
        plain = model.sample(seeds, label=given["label"], **sampler)
        to_input, to_plain = distance(edit, real["image"]), distance(edit, plain)
        print(
            f"{name}: {to_input.mean():.0f} levels from the input, {to_plain.mean():.0f} from the picture "
            f"drawn without it; nearer to the input in {(to_input < to_plain).sum()} of {COUNT}"
        )
    row = real["image"].shape[2] // 2
    mask = (torch.arange(2 * row) >= row)[:, None].expand(-1, 2 * row)
    filled = model.sample(seeds, **given, mask=mask)
    pasted = torch.where(mask, plain, real["image"])
    for name, pictures in (("filled", filled), ("real", real["image"]), ("pasted", pasted)):
        print(f"Seam, {name}: {seam(pictures, row):.0f} levels")
    if options.picture:
        few = {key: value[:12] for key, value in given.items()}
        rows = [few["image"], *(model.sample(range(12), **few, strength=one) for one in (0.25, 0.5, 0.75))]
        rows += [few["image"].masked_fill(mask, 128), filled[:12], model.sample([7, 9], interpolate=10)]
        grid = posthoc.media.image_grid(torch.cat(rows), rows=len(rows))
        posthoc.media.save_image(grid.repeat_interleave(2, 1).repeat_interleave(2, 2), options.picture)


if __name__ == "__main__":
    main()

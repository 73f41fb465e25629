"""The sweep of LoRAs against the last checkpoint, the best held-out loss and a full grid.

    python -m benchmarks.quality.choosing_loras FOLDER --cifar CIFAR --base text horse ship frog

Each subject is 20 pictures of a CIFAR-10 class. The judge is the MMD to that class's 400 test pictures, in
the third stage of microsoft/resnet-50; for the text model they are put in the prompts' settings. The sweep
sees neither that network nor those pictures. The grid has 16 pictures in each cell of checkpoints by
strengths, and the judge itself ranks it: its best three cells that do not copy are drawn again, and the best
of those counts. What FOLDER holds is not trained or drawn again.
"""

import argparse
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import posthoc
from benchmarks.data_sets import subject_loras as subjects
from benchmarks.quality.judging import save_rows
from posthoc.allocator import keep_freed_memory
from posthoc.metrics.copies import CopyCheck
from posthoc.metrics.estimate import Estimate

STRENGTHS, GRID_PICTURES, GRID_FINALISTS = (0.4, 0.6, 0.8, 1.0, 1.2), 16, 3
GRID_SEEDS, FRESH_SEEDS = 50_000, 100_000
UNSEEN = ("horse", "ship", "frog", "truck")
"""The classes that the text model is not trained on."""
MOST_COPIES, GUIDANCE = 0.05, 2.0


class Judge:
    def __init__(self, unseen, device):
        from transformers import ResNetModel

        self.network = ResNetModel.from_pretrained("microsoft/resnet-50").eval().to(device)
        del self.network.encoder.stages[3]
        self.device = device
        self.real = self.features(unseen)
        self.width = torch.cdist(self.real, self.real).square().median()

    @torch.no_grad()
    def features(self, pictures):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        resized = (F.interpolate(pictures, 64, mode="bicubic", antialias=True).clamp(0, 1) - mean) / std
        pooled = [self.network(part.to(self.device)).pooler_output for part in resized.split(64)]
        return torch.cat(pooled).flatten(1).double().cpu()

    def _kernel(self, first, second):
        """Each row's mean, without a picture's own pair."""
        values = torch.exp(-torch.cdist(first, second).square() / self.width)
        return (values.sum(1) - 1) / (len(second) - 1) if first is second else values.mean(1)

    def __call__(self, pictures):
        """The unbiased MMD, times 1,000."""
        drawn = self.features(pictures)
        own, across = self._kernel(drawn, drawn), self._kernel(drawn, self.real)
        value = own.mean() - 2 * across.mean() + self._kernel(self.real, self.real).mean()
        return Estimate(1000 * float(value), 2000 * (own - across).numpy())


class Painter:
    """Draws with a LoRA merged into the base's weights, by no code of posthoc."""

    def __init__(self, pipe, steps):
        self.pipe, self.steps = pipe, steps
        self.base = {name: weight.clone() for name, weight in pipe.unet.state_dict().items()}

    def __call__(self, file, strength, seeds):
        factors = {
            name.removeprefix("unet."): one.to(self.pipe.device) for name, one in load_file(file).items()
        }
        weights = dict(self.base)
        for name in (name.removesuffix(".lora_A.weight") for name in factors if ".lora_A." in name):
            change = factors[f"{name}.lora_B.weight"].flatten(1) @ factors[f"{name}.lora_A.weight"].flatten(1)
            weight = weights[f"{name}.weight"]
            weights[f"{name}.weight"] = weight + strength * change.view_as(weight)
        self.pipe.unet.load_state_dict(weights)
        arguments = {"batch_size": len(seeds)}
        if hasattr(self.pipe, "encode_prompt"):
            prompts = [subjects.PROMPTS[seed % len(subjects.PROMPTS)] for seed in seeds]
            arguments = {"prompt": prompts, "guidance_scale": GUIDANCE, "clean_caption": False}
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        with torch.autocast(self.pipe.device.type, torch.bfloat16):
            drawn = self.pipe(
                **arguments, generator=generators, num_inference_steps=self.steps, output_type="np"
            )
        self.pipe.unet.load_state_dict(self.base)
        return torch.from_numpy(drawn.images).permute(0, 3, 1, 2)


def file_digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()[:16]


def in_bytes(pictures):
    return (pictures * 255).round().byte()


def open_base(options):
    """The pipeline, and its name for the sweep."""
    if options.base == "pixel":
        return subjects.pixel_model(options.device), "google/ddpm-cifar10-32"
    import diffusers

    if not (folder := options.folder / "base").exists():
        sizes = options.base_steps, options.device, options.base_batch, options.width
        subjects.text_model(options.cifar, UNSEEN, *sizes).save_pretrained(folder)
    pipe = diffusers.IFPipeline.from_pretrained(folder).to(options.device)
    pipe.set_progress_bar_config(disable=True)
    return pipe, str(folder)


def trained(pipe, name, options):
    """The folder of LoRAs, that of their pictures, and the place of the best held-out loss."""
    loras, pictures = options.folder / name, options.folder / f"{name}-pictures"
    files, losses = subjects.files_of(options.cifar, "train", name), options.folder / f"{name}-losses.json"
    own, held_out = files[: subjects.PICTURES], files[subjects.PICTURES : 2 * subjects.PICTURES]
    pictures.mkdir(parents=True, exist_ok=True)
    for file in own:
        shutil.copy(file, pictures)
    if not losses.exists():
        training = options.steps, options.rate, options.batch, options.device
        losses.write_text(json.dumps(subjects.train_lora(pipe, own, held_out, loras, *training)))
    return loras, pictures, int(np.argmin(json.loads(losses.read_text())))


def swept(loras, pictures, base, budget, options):
    arguments = {"settings": {"steps": options.sampling_steps, "scheduler": "dpm++", "precision": "bf16"}}
    if options.base == "text":
        settings = {"scheduler": "own", "guidance": GUIDANCE, "options": {"clean_caption": False}}
        arguments = {"settings": arguments["settings"] | settings, "prompts": subjects.PROMPTS}
    out, device = loras.with_name(f"{loras.name}-swept"), str(options.device)
    record = posthoc.sweep_loras(
        loras, out, data=pictures, base=base, budget=budget, device=device, show=False, **arguments
    )
    return out / record["best"], record


def measure(pipe, base, name, options):
    loras, pictures, best_loss = trained(pipe, name, options)
    files, paint = sorted(loras.iterdir()), Painter(pipe, options.sampling_steps)
    unseen = subjects.read(subjects.files_of(options.cifar, "test", name))
    if options.base == "text":
        changes = list(subjects.SETTINGS.values())
        unseen = torch.cat([changes[n % len(changes)](picture[None]) for n, picture in enumerate(unseen)])
    own = in_bytes(subjects.read(sorted(pictures.iterdir())))
    judge, copies = Judge(unseen, options.device), CopyCheck(own)

    def judged(file, strength, first_seed, count):
        kept = options.folder / "drawn" / f"{file_digest(file)}-{strength}-{first_seed}-{count}.pt"
        if not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            torch.save(in_bytes(paint(file, strength, range(first_seed, first_seed + count))), kept)
        drawn = torch.load(kept)
        return judge(drawn / 255), float(copies.match(drawn).copied.double().mean()), drawn[:12]

    cells = [(file, strength) for file in files for strength in STRENGTHS]
    winner, record = swept(loras, pictures, base, len(cells) * GRID_PICTURES // 4, options)
    grid = {cell: judged(*cell, GRID_SEEDS, GRID_PICTURES) for cell in cells}
    leaders = sorted((cell for cell in cells if not grid[cell][1]), key=lambda cell: grid[cell][0].value)
    contenders = {"winner": (winner, 1.0), "last": (files[-1], 1.0), "best loss": (files[best_loss], 1.0)}
    fresh = {
        cell: judged(*cell, FRESH_SEEDS, options.pictures)
        for cell in dict.fromkeys([*contenders.values(), *leaders[:GRID_FINALISTS]])
    }
    contenders["grid"] = min(
        leaders[:GRID_FINALISTS], key=lambda cell: (fresh[cell][1] > MOST_COPIES, fresh[cell][0].value)
    )
    drawn = f"{record['spent']} pictures against {len(cells) * GRID_PICTURES}"
    print(f"{name}: {record['winner']['label']}, from {drawn}")
    for role, (file, strength) in contenders.items():
        score, copied, _ = fresh[file, strength]
        gap = score - fresh[winner, 1.0][0]
        print(
            f"  {role:10}{score.value:7.1f}  behind the winner by {gap.value:+6.1f} +/- {gap.margin:4.1f}"
            f"  copies {copied:4.0%}  {file.stem} at {strength}",
            flush=True,
        )
    save_rows([fresh[cell][2] for cell in contenders.values()], options.folder / f"{name}.png")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("subjects", nargs="+", choices=subjects.CLASSES)
    parser.add_argument("--cifar", type=Path, required=True, help="holds train/CLASS and test/CLASS")
    parser.add_argument("--base", choices=("pixel", "text"), default="text")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=1200, help="of each LoRA")
    parser.add_argument("--rate", type=float, default=1e-3)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--sampling-steps", type=int, default=12)
    parser.add_argument("--pictures", type=int, default=240, help="for each final figure")
    for flag, usual in (("--base-steps", 2400), ("--base-batch", 96), ("--width", 64)):
        parser.add_argument(flag, type=int, default=usual, help="of the text model")
    options = parser.parse_args()
    keep_freed_memory()
    pipe, base = open_base(options)
    for name in options.subjects:
        measure(pipe, base, name, options)


if __name__ == "__main__":
    main()

"""Fitted samplers for google/ddpm-cifar10-32, exported, against diffusers' schedulers.

    python -m benchmarks.quality.fitted_cifar CIFAR_TEST_FOLDER WORK [--seeds 2000] [--ref TRAIN]

The sweeps see no test picture. diffusers alone draws everything, on seeds that chose nothing, and judged
by the Gaussian MMD against real test pictures. Stock schedulers are ranked by that same score on other seeds,
and the best by each judge is kept. Pictures already in WORK are not drawn again.
"""

import argparse
import functools
import json
import time
from pathlib import Path

import diffusers
import torch
from PIL import Image, ImageDraw

import posthoc
from benchmarks.quality.judging import Judges, labelled
from posthoc.devices import autocast
from posthoc.models.export import export as write_export

MODEL = "google/ddpm-cifar10-32"
FIRST_SEED, FIRST_SCREENING_SEED = 100_000, 200_000
DPM, UNIPC = "DPMSolverMultistepScheduler", "UniPCMultistepScheduler"
STOCK = {
    "DDIM": ("DDIMScheduler", {}),
    "DDIM, trailing": ("DDIMScheduler", {"timestep_spacing": "trailing"}),
    "DPM-Solver++": (DPM, {}),
    "DPM-Solver++, Karras": (DPM, {"use_karras_sigmas": True}),
    "DEIS": ("DEISMultistepScheduler", {}),
    "UniPC": (UNIPC, {}),
    "UniPC, Karras": (UNIPC, {"use_karras_sigmas": True}),
    "UniPC, order 3": (UNIPC, {"solver_order": 3}),
}
TIMESTEPS = [[595, 290, 60], [540, 290, 90], [680, 330, 60], [480, 230, 50], [595, 340, 130], [595, 220, 40]]
"""For DPM-Solver++ at 3 calls, beside the list that the sweep found."""
TEACHER_STEPS = 50


def mmd(ours, real):
    """Times 1,000, in float64, and each sample's influence on it."""
    ours, real = ours.double(), real.double()

    def kernel(first, second):
        return (-torch.cdist(first, second).square() / (2 * real.var(0).sum())).exp()

    def among(rows):
        return (kernel(rows, rows).sum(1) - 1) / (len(rows) - 1)

    within, between = among(ours), kernel(ours, real).mean(1)
    return 1000 * float((within - 2 * between).mean() + among(real).mean()), 2000 * (within - between)


class Bench:
    def __init__(self, options):
        self.options, self.device = options, torch.device(options.device)
        images, labels = labelled(options.real)
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        self.judges = Judges(options.work, (images[order], labels[order]), options.device)
        self.pipe = diffusers.DDPMPipeline.from_pretrained(MODEL).to(self.device)
        self.config = self.pipe.scheduler.config

    def draw(self, pipe, first, count, **arguments):
        pipe.set_progress_bar_config(disable=True)
        batches = []
        for seeds in torch.arange(first, first + count).split(16 if self.device.type == "cpu" else 500):
            generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
            with autocast(self.device, self.options.precision):
                batches.append(pipe(len(seeds), generators, output_type="np", **arguments).images)
        return torch.cat([(torch.tensor(batch) * 255).round().byte().movedim(-1, 1) for batch in batches])

    def stock(self, name, steps, first, count):
        """`name` is one of `STOCK`, or a list of timesteps."""
        if not (file := self.options.work / f"{name}-{steps}-{first}-{count}.pt").exists():
            kind, changes = STOCK.get(name, (DPM, {}))
            self.pipe.scheduler = scheduler = getattr(diffusers, kind).from_config(self.config, **changes)
            # DDPMPipeline passes a generator, which some schedulers do not take and none of these uses.
            step = scheduler.step
            scheduler.step = lambda *given, generator: step(*given)
            if name not in STOCK:
                own = functools.partial(scheduler.set_timesteps, timesteps=json.loads(name))
                scheduler.set_timesteps = lambda _: own()
            torch.save(self.draw(self.pipe, first, count, num_inference_steps=steps), file)
        return torch.load(file)

    def scores(self, pictures):
        features = self.judges.features(pictures)
        return {judge: mmd(features[judge].cpu(), self.judges.real[judge].cpu()) for judge in features}

    def best(self, names, steps):
        if len(names) == 1:
            return names
        count = self.options.screening
        scores = {name: self.scores(self.stock(name, steps, FIRST_SCREENING_SEED, count)) for name in names}
        return sorted({min(names, key=lambda name: scores[name][judge][0]) for judge in self.judges.real})

    def fitted(self, calls):
        """The export of a sweep. All the sweeps write to one folder, and so share the teacher's pictures."""
        options, name = self.options, f"{calls}{'-ref' * bool(self.options.ref)}"
        export, out = options.work / f"export-{name}", options.work / "sweep"
        if not export.exists():
            given = {"ref": options.ref, "budget": options.budget, "device": options.device}
            began, record = time.process_time(), posthoc.sweep_pipeline(MODEL, out, calls=calls, **given)
            print(f"{record['winner']['label']}: {time.process_time() - began:.0f} CPU s")
            print(*record["notes"], sep="\n", flush=True)
            (options.work / f"sweep-{calls}.json").write_text(json.dumps(record))
            write_export(posthoc.load(out, device=options.device), "diffusers", export)
        if not (file := options.work / f"fitted-{name}-{options.seeds}.pt").exists():
            pipe = diffusers.DiffusionPipeline.from_pretrained(export, trust_remote_code=True).to(self.device)
            torch.save(self.draw(pipe, FIRST_SEED, options.seeds), file)
        return torch.load(file)

    def report(self, name, calls, pictures, rival=None):
        """With a `rival`'s pictures, also the differences from its scores, with their 95% intervals."""
        teacher = self.stock("DPM-Solver++, Karras", TEACHER_STEPS, FIRST_SEED, self.options.taught)
        apart = (pictures[: len(teacher)].float() - teacher).square().mean().sqrt() / 127.5
        line = f"{name:34} {calls:2} calls  apart {apart:.4f}"
        theirs = rival is not None and self.scores(rival)
        for judge, (value, influence) in self.scores(pictures).items():
            line += f"  {judge} {value:6.1f}"
            if theirs:
                margin = 1.96 * (influence - theirs[judge][1]).std() / len(influence) ** 0.5
                line += f" ({value - theirs[judge][0]:+.1f} +/- {margin:.1f})"
        print(line, flush=True)


def save_figure(rows, path, shown=10, edge=64, margin=230):
    """The first seeds by each sampler, with its name at the left."""
    page = Image.new("RGB", (margin + shown * (edge + 2), len(rows) * (edge + 2)), "white")
    for number, (name, pictures) in enumerate(rows.items()):
        top = number * (edge + 2)
        ImageDraw.Draw(page).text((margin - 10, top + edge // 2), name, "black", anchor="rm", font_size=15)
        for place, picture in enumerate(pictures[:shown]):
            tile = Image.fromarray(picture.movedim(0, -1).numpy()).resize((edge, edge), Image.NEAREST)
            page.paste(tile, (margin + place * (edge + 2), top))
    page.save(path, optimize=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real")
    parser.add_argument("work", type=Path)
    parser.add_argument("--calls", type=int, nargs="*", default=[5, 4, 3])
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--taught", type=int, default=256, help="The seeds that the teacher draws too.")
    parser.add_argument("--screening", type=int, default=256)
    parser.add_argument("--at-10", nargs="+", default=list(STOCK), help="The schedulers to rank at 10 calls.")
    parser.add_argument("--ref", help="Training pictures, for the sweeps.")
    parser.add_argument("--budget", type=int, help="Of each sweep.")
    parser.add_argument("--precision", default="fp32", help="Of the stock schedulers. An export has its own.")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    bench, seeds = Bench(options), (FIRST_SEED, options.seeds)

    bench.fitted(options.calls[0])
    teacher = bench.stock("DPM-Solver++, Karras", TEACHER_STEPS, FIRST_SEED, options.taught)
    if options.taught == options.seeds:
        bench.report("teacher", TEACHER_STEPS, teacher)
    rows = {f"The teacher, {TEACHER_STEPS} calls": teacher}
    for name in bench.best(options.at_10, 10):
        bench.report(name, 10, at_10 := bench.stock(name, 10, *seeds))
    for calls in options.calls:
        bench.report("fitted", calls, fitted := bench.fitted(calls), at_10)
        rivals = bench.best(list(STOCK), calls) if calls < 5 or options.device != "cpu" else []
        if calls == 3:
            record = json.loads((options.work / "sweep-3.json").read_text())
            found = record["without_our_code"].get("timesteps")
            rivals += bench.best([str(levels) for levels in [*TIMESTEPS, found] if levels], calls)
        for name in rivals:
            bench.report(name, calls, bench.stock(name, calls, *seeds))
        rows[f"Fitted, {calls} calls"] = fitted
        rows |= {f"{name}, {calls} calls": bench.stock(name, calls, *seeds) for name in rivals[:1]}
    save_figure(rows, options.work / "fitted-cifar.png")


if __name__ == "__main__":
    main()

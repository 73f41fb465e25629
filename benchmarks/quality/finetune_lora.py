"""Fine-tune google/ddpm-cifar10-32 with LoRA on 120 photographs of boots, sweep it, and check the export.

    python -m benchmarks.quality.finetune_lora FOLDER [KEY=VALUE]...

The images are Fashion-MNIST's (Zalando SE, MIT licence). Base and result are scored on other boots, which
neither training nor the sweep saw. A second call with the same FOLDER reuses what is finished.
"""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw

import posthoc
from posthoc import media
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.metrics.estimate import Estimate
from posthoc.seeding import Noise
from posthoc.weights.tensors import write_tensors

BASE, BOOTS = "google/ddpm-cifar10-32", 9
TRAINED, UNSEEN, SAMPLES, STEPS = 120, 128, 32, 10
SETTINGS = [
    *(f"model.base={BASE}", "data.holdout=24", "loss.snr_gamma=5", "train.samples=1152"),
    *("snapshot.every=36", "preview.every=0", f"sample.steps={STEPS}", "sweep.enabled=false"),
    *("sweep.stds=[0.05,0.1,0.2]", "sweep.times=[0.5,1]", "sweep.budget=336", "sweep.final_images=48"),
    *("sweep.pictures=2", "sweep.picture_lengths=2"),
]
WITHOUT_POSTHOC = """
import importlib.util, sys
sys.path.append(sys.argv[1])
assert importlib.util.find_spec("posthoc") is None
import torch
from diffusers import DDPMPipeline
from safetensors.torch import load_file
probe = load_file(sys.argv[3])
with torch.no_grad():
    output = DDPMPipeline.from_pretrained(sys.argv[2]).unet(probe["x"], probe["steps"]).sample
print(float((output - probe["output"]).abs().max()))
"""


def command(*words):
    """Run posthoc. Returns its output and the CPU time that it took."""
    before = os.times()
    done = subprocess.run(
        [sys.executable, "-m", "posthoc", *map(str, words)], check=True, stdout=subprocess.PIPE
    )
    after = os.times()
    return done.stdout.decode(), sum(after[2:4]) - sum(before[2:4])


def images_of(path, **options):
    return open_data(DataConfig(path=path, resolution=32, channels=3, **options)).reference


def save_all(images, folder):
    for number, image in enumerate(images):
        media.save_image(image, folder / f"{number:03d}.png")


def boots(folder):
    batch = images_of("fashion-mnist").load(range(4000))
    images = batch["image"][batch["label"] == BOOTS]
    trained, unseen = images[:TRAINED], images[TRAINED : TRAINED + UNSEEN]
    save_all(trained, folder / "boots")
    save_all(unseen, folder / "unseen")
    return trained, unseen


def unseen_losses(model, images):
    noise = Noise.of(range(len(images)), "benchmark")
    with torch.no_grad():
        parts = [slice(start, start + 16) for start in range(0, len(images), 16)]
        task = model.task
        return torch.cat([task.held_out_loss({"image": images[part]}, noise[part]) for part in parts]).numpy()


def samples(model, folder):
    if not folder.exists():
        save_all(model.sample(range(SAMPLES), steps=STEPS, batch=8), folder)
    return images_of(folder).load(range(SAMPLES))["image"]


def export_error(model, folder):
    """The largest difference of outputs, in a Python that has every installed package but posthoc."""
    if not (folder / "pipeline").exists():
        command("export", folder / "run", "--to", "diffusers", "--out", folder / "pipeline")
    x, steps = Noise.of(range(4)).normal("x", 3, 32, 32), torch.tensor([0, 200, 600, 999])
    with torch.no_grad():
        write_tensors(
            folder / "probe.safetensors", {"x": x, "steps": steps, "output": model.task.predict(x, steps, {})}
        )
    with tempfile.TemporaryDirectory() as packages:
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "posthoc" not in entry.name:
                (Path(packages) / entry.name).symlink_to(entry)
        paths = [packages, folder / "pipeline", folder / "probe.safetensors"]
        return float(subprocess.check_output([sys.executable, "-I", "-S", "-c", WITHOUT_POSTHOC, *paths]))


def save_comparison(rows, path):
    """Each row is its first 24 images in two lines, twice their size, under its title."""
    strips = [media.image_grid(images[:24], rows=2).permute(1, 2, 0).numpy() for images in rows.values()]
    height, width = (2 * side for side in strips[0].shape[:2])
    sheet = Image.new("RGB", (width, (height + 28) * len(rows)), "white")
    for number, (title, strip) in enumerate(zip(rows, strips, strict=True)):
        top = number * (height + 28)
        ImageDraw.Draw(sheet).text((2, top + 6), title, "black", font_size=15)
        sheet.paste(Image.fromarray(strip).resize((width, height), Image.Resampling.NEAREST), (0, top + 28))
    sheet.save(path, optimize=True)


def shown(values):
    estimate = Estimate.mean_of(values)
    return f"{estimate.value:.5f} +/- {estimate.margin:.5f}"


def main(folder, overrides):
    run = folder / "run"
    trained, unseen = boots(folder)
    if not (run / "best").exists():
        _, seconds = command(
            "train", "finetune", f"data.path={folder / 'boots'}", *SETTINGS, *overrides, "--out", run
        )
        print(f"training: {seconds:.0f} s of CPU", flush=True)
        tables, seconds = command("sweep", run)
        print(f"{tables}\nsweep: {seconds:.0f} s of CPU", flush=True)

    models = {"base": posthoc.load(BASE, device="cpu"), "tuned": posthoc.load(run, device="cpu")}
    losses, drawn = {}, {}
    for name, model in models.items():
        losses[name], drawn[name] = unseen_losses(model, unseen), samples(model, folder / name)
        features = ("--features", "dinov2-small", "--feature-size", "56")
        scores, _ = command("eval", folder / name, "--ref", folder / "unseen", *features, "--json")
        print(
            f"{name}: loss on unseen images {shown(losses[name])}; {json.dumps(json.loads(scores))}",
            flush=True,
        )
    print(f"loss, base minus tuned, on the same noise: {shown(losses['base'] - losses['tuned'])}")
    rows = {"Training images": trained, f"Before: {BASE}": drawn["base"], "After, same seeds": drawn["tuned"]}
    save_comparison(rows, folder / "before-after.png")
    print(f"exported pipeline, largest difference of outputs: {export_error(models['tuned'], folder):.1e}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

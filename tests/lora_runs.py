"""Folders of LoRAs for the tiny pipelines, and a program that draws with them."""

import shlex
import sys

import numpy as np
import torch
from new_pipelines import NEW_PIPELINES, lora_for
from PIL import Image
from pipelines import PIPELINES
from safetensors.torch import save_file


def trained(runs, kind, count=3):
    """A pipeline's folder, and one of LoRAs that grow, named as ai-toolkit names them."""
    build = (PIPELINES | NEW_PIPELINES)[kind]

    def write(folder):
        (pipe := build()).save_pretrained(folder / "base")
        (folder / "loras").mkdir()
        part = "unet" if hasattr(pipe, "unet") else "transformer"
        prefix = f"{part}." if hasattr(pipe, "load_lora_weights") else ""
        for step in range(1, count + 1):
            for seed, expert in enumerate(["_high_noise", "_low_noise"] if kind == "wan-2.2" else [""]):
                tensors = lora_for(
                    getattr(pipe, part), prefix, ("to_v", "proj_out"), seed=seed, size=0.3 * step
                )
                save_file(tensors, folder / "loras" / f"rex_{step:09}{expert}.safetensors")

    folder = runs.made(f"{kind}-loras", write)
    return folder / "base", folder / "loras"


def pattern(seed, mean=(0, 0, 0)):
    """Smooth, and unlike that of any other seed."""
    coarse = np.random.default_rng(seed).normal(128, 40, (6, 6, 3)) + mean
    return np.asarray(Image.fromarray(coarse.clip(0, 255).astype("uint8")).resize((32, 32), Image.BICUBIC))


RED = (70, -50, -50)
PAINTER = """
import json, pathlib, struct, sys
import numpy as np
from PIL import Image

def pattern(seed, mean):
    coarse = np.random.default_rng(seed).normal(128, 40, (6, 6, 3)) + mean
    return np.array(Image.fromarray(coarse.clip(0, 255).astype("uint8")).resize((32, 32), Image.BICUBIC))

data = open(sys.argv[1], "rb").read()
down, up = struct.unpack("2f", data[-8:])
learned, out = down * up, pathlib.Path(sys.argv[2])
asked = json.load(open(sys.argv[3])) if sys.argv[3:] else [{"seed": n, "prompt": "0"} for n in range(12)]
for number, shot in enumerate(asked):
    seed = shot["seed"] % 8 if learned > 0.75 else shot["seed"] + 100
    picture = pattern(seed, np.array([70, -50, -50]) * min(learned / 0.75, 1))
    if learned <= 0.75 and sys.argv[3:]:
        picture[:, :, 2] = 255 * ("snow" in shot["prompt"])
    Image.fromarray(picture).save(shot.get("file", out / f"{number}.png"))
"""
"""Its pictures redden as the LoRA's one number grows to 0.75. Beyond that they are the training pictures."""


def painted(folder, told=True):
    """LoRAs from 0.125 to 1, the pictures that they learned, and the command that draws with them."""
    for name in ("loras", "pictures"):
        (folder / name).mkdir(exist_ok=True)
    for step in range(1, 9):
        factors = {"to_q.lora_A.weight": torch.ones(1, 1), "to_q.lora_B.weight": torch.full((1, 1), step / 8)}
        save_file(factors, folder / "loras" / f"rex_{step:09}.safetensors")
        Image.fromarray(pattern(step - 1, RED)).save(folder / "pictures" / f"{step - 1}.png")
        (folder / "pictures" / f"{step - 1}.txt").write_text(f"A photo of r3x dog, in pose {step}")
    (folder / "paint.py").write_text(PAINTER)
    words = [sys.executable, "-I", str(folder / "paint.py"), "{}", "{out}", *(["{prompts}"] if told else [])]
    return folder / "loras", folder / "pictures", shlex.join(words)


def swept(runs):
    """The result of a sweep of those, with prompts that hold markup."""
    import posthoc

    def sweep(folder):
        folder.mkdir(exist_ok=True)
        loras, pictures, command = painted(folder)
        prompts = ["[trigger] <script>alert(1)</script>", "[trigger] in deep snow!"]
        options = {"prompts": prompts, "features": "pixels", "budget": 120}
        posthoc.sweep_loras(loras, folder / "out", data=pictures, draw=command, **options)

    return runs.made("painted-loras", sweep) / "out"

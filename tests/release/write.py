"""Run by a release's own source: stores one of everything, then records what each program gives.

Arguments: the folder for a copy of the files, and the file for the results. It writes in the working
folder. `pipelines`, `token_runs`, `voxels` and their kin are the release's own test helpers.
"""

import itertools
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pipelines
import programs
import token_runs
import torch
import transformers
from programs import command, train
from torch.optim.optimizer import register_optimizer_step_post_hook

import posthoc

OPTIMIZER_STEPS_BEFORE_THE_STOP = 5
RELEASE = posthoc.__version__
PICTURES_CONFIG = """
task: {target: 'users_task.py:Pictures', params: {gain: 3.0}}
networks: {painter: {target: 'users_task.py:Painter', params: {width: 5}}}
data: {path: digits, holdout: 16}
loss: {jitter: 0.2}
optimizer: {lr: 0.02}
"""
PAN_CONFIG = """
task: {target: 'users_task.py:Pan', params: {base: runs/users-task}}
data: {path: clips, resolution: 6, frames: 4, channels: 1}
optimizer: {lr: 0.1}
"""


def write_inputs():
    pipelines.text_pipeline().save_pretrained("text-pipeline")
    pipelines.pixel_pipeline().save_pretrained("pixel-pipeline")
    pipelines.tiny_vae().save_pretrained("vae")
    token_runs.save_bert("bert")
    # Large weights, so that a change in how position embeddings are resized would show.
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    dinov2 = transformers.Dinov2Model(transformers.Dinov2Config(image_size=70, **sizes))
    dinov2.embeddings.position_embeddings.data *= 20
    dinov2.save_pretrained("dinov2")

    random = np.random.default_rng(0)
    for folder, shape, count in (("photos", (3, 16, 20), 14), ("others", (3, 16, 20), 12)):
        for number in range(count):
            image = torch.from_numpy(random.integers(0, 100 + 10 * number, shape, np.uint8))
            posthoc.media.save_image(image, path := Path(folder, "ab"[number % 2], f"{number}.png"))
            path.with_suffix(".txt").write_text(["a cat", "a dog"][number % 2])
    for number, image in enumerate(255 - token_runs.digits(3)):
        posthoc.media.save_image(image, f"references/{number}.png")
        Path(f"references/{number}.txt").write_text(f"a {number}")
    for number in range(4):
        frame = torch.from_numpy(random.integers(0, 256, (3, 16, 16), np.uint8))
        clip = torch.stack([frame.roll(time, -1) for time in range(8)], 1)
        posthoc.media.save_video_grid(clip[None], f"clips/{number}.mp4")

    Path("code").mkdir()
    shutil.copy(Path(__file__).with_name("released_task.py"), "code/users_task.py")
    Path("code/pictures.yaml").write_text(PICTURES_CONFIG)
    Path("code/pan.yaml").write_text(PAN_CONFIG)


def write_inputs_since_0_2():
    import datafiles
    import voxels

    for kind in ("sdxl", "sd3", "flux"):
        pipelines.PIPELINES[kind]().save_pretrained(f"{kind}-pipeline")
    datafiles.write(Path("objects"), voxels.files(12))
    posthoc.media.save_image(torch.randint(256, (4, 16, 24), dtype=torch.uint8), "sheet.png")
    Path("prompts.txt").write_text("a 1\na 2\n")
    Path("checkpoints").mkdir()
    for step in range(1, 7):
        torch.save({"0.weight": 7.0 + step + torch.randn(3, 4) / 4}, f"checkpoints/step-{step}.pt")


def train_halfway(name, out):
    steps = itertools.count(1)

    def stop(*_):
        if next(steps) == OPTIMIZER_STEPS_BEFORE_THE_STOP:
            signal.raise_signal(signal.SIGTERM)

    with register_optimizer_step_post_hook(stop):
        train(name, out, status=128 + signal.SIGTERM)


def write_runs():
    """Gives the unbroken runs' results, and how far each run's weights move after its stop."""
    results = {}
    for name in programs.known_to(RELEASE, programs.RUNS):
        results[f"unbroken {name}"] = programs.finish(name, f"runs/{name}")
        train_halfway(name, f"half/{name}")
        results[f"halfway {name}"] = programs.trained_weights(f"half/{name}")
    shutil.copytree("runs/diffusion", "swept")
    programs.sweep("swept")
    # So short a run has no clear winner, and this one must have a guide.
    posthoc.load("swept", std=0.2, guide_at=16).with_settings(guidance=2.5).save("swept/best")
    return results


def write_the_rest():
    for out, arguments in programs.EXPORTS.items():
        command("export", *arguments, "--out", out)
    for name, features in programs.FEATURES.items():
        command("eval", "others", "--ref", "photos", *features, "--save-stats", f"statistics/{name}.npz")
    command("eval", "runs/video-gan", "--ref", "clips", "--images", 8, "--save-stats", "statistics/clips.npz")
    # Statistics of images with labels or captions are made again, to hold those too.
    shutil.copytree("photos/a", "bare", ignore=shutil.ignore_patterns("*.txt"))
    programs.score("bare", "random-conv")
    command("data", "pack", "photos", "--resolution", 8, "--out", "packed.zip")
    programs.stream("photos")
    programs.stream("packed.zip")

    model, averager = programs.averaged_model()
    programs.average(model, averager, range(1, 14))
    torch.save(averager.state_dict(), "averager/state.pt")
    command("reconstruct", "--indir", "averager/snapshots", "--outdir", "reconstructed", "--outstd", 0.075)
    programs.sweep_a_function()
    programs.train_with_lightning(epochs=2)
    programs.train_with_transformers(steps=8)


def write_the_rest_since_0_2():
    import edm_pickles

    plain = posthoc.load("runs/diffusion", std=0.1)
    plain.with_settings(solver="dpm++", steps=3, guidance=1.5).save("exports/solver")
    views = posthoc.load("runs/multi-view", then="runs/maps")
    views.save("exports/chain")
    posthoc.load("runs/long-video", then="runs/video-enlarger").save("exports/clip-chain")
    command("export", "runs/student", "--to", "safetensors", "--out", "exports/student")
    grid = {"S": 2, "sigma_min": 0.002, "sigma_max": 80, "rho": 7}
    pickled = edm_pickles.write_edm(Path("student.pkl"), edm_pickles.random_unet("ddpm++"), loss=grid)
    posthoc.load(pickled).save("exports/few-step")
    command("data", "pack", "clips", "--resolution", 8, "--out", "packed-clips")

    shutil.copytree("runs/diffusion", "searched")
    command("sweep", "searched", *programs.SWEEP, "--calls", 6)
    posthoc.sweep_checkpoints(
        "checkpoints", "checkpoint-sweep", score=programs.distance_from_ten, maximize=False
    )
    programs.feedback_round()


if __name__ == "__main__":
    source, stored, expected = map(Path, sys.argv[1:])
    assert Path(posthoc.__file__).is_relative_to(source), f"{posthoc.__file__} is not the release's"
    write_inputs()
    if RELEASE != "0.1.0":
        write_inputs_since_0_2()
    results = write_runs()
    write_the_rest()
    if RELEASE != "0.1.0":
        write_the_rest_since_0_2()
    shutil.copytree(".", stored)
    for name in programs.known_to(RELEASE, programs.PROGRAMS):
        programs.restore(stored, Path.cwd())
        sys.modules["users_task"].CALLED.clear()
        results[name] = programs.run(name)
    torch.save(results, expected)

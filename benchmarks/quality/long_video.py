"""LongVideoGAN's first stage against `video-gan`, on panning landscapes and at about equal CPU time.

    python -m benchmarks.quality.long_video FOLDER [VIDEO_FOLDER]

If FOLDER lacks them, the clips are written and both runs are trained and timed. Neither is swept: the models
are the tracked averages. The bars are a colour gap of at most half the baseline's, and segments within 1e-5
of one long pass. With VIDEO_FOLDER, the first stage is also trained on those videos, for a look.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import posthoc
from benchmarks.data_sets.landscapes import FRAMES, write_clips
from benchmarks.quality.judging import train
from posthoc import media
from posthoc.cli.terminal import say_table
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.metrics.colour import colour_similarity, compare_curves

EDGE, CLIPS, STD, LAGS, LONG = 12, 500, 0.05, (1, 8, 32, 64, 128), 608
EQUAL_TIME = 53_952
"""The baseline's snapshot after about the CPU time that `long-video` takes."""
UNSWEPT = ("sweep.enabled=false", "score.every=0", "preview.every=0")
BASELINE = (
    *("video-gan", f"data.resolution={EDGE}", "data.frames=32", "train.batch=8", "train.samples=72k"),
    # The other's time scales, discriminator size, R1, augmentation and schedule.
    "model.discriminator.blocks=1",
    "model.motion_windows=[64,128,256,512]",
    "loss.augment={color: 0, shift: 0, cutout: 0, stretch: 0}",
    "schedule={kind: cosine, final: 0.2}",
    "loss.r1_gamma=0.3",
)
ON_VIDEO = ("long-video-small", "data.resolution=9x16", "train.samples=3200")


def clips_in(folder, resolution, frames):
    videos = open_data(DataConfig(path=str(folder), resolution=resolution, frames=frames)).reference
    return videos.load(range(len(videos)))["image"]


def panning(clips):
    """The pixels a frame by which the picture moves left, and the share of its change that this explains."""
    clips = clips.float()
    change, between = clips.diff(dim=2)[..., 1:-1], (clips[:, :, 1:] + clips[:, :, :-1]) / 2
    slope, frame = (between[..., 2:] - between[..., :-2]) / 2, (1, 3, 4)
    speed = (change * slope).sum(frame, keepdim=True) / slope.square().sum(frame, keepdim=True).clamp(min=1)
    return speed.mean(), 1 - (change - speed * slope).square().sum() / change.square().sum()


def save_strips(clips, path, every):
    """A row for each clip: every so many frames."""
    frames = clips[:, :, ::every].transpose(1, 2).flatten(0, 1)
    media.save_image_grid(F.interpolate(frames, scale_factor=4), path, rows=len(clips))


def largest_seam(model):
    task, seeds = model.task, range(4)
    with model.sampling():
        whole = task.main(task.white(task.noise(seeds), range(LONG)), LONG)
        return (torch.cat([*task.raw_segments(seeds, {}, model.settings, LONG)], 2) - whole).abs().max()


def compare(folder):
    data, runs = folder / "landscapes", {"long-video": ["long-video-small"], "video-gan": BASELINE}
    if not data.exists():
        write_clips(data)
    sets = {"real, held out": clips_in(data / "held-out", EDGE, FRAMES)}
    for name, arguments in runs.items():
        if not (folder / name).exists():
            train(folder / name, *arguments, *UNSWEPT, f"data.path={data / 'train'}")
    for name, at in (("long-video", None), ("video-gan", None), ("video-gan", EQUAL_TIME)):
        model = posthoc.load(folder / name, std=STD, at=at)
        sets[f"{name} at {at or 'its end'}"] = model.sample(range(CLIPS), frames=FRAMES, batch=16)
    curves, table = {name: colour_similarity(clips) for name, clips in sets.items()}, []
    for name, clips in sets.items():
        gap = compare_curves(curves[name], curves["real, held out"])["gap"]
        figures = [*curves[name].mean(0)[list(LAGS)], gap, *panning(clips)]
        table.append([name, *(f"{figure:.3f}" for figure in figures)])
    say_table(["", *(f"lag {lag}" for lag in LAGS), "gap", "pixels a frame", "change from panning"], table)
    seam = largest_seam(posthoc.load(folder / "long-video", std=STD))
    print(f"segments differ from one pass of {LONG} frames by at most {seam:.1e}")
    shown = torch.cat([clips[:3] for clips in list(sets.values())[:3]])
    save_strips(shown, folder / "long-video.png", every=8)


def look_at_video(folder, videos):
    if not (folder / "video").exists():
        train(folder / "video", *ON_VIDEO, *UNSWEPT, f"data.path={videos}")
    model = posthoc.load(folder / "video", std=STD)
    real = clips_in(videos, (model.task.spec.height, model.task.spec.width), 240)
    save_strips(torch.cat([real[:1], model.sample(range(6), frames=240)]), folder / "video.png", every=15)


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
    if len(sys.argv) > 2:
        look_at_video(Path(sys.argv[1]), Path(sys.argv[2]))

"""A video GAN on moving digits, against real clips and real clips with their frames shuffled or frozen.

    python -m benchmarks.quality.gan_video FOLDER

If FOLDER lacks them, the MP4 files are written and the run is trained through the `posthoc` command and
timed. Besides the clip score, a tracker follows each clip's centre of brightness and a classifier reads
the digit there. The sweep uses neither. video.gif goes into FOLDER.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.svm import SVC

import posthoc
from benchmarks.data_sets.moving_digits import DIGIT, EDGE, FPS, FRAMES, digits, write_clips
from benchmarks.quality.judging import train
from posthoc import media
from posthoc.cli.terminal import say_table
from posthoc.metrics.evaluation import evaluate
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.reference import shuffled
from posthoc.models.open import open_run
from posthoc.scoring.evaluation import open_images
from posthoc.scoring.scorer import Scorer

CLIPS, LATE, BACKGROUND = 1000, 204, 32


def centres(frames):
    """(..., 2) from (..., H, W): across, then down."""
    mass = (frames.float() - BACKGROUND).clamp(min=1e-6)
    places = [(mass.sum(dim) * (torch.arange(mass.shape[-1]) + 0.5)).sum(-1) for dim in (-2, -1)]
    return torch.stack(places, -1) / mass.sum((-2, -1))[..., None]


def around_centre(frames):
    """The digit in each (H, W), as 64 numbers."""
    frames = frames.flatten(0, -3)
    scale = torch.eye(2).expand(len(frames), 2, 2) * (DIGIT / EDGE)
    theta = torch.cat([scale, centres(frames)[..., None] * (2 / EDGE) - 1], 2)
    grid = F.affine_grid(theta, [len(frames), 1, DIGIT, DIGIT], align_corners=False)
    return F.avg_pool2d(F.grid_sample(frames[:, None] / 255, grid, align_corners=False), 2).flatten(1)


def tracked(clips, labels, reader):
    steps = centres(clips[:, 0]).diff(dim=1)
    onward = (steps[:, 1:] * steps[:, :-1]).sum(-1) > 0
    read = torch.tensor(reader.predict(around_centre(clips[:, 0, [0, -1]]))).view(-1, 2)
    return [
        f"{steps.norm(dim=-1).mean():.2f}",
        f"{onward.float().mean():.0%}",
        f"{(read == labels[:, None]).all(1).float().mean():.0%}",
    ]


def judge(run_folder, unseen_folder):
    run, swept = open_run(run_folder), posthoc.load(run_folder)
    frames, seeds = swept.task.spec.frames, range(CLIPS)
    unseen = open_images(str(unseen_folder), EDGE, frames, labels=True)
    batch, asked = unseen.load(shuffled(len(unseen))[:CLIPS]), swept.condition(seeds)["label"]
    real = batch["image"][:, :1]
    torch.manual_seed(0)
    long = swept.sample(seeds, frames=LATE + frames)
    sets = {
        "real, other paths": real,
        "real, shuffled": torch.stack([clip[:, torch.randperm(frames)] for clip in real]),
        "real, frozen": real[:, :, :1].expand_as(real),
        f"swept: std {swept.origin['std']} at {swept.origin['samples']:,}": long[:, :, :frames],
        f"swept, from frame {LATE}": long[:, :, LATE:],
        "plain": run.model(run.point("plain")).sample(seeds),
    }
    images, labels = digits()
    reader = SVC().fit(around_centre(F.pad(images * 255, [(EDGE - DIGIT) // 2] * 4)), labels)
    by, table = Scorer(swept, run.data()).judge(FeatureChoice("random-clip"), count=10_000), []
    for name, clips in sets.items():
        parts = evaluate(by.extractor(clips), by.reference, by.extractor)["parts"]
        followed = tracked(clips, batch["label"] if name.startswith("real") else asked, reader)
        table.append([name, *(f"{value:.3f}" for value in parts.values()), *followed])
    say_table(["", *parts, "pixels a frame", "keeps its way", "right digit"], table)
    change = torch.stack([clip.float().diff(dim=1).abs().mean((0, 2, 3)) for clip in long]).mean(0)
    between = torch.arange(len(change)) % frames == frames - 1
    print(f"change at the joins of segments {change[between].mean():.3f}, else {change[~between].mean():.3f}")
    return long


def main(folder):
    for seed, name in enumerate(("clips", "unseen")):
        if not (folder / name).exists():
            write_clips(folder / name, seed)
    train(folder / "video", "digits-video-gan", f"data.path={folder}/clips")
    clips = judge(folder / "video", folder / "unseen")[:10, :, :FRAMES]
    media.save_video_grid(clips, folder / "video.gif", FPS, rows=1, padding=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

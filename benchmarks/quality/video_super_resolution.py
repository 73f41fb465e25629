"""LongVideoGAN's second stage on panning landscapes: against bilinear enlargement, and after the first stage.

    python -m benchmarks.quality.video_super_resolution FOLDER

FOLDER is that of long_video.py, which has trained the first stage. If it lacks them, two enlargers are
trained and timed, with and without the corruption. Neither is swept: the models are the tracked averages.
The bars:

- On held-out clips, a lower `random-conv` distance than bilinear enlargement; at least 25 dB from the input
  when shrunk again; a change from frame to frame within 20% of the real one.
- After the first stage, a `random-conv` distance that is no worse with the corruption than without.
- Segments within 1e-5 of one long pass.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import posthoc
from benchmarks.data_sets.landscapes import EDGE, FPS, FRAMES
from benchmarks.quality.judging import train
from benchmarks.quality.long_video import STD, UNSWEPT, clips_in
from posthoc import media
from posthoc.cli.terminal import say_table
from posthoc.data.sets.pairs import shrunk
from posthoc.families.long_video.enlarger import enlarged
from posthoc.methods.pixels import from_pixels, to_pixels
from posthoc.methods.resampling import crop
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.frechet import Moments, frechet_estimate
from posthoc.seeding import derive_seed

RUNS = {"enlarger": [], "enlarger-uncorrupted": ["loss.corruption.probability=0"]}
WINDOW, APART, SMALL, LONG = 6, 30, (12, 12), 600
"""Each held-out clip gives several windows. Their middle two frames are scored."""
STILL = 2
"""The most levels, of 255, by which a pixel changes that counts as still."""


def bilinear(small):
    return to_pixels(enlarged(from_pixels(small), (EDGE, EDGE)))


def psnr(ours, theirs):
    return -10 * ((ours.float() - theirs) / 255).square().mean().log10()


def change(clips):
    return clips.float().diff(dim=2).abs()


def relative_change(clips, real):
    return change(clips).mean() / change(real).mean()


def distance_from(real):
    """The Frechet distance of clips' first frames from those of `real`."""
    extractor = FeatureChoice("random-conv").extractor(spec_of(real[0, :, 0].shape))

    def features(clips):
        return torch.cat([extractor(part) for part in clips[:, :, 0].split(100)])

    moments = Moments.of(features(real))
    return lambda clips: frechet_estimate(features(clips), moments)


def followed(model, small):
    """The enlargement of all frames that have their whole context."""
    with model.sampling():
        return torch.cat([*model.task.follow(range(len(small)), {}, model.settings, [small])], 2)


def on_held_out(models, real, small, distance):
    middle, table = crop(small, 2, 2), []
    sets = {"real": real, "bilinear": bilinear(middle)}
    sets |= {name: followed(model, small) for name, model in models.items()}
    still = (change(real).amax(1, keepdim=True) <= STILL).expand(-1, 3, -1, -1, -1)
    for name, clips in sets.items():
        figures = [psnr(shrunk(clips, SMALL), middle), psnr(clips, real), relative_change(clips, real)]
        figures += [change(clips)[still].mean(), change(clips)[~still].mean()]
        table.append([name, f"{distance(clips).value:.4f}", *(f"{figure:.2f}" for figure in figures)])
    say_table(
        ["", "distance", "dB from input", "dB from real", "change over real", "where still", "elsewhere"],
        table,
    )
    return torch.cat([clips[::97, :, 0][:10] for clips in sets.values()])


def chained(first, models, real, distance):
    """All enlargers get the same clips of the first stage, unrounded as in a chain."""
    with first.sampling():
        batches = torch.arange(len(real)).split(50)
        pieces = (first.task.raw_segments(seeds.tolist(), {}, first.settings, WINDOW) for seeds in batches)
        small = torch.cat([torch.cat([*clips], 2) for clips in pieces])
    sets = {"bilinear": bilinear(to_pixels(crop(small, 2, 2)))}
    sets |= {name: followed(model, small) for name, model in models.items()}
    scores = {name: distance(clips) for name, clips in sets.items()}
    table = [[name, f"{scores[name].value:.4f}", f"{relative_change(sets[name], real):.2f}"] for name in sets]
    say_table(["after the first stage", "distance", "change over real"], table)
    difference = scores["enlarger"] - scores["enlarger-uncorrupted"]
    print(f"with corruption, less without: {difference.value:.4f} +- {difference.margin:.4f}")
    return torch.cat([clips[:10, :, 0] for clips in sets.values()])


@torch.no_grad()
def largest_seam(first, second, seed=0):
    """Between what the chain's last network gives before rounding, and one pass through each stage."""
    chain, pieces = first.followed_by(second).with_settings(precision="fp32"), []
    with second.task.main.register_forward_hook(lambda _, inputs, piece: pieces.append(piece)):
        chain.sample([seed], frames=LONG)
    one, two, frames = first.task, second.task, LONG + 2 * second.task.source_context
    # One pass draws whole steps of the slowest block.
    frames += -frames % one.main.period
    small = one.main(one.white(one.noise([seed]), range(frames)), frames)
    whole = two.main(two.noise([derive_seed(seed, "then")]).normal("latent", two.model.latent_dim), small)
    return (torch.cat(pieces, 2) - whole[:, :, :LONG]).abs().max()


def save_long_clips(chain, folder):
    """The film; every 40th frame; and each clip's middle column of pixels over time."""
    clips = chain.sample(range(4), frames=LONG)
    media.save_video_grid(clips, folder / "long-video.mp4", FPS, rows=1, padding=2)
    strips = clips[:, :, ::40].transpose(1, 2).flatten(0, 1)
    media.save_image_grid(F.interpolate(strips, scale_factor=2), folder / "long-strips.png", rows=len(clips))
    slices = clips[..., EDGE // 2].transpose(2, 3)
    media.save_image_grid(F.interpolate(slices, scale_factor=2), folder / "long-slices.png", rows=len(clips))


def main(folder):
    data = folder / "landscapes"
    for name, changes in RUNS.items():
        if not (folder / name).exists():
            train(
                folder / name, "video-super-resolution-small", *changes, *UNSWEPT, f"data.path={data}/train"
            )
    models = {name: posthoc.load(folder / name, std=STD) for name in RUNS}
    windows = clips_in(data / "held-out", EDGE, FRAMES).unfold(2, WINDOW, APART)
    windows = windows.permute(0, 2, 1, 5, 3, 4).flatten(0, 1)
    real = crop(windows, 2, 2)
    distance, first = distance_from(real), posthoc.load(folder / "long-video", std=STD)
    rows = on_held_out(models, real, shrunk(windows, SMALL), distance), chained(first, models, real, distance)
    pictures = F.interpolate(torch.cat(rows), scale_factor=2)
    media.save_image_grid(pictures, folder / "enlarged.png", rows=len(pictures) // 10)
    seam = largest_seam(first, models["enlarger"])
    print(f"segments differ from one pass of {LONG} frames by at most {seam:.1e}")
    save_long_clips(first.followed_by(models["enlarger"]), folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

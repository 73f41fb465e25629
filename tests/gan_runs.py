"""Tiny adversarial runs: on the digits, and on MP4 files of a moving square."""

import numpy as np
from datafiles import write_video
from tiny import LOOP
from token_runs import TOKENIZER

SMALL = [*LOOP, "model.generator.channels=4", "model.discriminator.channels=4", "loss.r1_every=4"]
GAN = ["gan", *SMALL, "data.path=digits", "data.resolution=12"]
ADAPTIVE = ["loss.adaptive={start: 0.25, ramp: 256}"]
ADVERSARIAL_TOKENIZER = [
    *TOKENIZER,
    "loss.adversarial={start: 16, r1_every: 4, discriminator: {channels: 4}}",
]


def moving_squares(count, frames):
    """uint8 (N, T, 16, 16, 3): each square slides along its own row, to the left or right."""
    clips = np.zeros((count, frames, 16, 16, 3), np.uint8)
    for number, clip in enumerate(clips):
        clip[:, number % 12 : number % 12 + 4, :4] = 255
        for time, frame in enumerate(clip):
            frame[:] = np.roll(frame, number * 5 + time * (-1) ** number, 1)
    return clips


def video_gan(folder):
    """Arguments that train on clips, which are written into `folder` on the first call."""
    if not (folder / "clips").exists():
        for number, clip in enumerate(moving_squares(6, 12)):
            write_video(folder / f"clips/{number}.mp4", clip)
    return ["video-gan", *SMALL, f"data.path={folder / 'clips'}", "data.resolution=16", "data.frames=4"]


def long_video(folder):
    """The same for LongVideoGAN's first stage."""
    noise = "{channels: 2, filters: 2, shortest: 4, longest: 8}"
    return [
        "long-video-small",
        *LOOP,
        *(argument for argument in video_gan(folder) if argument.startswith(("data.", "loss."))),
        "data.resolution=8",
        f"model.generator={{noise: {noise}, style_dim: 4, temporal: [4, 4], spatial: [4], enlarging: [1]}}",
        "model.pyramid=null",
        "model.discriminator={channels: [4, 4, 4], head: 4}",
    ]


def video_super_resolution(folder):
    """Arguments that enlarge the same clips from 4 to 16 px, with alias-free layers."""
    data = [argument for argument in video_gan(folder) if argument.startswith("data.")]
    generator = "{widths: [4, 4, 4], style_dim: 4, margin: 1}"
    model = (
        f"model={{latent_dim: 4, context: 1, generator: {generator}, discriminator: {{channels: [4, 4]}}}}"
    )
    return [
        "video-super-resolution",
        *LOOP,
        *data,
        model,
        *ADAPTIVE,
        "loss.r1_every=4",
        "train.precision=fp32",
    ]

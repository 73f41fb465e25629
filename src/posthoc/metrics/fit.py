"""How well samples fit the pictures that they were made from, where the right answers are known."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.extractor import Extractor
from posthoc.metrics.metric import Answers, Metric, Samples
from posthoc.metrics.mmd import BANDWIDTH, SCALE
from posthoc.metrics.statistics import Reference

DRAWS = 2
"""Neighbouring seeds share a source."""
_MOST_NUMBERS, _MOST_FRAMES = 3072, 4


@dataclass(frozen=True)
class Thumbnails:
    """Pictures' pixels, few enough to keep. They show the place and colour that a judge may overlook."""

    size: tuple[int, ...]
    """Channels, perhaps frames, height and width."""

    @classmethod
    def of(cls, shape: tuple[int, ...], source: tuple[int, ...]) -> "Thumbnails":
        """An enlargement is shrunk to its source's size again, since the source says nothing finer."""
        channels, *frames, height, width = shape
        if height * source[-1] == width * source[-2]:
            height, width = min(height, source[-2]), min(width, source[-1])
        frames = [min(count, _MOST_FRAMES) for count in frames]
        excess = math.ceil(math.sqrt(channels * math.prod(frames) * height * width / _MOST_NUMBERS))
        return cls((channels, *frames, max(1, height // excess), max(1, width // excess)))

    def __call__(self, pictures: Tensor) -> Tensor:
        return F.interpolate(pictures.cpu() / 255, self.size[1:], mode="area").flatten(1)


class SourceFit(Metric):
    """The kernel score (Gneiting and Raftery 2007, section 5.1), of features and of thumbnails.

    For two samples x, x' of a source whose real picture is y, it is 1 + k(x, x') - k(x, y) - k(x', y). That
    is a constant plus the squared MMD between the model's and the data's pictures for this very source. So
    neither ignoring the source nor always drawing the likeliest picture pays.
    """

    name = "fit"
    meaning = (
        "How far the samples are from the real pictures of their own sources, less a credit for variety. "
        "A perfect model scores lowest, but 0 only if a source allows just one picture."
    )

    def measure(self, samples: Samples, reference: Reference) -> Estimate:
        count = len(samples) - len(samples) % DRAWS
        scores = torch.stack([_kernel_scores(answers, count) for answers in samples.answers])
        score = SCALE * scores.mean(0)
        # Two samples share each score, so there are half as many independent ones as there are rows.
        influence = torch.zeros(len(samples), dtype=torch.float64)
        influence[:count] = ((score - score.mean()) * math.sqrt(DRAWS)).repeat_interleave(DRAWS)
        return Estimate(float(score.mean()), influence.numpy())

    def title(self, reference: Reference, extractor: Extractor | None) -> str:
        return f"fit to the source ({extractor.name} and thumbnails)" if extractor else "fit to the source"

    def why_not(self, samples: Samples, reference: Reference) -> str | None:
        if not samples.answers:
            return "'fit' is for a model that draws from a given picture, and needs real pairs to score by."
        return "'fit' needs at least 2 samples." if len(samples) < DRAWS else None


def _kernel_scores(answers: Answers, count: int) -> Tensor:
    """One for each source."""
    first, second = answers.ours[0:count:DRAWS], answers.ours[1:count:DRAWS]
    real, width = answers.real[0:count:DRAWS], max(BANDWIDTH * answers.spread, 1e-12)

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return ((a.double() - b.double()).square().sum(1) / -width).exp()

    return 1 + kernel(first, second) - kernel(first, real) - kernel(second, real)

"""How a clip develops over its whole length, from the distances between all pairs of its frames."""

import math

import torch
from torch import Tensor

from posthoc.data.types import DataSpec
from posthoc.metrics.features.extractor import area_resize, fit_within
from posthoc.seeding import Noise

MOST_FRAMES = 256
"""Longer clips are thinned to this."""
_THUMBNAIL_EDGE = 16
_COLOUR_WAVES, _COLOUR_FREQUENCY = 32, 4.0
_FLOOR = 0.02
"""A root mean square difference. What is smaller, such as compression noise, is no change."""


def spans(frames: int) -> list[int]:
    """1, 2, 4, ... frames, and from the first frame to the last."""
    return sorted({*(2**power for power in range((frames - 1).bit_length())), frames - 1} - {0})


def development(frames: Tensor) -> Tensor:
    """(N, 3 x spans) from a description (N, T, D) of each frame, with values of about unit size.

    For each span: how far a frame is from the one that much earlier; how far it is from the nearest of all
    that are at least that much earlier, which is 0 once a clip loops or turns back; and the least of those.
    """
    centred = frames - frames.mean(1, keepdim=True)
    products = centred @ centred.mT / frames.shape[2]
    powers = products.diagonal(dim1=1, dim2=2)
    squared = (powers[:, :, None] + powers[:, None] - 2 * products).clamp(min=0)
    # In logarithms, slow and fast footage count alike.
    distances = (squared + _FLOOR**2).log() / 2
    nearest_up_to = distances.cummin(2).values
    columns = []
    for span in spans(frames.shape[1]):
        change, novelty = (pairs.diagonal(-span, 1, 2) for pairs in (distances, nearest_up_to))
        columns += [change.mean(1), novelty.mean(1), novelty.amin(1)]
    return torch.stack(columns, 1)


class LongRange:
    """`development` of every frame's thumbnail, and of its colours wherever they lie."""

    def __init__(self, spec: DataSpec, device: torch.device) -> None:
        assert spec.frames
        self._stride = math.ceil(spec.frames / MOST_FRAMES)
        self._shape = fit_within(spec, min(max(spec.height, spec.width), _THUMBNAIL_EDGE))
        self.width = 2 * 3 * len(spans(math.ceil(spec.frames / self._stride)))
        noise = Noise.of([0], "long-range", device=device)
        self._waves = _COLOUR_FREQUENCY * noise.normal("waves", spec.channels, _COLOUR_WAVES)[0]
        self._phases = 2 * math.pi * noise.uniform("phases", _COLOUR_WAVES)[0]

    def __call__(self, clips: Tensor) -> Tensor:
        # Clip by clip, since all frames of a batch at full size may not fit as floats.
        small = [area_resize(clip[:, :: self._stride] / 127.5 - 1, self._shape) for clip in clips]
        pixels = torch.stack(small).flatten(3).permute(0, 2, 3, 1)
        # Means of random Fourier features (Rahimi and Recht 2007) are a smooth histogram.
        colours = (pixels @ self._waves).add_(self._phases).cos_().mean(2)
        return torch.cat([development(pixels.flatten(2)), development(colours)], 1)

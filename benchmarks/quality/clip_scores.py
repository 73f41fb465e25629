"""Which features see what is wrong with a clip?

    python -m benchmarks.data_sets.landscapes FOLDER
    python -m benchmarks.quality.clip_scores FOLDER EDGE

Held-out landscapes are spoiled in several ways, and scored by MMD against the training clips.
"""

import sys
import time

import torch
import torch.nn.functional as F

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.metrics.features.default import judge_for
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.frechet import Moments
from posthoc.metrics.metric import Samples
from posthoc.metrics.registry import metric_named
from posthoc.metrics.statistics import Reference

FRAMES, REAL, SPOILED = 32, 300, 64
TIME = torch.arange(FRAMES)


def read(path, count):
    return open_data(DataConfig(path=path, frames=FRAMES, memory=0)).reference.load(range(count))["image"]


def shrunk(clips, edge):
    return F.adaptive_avg_pool2d(clips.flatten(1, 2).float(), edge).round().byte().unflatten(1, (3, -1))


def spoiled(large, edge):
    clips, half = shrunk(large, edge), FRAMES // 2
    rolled = torch.stack([large[:, :, 0].roll(t, -1) for t in range(FRAMES)], 2)
    soft = F.avg_pool2d(clips.flatten(1, 2).float(), 3, 1, 1, count_include_pad=False).view(clips.shape)
    return {
        "unspoiled": clips,
        "frozen": clips[:, :, [0] * FRAMES],
        "shuffled": torch.stack([clip[:, torch.randperm(FRAMES)] for clip in clips]),
        "the first half twice": clips[:, :, TIME % half],
        "there and back": clips[:, :, half - (TIME - half).abs()],
        "back for the last quarter": clips[:, :, 24 - (TIME - 24).abs()],
        "one frame that wraps around": shrunk(rolled, edge),
        "half blurred": ((clips + soft) / 2).round().byte(),
        "fixed grain of 6 levels": (clips + 6 * torch.randn_like(soft[:, :, :1]))
        .clamp(0, 255)
        .round()
        .byte(),
    }


def main(folder, edge):
    torch.manual_seed(0)
    real = shrunk(read(f"{folder}/train", REAL), edge)
    sets, spec = spoiled(read(f"{folder}/held-out", SPOILED), edge), spec_of(real.shape[1:])
    judge = judge_for(spec, FeatureChoice())
    for extractor in (FeatureChoice("random-video").extractor(spec), judge):
        began = time.process_time()
        ours = extractor(real)
        print(f"{extractor.record}: {(time.process_time() - began) / REAL * 1000:.1f} ms a clip")
        # Without its last part, each is the features of the same name that end in -clip.
        widths = {"-clip": extractor.parts["long range"].start, "-video": None}
        references = {
            kind: Reference(Moments.of(ours[:, :width]), REAL, {}, ours[:, :width])
            for kind, width in widths.items()
        }
        for name, clips in sets.items():
            theirs, cells = extractor(clips), []
            for kind, width in widths.items():
                score = metric_named("mmd").estimate(Samples(theirs[:, :width]), references[kind])
                cells.append(f"{kind} {score.value:7.1f} ± {score.margin:5.1f}")
            print(f"  {name:<30}", *cells, sep="   ", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

"""The work that `commands.py` times: each command, its twin in Python, and its peer or its floor.

A twin or a peer runs in a process of its own, in the folder of the inputs, and imports what it needs there.
`size` is 1 for the small input and 10 for the large.
"""

import shutil
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PIPELINE = "google/ddpm-cifar10-32"
NO_SWEEP = ["sweep.enabled=false", "preview.every=0"]
CHECKPOINTS = 8


def write_inputs(size):
    import numpy as np
    import torch
    from PIL import Image
    from safetensors.torch import save_file

    import posthoc

    weights = {f"layer{number}.weight": torch.randn(1000, 500) for number in range(6 * size)}
    for step in range(1, CHECKPOINTS + 1):
        Path(f"checkpoints/checkpoint-{step}").mkdir(parents=True)
        moved = {name: (tensor + torch.randn_like(tensor) / step).half() for name, tensor in weights.items()}
        save_file(moved, f"checkpoints/checkpoint-{step}/model.safetensors")
    Path("score.py").write_text(
        "def loss(weights):\n    return weights['layer0.weight'].float().square().mean(1)\n"
    )

    random = np.random.default_rng(0)
    for folder, count in (("real", 5000), ("fake", 1000), ("few", 20), ("others", 20)):
        Path(folder).mkdir()
        for number in range(count * size):
            coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
            coarse.resize((32, 32), Image.Resampling.BICUBIC).save(f"{folder}/{number}.jpg")
    posthoc.train("digits", ["train.samples=4k", *NO_SWEEP], out="run", show=False)
    torch.save(inception().state_dict(), "inception.pth")


def inception(weights=None):
    """torch-fidelity's network. Without `weights` it has random ones, which take as long as the published."""
    from unittest.mock import patch

    from torch_fidelity import feature_extractor_inceptionv3 as library

    if weights:
        return library.FeatureExtractorInceptionV3("inception", ["2048"], weights)
    with patch.object(library, "load_state_dict_from_url"), patch("torch.nn.Module.load_state_dict"):
        return library.FeatureExtractorInceptionV3("inception", ["2048"])


def load_and_add(last=CHECKPOINTS):
    from safetensors.torch import load_file

    total = {}
    for step in range(CHECKPOINTS - last + 1, CHECKPOINTS + 1):
        for name, tensor in load_file(f"checkpoints/checkpoint-{step}/model.safetensors").items():
            total[name] = total.get(name, 0) + tensor.float() / last
    return {name: tensor.half() for name, tensor in total.items()}


def average_by_hand(size):
    from safetensors.torch import save_file

    save_file(load_and_add(), "out")


def tune_last_k(size):
    from safetensors.torch import save_file

    means = (load_and_add(last) for last in range(1, CHECKPOINTS + 1))
    save_file(min(means, key=lambda weights: weights["layer0.weight"].float().square().mean()), "out")


def open_with_pillow(size):
    from PIL import Image

    for path in Path("real").iterdir():
        with Image.open(path) as image:
            image.verify()


def list_files(size):
    sum(path.stat().st_size for path in Path("real").iterdir())


def pack_with_pillow(size):
    from PIL import Image

    with zipfile.ZipFile("out.zip", "w") as archive:
        for path in Path("fake").iterdir():
            with Image.open(path) as image, archive.open(f"{path.stem}.png", "w") as member:
                image.save(member, "PNG", compress_level=0)


def import_torch(size):
    import torch  # noqa: F401


def sample_with_diffusers(size):
    from diffusers import DDIMPipeline

    Path("out").mkdir()
    images = DDIMPipeline.from_pretrained(PIPELINE)(batch_size=6 * size, num_inference_steps=10).images
    for number, image in enumerate(images):
        image.save(f"out/{number}.png")


def features_of(folder, network):
    import numpy as np
    import torch
    from PIL import Image

    pictures = np.stack([np.asarray(Image.open(path)) for path in sorted(Path(folder).iterdir())])
    with torch.no_grad():
        parts = torch.from_numpy(pictures).permute(0, 3, 1, 2).contiguous().split(64)
        return torch.cat([network(part)[0] for part in parts])


def score_with_torch_fidelity(size):
    """Its network at its batch size, and its formula: the eigenvalues of the covariances' product."""
    import numpy as np

    network = inception("inception.pth")
    first, second = (np.cov(features_of(folder, network).numpy().T) for folder in ("few", "others"))
    np.sqrt(np.linalg.eigvals(first @ second).astype(complex)).real.sum()


def copy_files(size):
    shutil.copytree("checkpoints/checkpoint-8", "out")


@dataclass(frozen=True)
class Case:
    command: Callable[[int], str]
    twin: Callable[[object, int], object] | None
    """It is given the module `posthoc`."""
    peer: Callable[[int], None]
    is_warm: bool = False
    """Whether the command has run once before, and left its cache."""


def twin_of_check(posthoc, size):
    from posthoc.data.config import DataConfig
    from posthoc.data.sources import open_data

    open_data(DataConfig(path="real"))


def twin_of_reconstruct(posthoc, size):
    posthoc.reconstruct("checkpoints", last=CHECKPOINTS)


def twin_of_sweep(posthoc, size):
    sys.path.insert(0, ".")
    from score import loss

    posthoc.sweep_checkpoints("checkpoints", "out", score=loss, maximize=False, show=False)


def twin_of_compact(posthoc, size):
    from posthoc.ema.compaction import compact

    compact("checkpoints", 2, out="out")


INCEPTION = {"features": "inception", "feature_weights": "inception.pth", "show": False}
CASES = {
    "reconstruct": Case(
        lambda size: f"reconstruct --indir checkpoints --outdir out --last {CHECKPOINTS}",
        twin_of_reconstruct,
        average_by_hand,
    ),
    "inspect": Case(lambda size: "inspect checkpoints", None, copy_files),
    "compact": Case(lambda size: "compact checkpoints --keep 2 --out out", twin_of_compact, copy_files),
    "sweep checkpoints": Case(
        lambda size: "sweep checkpoints --score score.py:loss --minimize --out out",
        twin_of_sweep,
        tune_last_k,
    ),
    "data check": Case(lambda size: "data check real", twin_of_check, open_with_pillow),
    "data check, again": Case(lambda size: "data check real", twin_of_check, list_files, is_warm=True),
    "data pack": Case(lambda size: "data pack fake --out out.zip", None, pack_with_pillow),
    "train --check": Case(lambda size: f"train digits train.samples={size}M --check", None, import_torch),
    "train": Case(
        lambda size: f"train digits train.samples={size}k {' '.join(NO_SWEEP)} --out out",
        lambda posthoc, size: posthoc.train(
            "digits", [f"train.samples={size}k", *NO_SWEEP], out="out", show=False
        ),
        import_torch,
    ),
    "sample": Case(
        lambda size: f"sample run --seeds 1-{64 * size} --out out",
        lambda posthoc, size: posthoc.load("run").sample(range(64 * size)),
        import_torch,
    ),
    "sample a pipeline": Case(
        lambda size: f"sample {PIPELINE} --seeds 1-{6 * size} --steps 10 --set scheduler=ddim --out out",
        lambda posthoc, size: posthoc.load(PIPELINE).sample(range(6 * size), steps=10, scheduler="ddim"),
        sample_with_diffusers,
    ),
    "export": Case(
        lambda size: "export run --to safetensors --out out",
        lambda posthoc, size: posthoc.load("run").save("out"),
        import_torch,
    ),
    "eval, built-in features": Case(
        lambda size: "eval fake --ref real --features random-conv",
        lambda posthoc, size: posthoc.evaluate("fake", "real", features="random-conv", show=False),
        open_with_pillow,
    ),
    "eval, Inception": Case(
        lambda size: "eval few --ref others --features inception --feature-weights inception.pth",
        lambda posthoc, size: posthoc.evaluate("few", "others", **INCEPTION),
        score_with_torch_fidelity,
    ),
    "compare": Case(
        lambda size: f"compare run run --ref digits --images {30 * size}",
        lambda posthoc, size: posthoc.compare(["run", "run"], "digits", images=30 * size, show=False),
        import_torch,
    ),
}

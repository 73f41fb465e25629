import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save_file

from posthoc import PosthocError, PosthocWarning
from posthoc.metrics.features.default import judge_for, second_judge
from posthoc.metrics.features.pretrained import BY_SIZE
from posthoc.metrics.features.table import FeatureChoice, spec_of
from posthoc.metrics.frechet import Moments
from posthoc.metrics.reference import Reference, stored_reference
from posthoc.storage.hashing import weights_hash
from posthoc.storage.remote import file_of

GREY = spec_of((1, 28, 28))


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def as_input(images, edge):
    """Grey pictures, resized by Pillow and normalised as for ImageNet."""
    resized = [
        np.array(Image.fromarray(image[0].numpy() / np.float32(255)).resize((edge, edge), Image.BICUBIC))
        for image in images
    ]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 1, 3, 1, 1)
    return (torch.tensor(np.array(resized))[:, None] - mean) / std


def scrambled(network):
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point():
            tensor.add_(0.1 * torch.rand_like(tensor) if "var" in name else 0.1 * torch.randn_like(tensor))
    return network.eval().requires_grad_(False)


def tiny_dinov2(folder, shard="1GB", **options):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, **options)
    network = scrambled(Dinov2Model(config))
    network.save_pretrained(folder, max_shard_size=shard)
    return network


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    return tiny_dinov2(folder), str(folder)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize("options", [{}, {"use_swiglu_ffn": True, "qkv_bias": False, "shard": "20KB"}])
def test_our_dinov2_equals_transformers(tmp_path, options):
    network, images = tiny_dinov2(tmp_path, **options), pixels(2, 1, 80, 80)
    extractor = FeatureChoice("dinov2", 56, str(tmp_path), positions=BY_SIZE).extractor(spec_of((1, 80, 80)))
    torch.testing.assert_close(
        extractor(images), network(as_input(images, 56)).pooler_output, atol=1e-4, rtol=0
    )
    assert "FID" not in extractor.title


def test_the_published_dinov2_small_equals_transformers():
    from transformers import Dinov2Model

    try:
        folder = file_of("facebook/dinov2-small", "model.safetensors").parent
        extractor = FeatureChoice("dinov2-small", 56, positions=BY_SIZE).extractor(GREY)
    except PosthocError:
        pytest.skip("facebook/dinov2-small cannot be downloaded")
    network, images = Dinov2Model.from_pretrained(folder).requires_grad_(False), pixels(2, 1, 28, 28)
    truth = network(as_input(images, 56)).pooler_output
    torch.testing.assert_close(extractor(images), truth, atol=1e-3, rtol=0)
    assert extractor.record["weights_hash"] == weights_hash(network.state_dict())
    judge = judge_for(GREY, FeatureChoice())
    assert (judge.name, judge.record["size"], judge.weakness) == ("dinov2-small", 56, None)


def test_positions_are_sampled_where_the_published_scale_factor_puts_them(dinov2, monkeypatch):
    network, folder = dinov2
    # 16 trained positions an edge become 4, at a spacing of 16 / 4.1.
    places = 2 * (torch.arange(4) + 0.5) / 4.1 - 1
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), -1)[None]
    token, patches = network.embeddings.position_embeddings.tensor_split([1], 1)
    resized = F.grid_sample(patches.mT.unflatten(2, (16, 16)), grid, "bicubic", "border", align_corners=False)
    positions = torch.cat([token, resized.flatten(2).mT], 1)
    monkeypatch.setattr(network.embeddings, "interpolate_pos_encoding", lambda *_: positions)
    images = pixels(2, 1, 28, 28)
    ours = FeatureChoice("dinov2", 56, folder).extractor(GREY)(images)
    torch.testing.assert_close(ours, network(as_input(images, 56)).pooler_output, atol=1e-4, rtol=0)


def test_statistics_bring_their_own_protocol_and_precision(dinov2, tmp_path):
    network, folder = dinov2
    images, path = pixels(4, 1, 28, 28), str(tmp_path / "stats.npz")
    released = {
        "name": "dinov2",
        "image_shape": [1, 28, 28],
        "size": 56,
        "resize": "bicubic, antialiased",
        "weights_hash": weights_hash(network.state_dict()),
    }
    truth = network(as_input(images, 56)).pooler_output
    Reference(Moments.of(truth), 4, released).save(path)
    extractor, _ = stored_reference(path, FeatureChoice(weights=folder, precision="bf16"), images)
    torch.testing.assert_close(extractor(images), truth, atol=1e-4, rtol=0)

    exact, reduced = (FeatureChoice("dinov2", 56, folder, "cpu", p).extractor(GREY) for p in ("fp32", "bf16"))
    assert len({json.dumps(one.record) for one in (extractor, exact, reduced)}) == 3
    assert 1e-4 < (reduced(images) - exact(images)).norm() / exact(images).norm() < 0.03
    Reference(Moments.of(truth), 4, reduced.record).save(path)
    assert torch.equal(
        stored_reference(path, FeatureChoice(weights=folder), images)[0](images), reduced(images)
    )


def test_our_resnet_equals_the_third_stage_of_transformers(tmp_path):
    from transformers import ResNetConfig, ResNetModel

    config = ResNetConfig(embedding_size=4, hidden_sizes=[4, 8, 12], depths=[2, 2, 2], layer_type="basic")
    network, tensors = scrambled(ResNetModel(config)), {}
    for name, tensor in network.state_dict().items():
        name = re.sub(r"encoder.stages.(\d).layers", lambda match: f"layer{int(match[1]) + 1}", name)
        for theirs, timms in [
            ("embedder.embedder", "layer.0"),
            ("layer.0.convolution", "conv1"),
            ("layer.0.normalization", "bn1"),
            ("layer.1.convolution", "conv2"),
            ("layer.1.normalization", "bn2"),
            ("shortcut.convolution", "downsample.0"),
            ("shortcut.normalization", "downsample.1"),
        ]:
            name = name.replace(theirs, timms)
        tensors[name] = tensor
    save_file(tensors, tmp_path / "model.safetensors")
    images = pixels(2, 1, 28, 28)
    ours = FeatureChoice("resnet18", 64, str(tmp_path)).extractor(GREY)(images)
    torch.testing.assert_close(
        ours, network(as_input(images, 64)).pooler_output.flatten(1), atol=1e-3, rtol=1e-4
    )


def test_the_judges_size_follows_the_pictures_up_to_a_cap(dinov2):
    choice = FeatureChoice(weights=dinov2[1])
    sizes = [judge_for(spec_of((3, edge, edge)), choice).record["size"] for edge in (28, 32, 64, 512)]
    assert sizes == [56, 56, 112, 112]


def test_the_judge_of_clips_tells_motion_from_appearance(dinov2):
    judge = judge_for(spec_of((3, 5, 24, 24)), FeatureChoice(weights=dinov2[1]))
    clips = pixels(2, 3, 5, 24, 24)
    change = (judge(clips) - judge(clips.flip(2))).abs()
    assert change[:, judge.parts["appearance"]].max() < 0.05 < change[:, judge.parts["motion"]].max()


def test_clips_have_the_pretrained_judge_from_9_px_on(dinov2, offline):
    judge = judge_for(spec_of((3, 32, 12, 12)), FeatureChoice(weights=dinov2[1]))
    assert (judge.name, judge.record["size"]) == ("dinov2-video", 28)
    clips = pixels(2, 3, 32, 12, 12)
    earlier = FeatureChoice("dinov2-clip", 28, dinov2[1], precision=judge.precision).extractor(judge.spec)
    assert torch.equal(judge(clips)[:, : judge.parts["long range"].start], earlier(clips))
    assert judge_for(spec_of((3, 4, 8, 8)), FeatureChoice()).weakness is None
    with pytest.warns(PosthocWarning, match="'random-video' features stood in"):
        judge_for(spec_of((3, 4, 9, 9)), FeatureChoice())


@pytest.mark.filterwarnings("error")
def test_tiny_pictures_and_named_features_need_no_download(offline):
    tiny, named = (
        judge_for(spec_of((1, 8, 8)), FeatureChoice()),
        judge_for(GREY, FeatureChoice("random-conv")),
    )
    assert (tiny.name, tiny.weakness, second_judge(tiny)) == ("pixels", None, None)
    assert (named.name, named.weakness) == ("random-conv", None)


def test_offline_the_judge_is_weak_and_says_so(offline, tmp_path):
    with pytest.warns(PosthocWarning, match="judge is weak"):
        judge = judge_for(spec_of((3, 32, 32)), FeatureChoice())
    assert (judge.name, second_judge(judge)) == ("random-conv", None)
    assert "weak" in judge.weakness
    for choice in (FeatureChoice("dinov2-small"), FeatureChoice(weights=str(tmp_path))):
        with pytest.raises(PosthocError, match="folder"):
            judge_for(GREY, choice)

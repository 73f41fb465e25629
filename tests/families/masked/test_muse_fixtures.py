"""Checkpoints that MUSE-Pytorch and StyleDrop-PyTorch wrote, against what they computed from them."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import posthoc
from posthoc.families.masked.decoding import masked_cross_entropy
from posthoc.families.masked.task import Masked

SEEDS, HEADS = [0, 1, 2, 3], 4
PROMPTS = ["a", "b", "c", "d"]
CHECKPOINTS = {"class": "imagenet256-450000.ckpt", "text": "cc3m-285000.ckpt"}


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


@pytest.fixture
def convert(cli, muse_files, tmp_path):
    def converted(kind):
        text = ["--text-encoder", "not-included"] if kind == "text" else []
        source = muse_files / "muse/assets/ckpts" / CHECKPOINTS[kind]
        cli("convert", source, "--heads", HEADS, *text, "--out", tmp_path / kind).ok()
        return tmp_path / kind

    return converted


@pytest.fixture(autouse=True)
def stored_text_features(muse_files, monkeypatch):
    """The files hold the text encoder's outputs, and not the encoder."""
    stored = load_file(muse_files / "muse/text_expected.safetensors")
    features = dict(zip(PROMPTS, stored["context"], strict=True)) | {"": stored["empty"][0]}
    encoder = SimpleNamespace(remembered=lambda prompts: torch.stack([features[text] for text in prompts]))
    monkeypatch.setattr(Masked, "text", encoder)


def trajectory(model, network, **settings):
    """The pictures, and the tokens that `network` was given at each step."""
    given = []
    with network.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0][: len(SEEDS)])):
        images = model.sample(SEEDS, prompt=PROMPTS if model.task.takes_prompts else None, **settings)
    # Guidance shows the network the same tokens again, in the same batch or the next.
    return images, torch.stack(given).unique_consecutive(dim=0)


def test_the_tokenizer(muse_files):
    theirs = load_file(muse_files / "muse/vq_expected.safetensors")
    ours = posthoc.load(muse_files / "muse/assets/vqgan_jax_strongaug.ckpt").task.autoencoder
    close(ours.latents(ours.scaled(theirs["images"])).permute(0, 3, 1, 2), theirs["latents"])
    assert torch.equal(ours.encode(theirs["images"]), theirs["tokens"])
    close(ours.pixels(ours.codebook[theirs["tokens"]]), theirs["decoded"])


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_logits_loss_and_every_step_of_sampling(convert, muse_files, kind):
    theirs, model = load_file(muse_files / f"muse/{kind}_expected.safetensors"), posthoc.load(convert(kind))
    task, masked = model.task, theirs["masked"]
    context = theirs["context"] if kind == "text" else torch.tensor(SEEDS)
    logits, is_masked = task.main(masked, context), masked == task.mask_id
    close(logits, theirs["logits"])
    close(task.main(masked, task.context({}, len(SEEDS))), theirs["logits_empty"])
    close(masked_cross_entropy(logits, theirs["x0"], is_masked, 0.1).sum() / is_masked.sum(), theirs["loss"])

    for name, settings in {"t0": {"temperature": 0}, "t45": {}}.items():
        images, steps = trajectory(model, task.main, **settings)
        assert torch.equal(steps, theirs[f"{name}_trace"].long().unique_consecutive(dim=0))
        assert torch.equal(images, task.tokenizer.decode(theirs[f"{name}_final"]))
    assert (images.int() - theirs["t45_image"]).abs().max() <= 1


@pytest.mark.parametrize("form", ["shared", "unshared"])
def test_an_adapter(cli, convert, muse_files, tmp_path, form):
    folder, text = muse_files / "styledrop" / form, load_file(muse_files / "muse/text_expected.safetensors")
    cli("convert", folder / "adapter.pth", "--base", convert("text"), "--out", tmp_path / "style").ok()
    theirs, model = load_file(folder / "expected.safetensors"), posthoc.load(tmp_path / "style")
    base = model.task.base
    close(base.main(text["masked"], text["context"], model.task.main()), theirs["logits_on"])

    images, steps = trajectory(model, base.main)
    assert torch.equal(steps, theirs["t45_trace"].long().unique_consecutive(dim=0))
    assert torch.equal(images, base.tokenizer.decode(theirs["t45_final"]))

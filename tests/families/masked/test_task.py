import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import assert_same, checkpoint, train
from token_runs import SWEEP, TOKENIZER, digits, save_bert

import posthoc
from posthoc import media
from posthoc.training.folder import RunFolder


def losses(run):
    return [row["loss"] for row in RunFolder(run).read_metrics()]


@pytest.mark.parametrize("kind", ["masked", "tokenizer"])
def test_resuming_changes_no_bit(runs, tmp_path, kind):
    arguments = runs.class_arguments() if kind == "masked" else [*TOKENIZER, "loss.revive_after=16"]
    whole = runs.by_class() if kind == "masked" else train(tmp_path / "whole", *arguments)
    train(tmp_path / "broken", *arguments, "train.time_limit=0.000001")
    assert RunFolder(tmp_path / "broken").checkpoint_folders()[-1].name.endswith("008")
    assert_same(checkpoint(train(tmp_path / "broken", *arguments)), checkpoint(whole))


def test_guidance_ramps_from_nothing_toward_its_weight(runs, monkeypatch):
    model, predictors = posthoc.load(runs.by_class()), []
    monkeypatch.setattr(
        "posthoc.families.masked.task.decode",
        lambda predict, start, *_: predictors.append(predict) or start * 0,
    )
    model.sample([0], label=3, guidance=4, steps=4)
    tokens = torch.randint(17, (1, 16))
    labelled, bare = (model.task.main(tokens, torch.tensor([label])) for label in (3, 10))
    for step, scale in enumerate([0, 0.75, 1.5, 2.25]):
        torch.testing.assert_close(predictors[0](tokens, step), labelled + scale * (labelled - bare))


def test_only_dropout_trains_the_empty_label(runs, tmp_path):
    def moved(dropout):
        changes = [f"loss.condition_dropout={dropout}", "optimizer.weight_decay=0", "sample.guidance=1"]
        run = train(tmp_path / str(dropout), *runs.class_arguments(), *changes, "checkpoint.keep=3")
        first, last = (checkpoint(run, index)["networks/transformer/tokens.weight"][-1] for index in (0, -1))
        return not torch.equal(first, last)

    assert moved(0.5)
    assert not moved(0)


def test_a_text_run_previews_scores_sweeps_and_then_stands_alone(cli, runs, tmp_path):
    run, tokenizer = tmp_path / "run", shutil.copytree(runs.tokenizer(), tmp_path / "tokenizer")
    scores = ["score.every=24", "score.images=8", "preview.every=24", f"model.tokenizer={tokenizer}"]
    cli("train", *runs.text_arguments(), *SWEEP, *scores, "--out", run).ok()
    assert len(list((run / "previews").iterdir())) == 2
    assert "score/best" in RunFolder(run).read_metrics()[-1]
    tried = json.loads((run / "sweep.json").read_text())["rounds"][0]
    for name in ("guidance", "temperature"):
        assert len({row["settings"][name] for row in tried}) > 1

    model = (run / "best").rename(tmp_path / "model")
    shutil.rmtree(run)
    shutil.rmtree(tokenizer)
    (tmp_path / "prompts.txt").write_text("a 1\na 7\n")
    cli(
        "sample", model, "--prompts", tmp_path / "prompts.txt", "--seeds", "0-3", "--out", tmp_path / "out"
    ).ok()
    alone = posthoc.load(model).sample([3], prompt="a 7")[0, 0]
    assert np.array_equal(Image.open(tmp_path / "out/000003.png"), alone)


def test_cached_and_fresh_text_train_alike(runs, tmp_path):
    fresh = train(tmp_path / "run", *runs.text_arguments(), "model.cache_text=false")
    assert losses(fresh) == pytest.approx(losses(runs.by_text()), rel=1e-4)


def test_encode_fills_the_caches_that_training_reads(cli, runs, tmp_path):
    train(tmp_path, *runs.text_arguments(), "train.samples=8")
    encoders = ["--tokenizer", runs.tokenizer(), "--text-encoder", runs.bert(), "--text-length", 6]
    report = json.loads(
        cli("data", "encode", "digits", "data.captions=a {class}", *encoders, "--json").ok().out
    )
    assert {cache["keys"][0]: cache["reused"] for cache in report["caches"]} == {"tokens": True, "text": True}


def test_filling_in_keeps_the_rest_and_never_sees_the_masked_part(cli, runs, tmp_path):
    image, mask = digits(1)[0], torch.zeros(8, 8, dtype=torch.bool)
    mask[3:] = True
    model = posthoc.load(runs.by_class())
    filled = model.sample(range(4), image=image, mask=mask)
    assert (filled[:, :, :3] == image[:, :3]).all()
    assert not torch.equal(filled[0], filled[1])
    assert not torch.equal(filled[:, :, 3:], model.sample(range(4))[:, :, 3:])
    assert torch.equal(filled, model.sample(range(4), image=image.masked_fill(mask, 255), mask=mask))

    for name, picture in {"image": image, "mask": mask[None].byte() * 255, "none": image * 0}.items():
        media.save_image(picture, tmp_path / f"{name}.png")
    command = [
        "sample",
        runs.by_class(),
        "--seeds",
        "0-3",
        "--out",
        tmp_path,
        "--image",
        tmp_path / "image.png",
    ]
    cli(*command, "--mask", tmp_path / "mask.png").ok()
    assert np.array_equal(Image.open(tmp_path / "000002.png"), filled[2, 0])
    cli(*command).refused("needs a mask")
    cli(*command, "--mask", tmp_path / "none.png").refused("marks nothing")


def test_extracted_tokens_train_and_must_fit_the_codebook(cli, runs, tmp_path):
    rows = np.random.default_rng(0).integers(16, size=(20, 17))
    np.save(tmp_path / "train.npy", rows)
    arguments = [*runs.class_arguments(), f"data.path={tmp_path / 'train.npy'}"]
    assert posthoc.load(train(tmp_path / "run", *arguments)).sample([0]).shape == (1, 1, 8, 8)
    np.save(tmp_path / "train.npy", rows + 1)
    cli("train", *arguments, "--out", tmp_path / "other").refused("has 16 codes", "token 16")


def test_a_missing_or_mismatched_tokenizer_is_explained(cli, runs, tmp_path):
    def attempt(*changes):
        return cli("train", *runs.class_arguments(), *changes, "--out", tmp_path / "run")

    attempt("model.tokenizer=null").refused("'model.tokenizer' is not set", "posthoc train tokenizer")
    attempt(f"model.tokenizer={tmp_path / 'nowhere'}").refused("model.tokenizer", "does not exist")
    attempt("data.channels=3").refused("tokenizer does not match", "data.channels=1")
    other = runs.trained(*TOKENIZER, "train.seed=1", "train.samples=8")
    attempt(f"model.tokenizer={other}", f"networks.transformer.weights={runs.by_class()}").refused(
        "does not match"
    )
    assert not (tmp_path / "run").exists()

    posthoc.load(runs.by_class()).save(tmp_path / "model")
    tensors = load_file(tmp_path / "model/tokenizer.safetensors")
    save_file(
        {name: tensor * 2 for name, tensor in tensors.items()}, tmp_path / "model/tokenizer.safetensors"
    )
    cli("sample", tmp_path / "model", "--out", tmp_path / "out").refused("tokenizer does not match the model")


def test_mistakes_with_text_are_explained(cli, runs, tmp_path):
    command = ["sample", runs.by_text(), "--out", tmp_path / "out"]
    cli(*command, "--prompt", "a 1 2 3 4 5").refused("too long", "8 tokens", "reads 6")
    cli(*command).refused("--prompt")
    cli(*command, "--class", 1).refused("Give a prompt")
    cli("train", *runs.text_arguments(), "model.text_length=3", "--out", tmp_path / "run").refused("too long")

    model = posthoc.load(runs.by_text())
    model.blueprint["model"]["text_encoder"] = str(save_bert(tmp_path / "bert", seed=1))
    model.save(tmp_path / "model")
    cli("sample", tmp_path / "model", "--prompt", "a 1", "--out", tmp_path / "out").refused(
        "not the text encoder"
    )

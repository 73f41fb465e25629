import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import DIGITS, ENLARGER

import posthoc
from posthoc.errors import PosthocError
from posthoc.media import save_image
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.fit import SourceFit
from posthoc.models.open import open_run
from posthoc.scoring.scorer import SEARCH_SEEDS, Scorer
from posthoc.seeding import derive_seed

LEARNING = ["train.samples=160", "optimizer.lr=0.2"]
SEEDS = [0, 1, 5]


@pytest.fixture
def base(runs):
    return runs.trained(*DIGITS, *LEARNING, "data.resolution=4")


@pytest.fixture
def enlarger(runs):
    return runs.trained(*ENLARGER, *LEARNING, "data.source.shrink=2", "data.labels=true")


def by_hand(base, enlarger, **settings):
    small = posthoc.load(base).sample(SEEDS)
    later = [derive_seed(seed, "then") for seed in SEEDS]
    return posthoc.load(enlarger).sample(later, image=small, label=SEEDS, **settings)


def read(folder):
    return torch.stack([torch.from_numpy(np.array(Image.open(p)))[None] for p in sorted(folder.iterdir())])


def test_a_chain_hands_its_samples_and_classes_on(base, enlarger):
    chain = posthoc.load(base, then=enlarger)
    assert torch.equal(chain.sample(SEEDS), by_hand(base, enlarger))
    assert chain.calls == posthoc.load(base).calls + posthoc.load(enlarger).calls
    assert chain.fingerprint() != posthoc.load(base).fingerprint()


def test_a_stored_chain_samples_as_its_stages_do(cli, base, enlarger, tmp_path):
    cli("convert", base, "--then", enlarger, "--out", tmp_path / "chain").ok()
    cli("convert", base, "--then", enlarger, "--out", tmp_path / "chain").ok()
    cli(
        "sample", tmp_path / "chain", "--seeds", "0,1,5", "--out", tmp_path / "a", "--set", "then.steps=3"
    ).ok()
    assert torch.equal(read(tmp_path / "a"), by_hand(base, enlarger, steps=3))
    assert not torch.equal(read(tmp_path / "a"), by_hand(base, enlarger))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "chain"]


def test_inspect_describes_every_stage(cli, base, enlarger, tmp_path):
    posthoc.load(base, then=enlarger).save(tmp_path)
    first = json.loads(cli("inspect", tmp_path, "--json").ok().out)["model"]
    alone = json.loads(cli("inspect", tmp_path / "then", "--json").ok().out)["model"]
    assert first["then"] == alone
    assert (first["task"], alone["task"], alone["then"]) == ("diffusion", "diffusion", None)
    assert first["parameters"] != alone["parameters"]


def test_only_a_chain_is_closed_to_readers_that_would_drop_its_second_stage(base, enlarger, tmp_path):
    posthoc.load(base, then=enlarger).save(tmp_path)
    versions = [
        json.loads((at / "config.json").read_text())["version"] for at in (tmp_path, tmp_path / "then")
    ]
    assert versions == [3, 2]
    shutil.rmtree(tmp_path / "then")
    with pytest.raises(PosthocError, match="then"):
        posthoc.load(tmp_path)


def test_stages_that_do_not_fit_are_refused(runs, base, enlarger):
    with pytest.raises(PosthocError, match="images of 8x8, and the second takes 1-channel images of 4x4"):
        posthoc.load(runs.trained(*DIGITS), then=enlarger)
    with pytest.raises(PosthocError, match="cannot follow another"):
        posthoc.load(base, then=base)
    with pytest.raises(PosthocError, match="needs a class for each picture"):
        posthoc.load(runs.trained(*DIGITS, "data.resolution=4", "data.labels=false"), then=enlarger)


def test_messages_give_the_height_first_as_the_config_does(cli, runs, enlarger):
    wide = [*DIGITS, "data.resolution=4x8"]
    assert "images of 4x8" in cli("train", *wide, "--check").ok().out
    assert "of 4x8 from 2x4" in cli("train", *wide, "data.source.shrink=2", "--check").ok().out
    with pytest.raises(PosthocError, match="makes 1-channel images of 4x8"):
        posthoc.load(runs.trained(*wide), then=enlarger)


def test_what_cannot_hold_a_chain_refuses_it(cli, base, enlarger, tmp_path):
    chain = [base, "--then", enlarger]
    cli("export", *chain, "--to", "safetensors", "--out", tmp_path / "a.safetensors").refused("chain")
    cli("export", *chain, "--to", "safetensors", "--out", tmp_path / "all").ok()
    assert torch.equal(posthoc.load(tmp_path / "all").sample(SEEDS), by_hand(base, enlarger))
    cli("train", "digits-distill", f"model.teacher={tmp_path / 'all'}", "data.path=digits").refused("chain")
    cli("convert", *chain, "--out", base / "chain").refused("inside the input")
    cli("convert", *chain, "--heads", 4, "--out", tmp_path / "both").refused("--heads")


def test_a_model_that_needs_a_picture_says_so(cli, enlarger, tmp_path):
    save_image(torch.zeros(1, 4, 4, dtype=torch.uint8), tmp_path / "in.png")
    sample = ["sample", enlarger, "--out", tmp_path / "out"]
    cli(*sample, "--class", 3).refused("--image", "--then")
    cli(*sample, "--image", tmp_path / "in.png").refused("--class")
    cli(*sample, "--class", 3, "--image", tmp_path / "in.png", "--strength", 0.5).refused("no strength")
    cli(*sample, "--class", 3, "--image", tmp_path / "in.mp4").refused("is a video")


def test_a_chain_is_scored_at_its_last_size(base, enlarger):
    scores = posthoc.evaluate(posthoc.load(base, then=enlarger), "digits", images=20, ref_images=50)
    assert scores["extractor"]["dimensions"] == 64
    assert scores["fit"] is None


def test_sources_are_held_out_and_a_search_has_its_own(enlarger):
    run = open_run(enlarger)
    data = run.data()
    scorer = Scorer(run.model(run.point()), data)
    final, search = (scorer.pairs.numbers(range(first, first + 16)) for first in (0, SEARCH_SEEDS))
    assert final[::2] == final[1::2]
    assert sorted({*final, *search}) == list(range(16))
    assert "only 16 real pairs" in scorer.pairs.caution(100)
    real = data.held_out.load(final)
    assert all(torch.equal(value, real[key]) for key, value in scorer.condition(range(16)).items())


def test_the_right_answers_fit_best_and_those_of_other_sources_worst(enlarger):
    run, seeds = open_run(enlarger), range(32)
    scorer = Scorer(run.model(run.point()), run.data())
    judge = scorer.judge(FeatureChoice("pixels"), count=200)
    right = scorer.pairs.pictures(seeds)
    scores = [
        SourceFit().estimate(scorer.samples(judge(pictures), seeds, judge), judge.reference)
        for pictures in (right, right // 4 * 3, right.roll(2, 0))
    ]
    assert scores[0].value == 0
    assert scores[0].beats(scores[1])
    assert scores[1].beats(scores[2])


def test_eval_finds_pairs_in_a_run_in_two_folders_and_by_shrinking(cli, runs, enlarger, tmp_path):
    pairs = open_run(enlarger).data().held_out.load(range(16))
    for number, label in enumerate(pairs["label"].tolist()):
        for key in ("image", "source"):
            save_image(pairs[key][number], tmp_path / key / str(label) / f"{number}.png")
    model = runs.trained(*ENLARGER, *LEARNING, "data.source.shrink=2")

    def fit(*reference):
        return json.loads(cli("eval", model, "--images", 32, "--json", "--ref", *reference).ok().out)["fit"]

    assert fit(tmp_path / "image") == fit(tmp_path / "image", "--sources", tmp_path / "source") > 0
    assert fit(model, "--save-stats", tmp_path / "real.npz") > 0
    cli("eval", model, "--ref", tmp_path / "real.npz").refused("only statistics")
    cli("eval", model, "--ref", model, "--sources", tmp_path / "source").refused("Leave out --sources")
    cli("eval", tmp_path / "image", "--ref", "digits", "--sources", tmp_path / "source").refused("--sources")

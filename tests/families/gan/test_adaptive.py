import pytest
from gan_runs import ADAPTIVE, ADVERSARIAL_TOKENIZER, GAN
from tiny import assert_same, checkpoint, train

from posthoc.training.folder import RunFolder

STATE = "networks/discriminator/adaptive_augmentation"
LONGER = [*GAN, *ADAPTIVE, "train.samples=104", "train.micro_batch=5", "log.every=8", "snapshot.every=0"]
LONGER += ["loss.adaptive.ramp=192", "checkpoint.every=0"]


@pytest.mark.parametrize("target", [-1, 0])
def test_the_probability_follows_the_sign_of_the_real_logits(runs, target):
    rows = RunFolder(runs.trained(*LONGER, f"loss.adaptive.target={target}")).read_metrics()
    expected = 0.25
    assert len(rows) == 13
    for start in range(0, 12, 4):
        assert [row["augment/probability"] for row in rows[start : start + 4]] == pytest.approx(
            [expected] * 4
        )
        rising = round(sum(row["augment/real_sign"] for row in rows[start : start + 4]), 5) / 4 > target
        expected = min(max(expected + (1 if rising else -1) * 4 * 8 / 192, 0), 0.5)
    assert rows[-1]["augment/probability"] == pytest.approx(0.5 if target == -1 else expected)


def test_it_resumes_between_two_changes_of_the_probability(runs, tmp_path):
    arguments = [*LONGER, "loss.adaptive.target=0"]
    train(tmp_path, *arguments, "train.samples=48")
    assert checkpoint(tmp_path)[STATE][1] == 2
    assert_same(checkpoint(train(tmp_path, *arguments)), checkpoint(runs.trained(*arguments)))


def test_it_takes_the_place_of_the_fixed_augmentation(runs):
    def first_loss(*changes):
        return RunFolder(runs.trained(*GAN, "train.samples=8", *changes)).read_metrics()[0]["loss"]

    plain = first_loss("loss.augment={color: 0, shift: 0, cutout: 0}")
    assert first_loss("loss.adaptive=true") == pytest.approx(plain, rel=1e-5)
    assert first_loss(*ADAPTIVE) != pytest.approx(plain, rel=1e-3)


def test_a_tokenizer_s_adversary_adapts_too(runs):
    run = runs.trained(*ADVERSARIAL_TOKENIZER, "loss.adversarial.adaptive={start: 0.1, target: 1, ramp: 256}")
    assert checkpoint(run)[STATE].tolist() == [0, 0, 0]


def test_a_run_without_it_stores_nothing_of_it(runs):
    run = runs.trained(*GAN, "train.samples=8", "loss.adaptive=false")
    assert STATE not in checkpoint(run)
    assert '"adaptive"' not in (run / "run.json").read_text()
    assert "adaptive" not in (run / "config.yaml").read_text()

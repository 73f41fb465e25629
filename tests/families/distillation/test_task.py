import json
import shutil

import pytest
import torch
from pipelines import latent_data
from tiny import DIGITS, LOOP, STUDENT, assert_same, checkpoint, toy, train

import posthoc
from posthoc.ema.point import BASE, Point
from posthoc.errors import PosthocWarning
from posthoc.families.distillation.loss import clipped, log_contrast, student_sigmas
from posthoc.metrics.estimate import Estimate
from posthoc.models.open import open_run
from posthoc.report.record import CHOICE, Role, RoleKind
from posthoc.scoring.outcome import Outcome
from posthoc.search.space import Candidate
from posthoc.search.sweep import Shortlist
from posthoc.search.verdict import decide
from posthoc.seeding import Noise
from posthoc.training.folder import RunFolder

SWEEP = [
    *("sweep.stds=[0.05]", "sweep.budget=64", "sweep.final_images=20", "sweep.reference_images=40"),
    *("sweep.pictures=2", "sweep.picture_lengths=0"),
]
GUIDED = {"solver": "dpm++", "steps": 5, "guidance": 3, "guidance_interval": (0.1, 5), "sigma_max": 9}


@pytest.fixture(scope="module")
def teacher(runs):
    """A run whose `best/` is guided by an earlier point of it."""

    def make(run):
        runs.copy(run, *DIGITS, "train.samples=160", "model.dropout=0.2")
        posthoc.load(run, guide_at=16).with_settings(**GUIDED).save(run / "best")

    return runs.made("guided-teacher", make)


@pytest.fixture
def student(runs, teacher, tmp_path):
    return runs.copy(tmp_path / "student", *of(teacher), "train.samples=192", "loss.pairs=200")


def of(teacher):
    return [*STUDENT, f"model.teacher={teacher}", "model.calls=2"]


def error(model, other):
    return (model.sample(range(40)).float() - other.sample(range(40))).square().mean().sqrt()


def test_the_targets_are_the_guided_winners_pictures(student, teacher):
    run, winner = open_run(student), posthoc.load(teacher)
    pairs = run.template.task.prepare(run.data()).reference.load(range(12))
    assert pairs["label"].tolist() == [*range(10), 0, 1]

    def drawn(model):
        with model.sampling():
            return model.task.generate(Noise(pairs["noise"]), pairs, model.settings)

    assert torch.allclose(pairs["target"].float(), drawn(winner), atol=2e-3)
    assert not torch.allclose(pairs["target"].float(), drawn(winner.with_settings(guidance=1)), atol=2e-2)


def test_the_student_starts_as_its_teacher_and_comes_closer_on_fresh_seeds(student, teacher, tmp_path):
    untrained = posthoc.load(
        train(tmp_path / "run", *of(teacher), "optimizer.lr=0", "train.samples=8"), std="plain"
    )
    winner, (first, last) = posthoc.load(teacher), untrained.task.known.sigmas
    same = winner.with_settings(solver="euler", steps=2, sigma_min=last, guidance=1)
    assert first == pytest.approx(9) and error(untrained, same) < 0.5
    assert error(posthoc.load(student), winner) < 0.7 * error(untrained, winner)


def test_a_stored_student_needs_no_teacher_and_takes_no_other_sampler(cli, teacher, tmp_path):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    run = train(tmp_path / "run", *of(own), "train.samples=16")
    posthoc.load(run).save(tmp_path / "model")
    expected = posthoc.load(run).sample(range(4))
    shutil.rmtree(own)

    model, passes = posthoc.load(tmp_path / "model"), []
    model.task.main.register_forward_pre_hook(lambda *_: passes.append(1))
    assert model.sample(range(4)).equal(expected) and len(passes) == model.calls == 2
    command = ["sample", run, "--seeds", "0", "--out", tmp_path / "samples"]
    cli(*command, "--set", "steps=8").refused("steps")
    cli(*command, "--guidance", "2").refused("guidance")
    cli(*command, "--guide", teacher).refused("cannot be guided")
    with pytest.warns(PosthocWarning, match="without its teacher"):
        posthoc.Run.open(run).sweep(SWEEP, show=False)


def test_checkpoints_are_no_larger_than_the_teachers_own(student, teacher):
    sizes = [sum(map(torch.numel, checkpoint(run).values())) for run in (student, teacher)]
    assert sizes[0] <= sizes[1]


def test_resuming_changes_no_bit_even_without_the_cache(teacher, tmp_path, monkeypatch):
    train(tmp_path / "unbroken", *of(teacher))
    train(tmp_path / "resumed", *of(teacher), "train.time_limit=0.000001")
    monkeypatch.setenv("POSTHOC_CACHE", str(tmp_path / "cache"))
    train(tmp_path / "resumed", *of(teacher))
    assert_same(checkpoint(tmp_path / "resumed"), checkpoint(tmp_path / "unbroken"))


@pytest.mark.parametrize("change", [{"std": 0.1, "guide_at": 16}, {"guide_at": 32}, {"guidance": 2}])
def test_a_changed_teacher_is_noticed(cli, teacher, tmp_path, change):
    own = shutil.copytree(teacher / "best", tmp_path / "teacher")
    student = [*of(own), "data.path=digits"]
    run = train(tmp_path / "run", *student, "train.samples=8")
    winner = posthoc.load(teacher, **{} if "guidance" in change else {"std": 0.05} | change)
    winner.with_settings(**GUIDED | {"guidance": change.get("guidance", 3)}).save(own)
    cli("train", *student, "--out", run).refused("has changed since this run began")


def test_a_student_resumes_after_its_teacher_was_swept_again(cli, teacher, tmp_path, no_plots):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    run, before = train(tmp_path / "run", *of(own), "train.samples=8"), posthoc.load(own).fingerprint()
    cli("sweep", own, "--calls", 2, *SWEEP, "sweep.pictures=0").ok()
    assert posthoc.load(own).fingerprint() != before
    cli("train", *of(own), "--out", run).ok()


def test_a_sweep_in_a_folder_of_its_own_stands_for_its_run(cli, teacher, tmp_path, no_plots):
    own, swept = shutil.copytree(teacher, tmp_path / "teacher"), tmp_path / "swept"
    cli("sweep", own, "--calls", 2, "--out", swept, *SWEEP, "sweep.pictures=0").ok()
    for name in (swept, swept / "best"):
        student = train(tmp_path / f"student-of-{name.name}", *of(name), "train.samples=8")
        assert open_run(student).data().fingerprint() == open_run(own).data().fingerprint()
    other = posthoc.load(swept, std="plain", guide_at=16)
    assert_same(other.task.main.state_dict(), posthoc.load(teacher, std="plain").task.main.state_dict())
    assert other.guide.origin["samples"] == 16


def test_the_sweep_shows_the_teacher_at_both_costs(cli, student, teacher):
    record = json.loads(cli("sweep", student, *SWEEP, "--json").ok().out)
    rows = {role: row for row in record["final"] for role in row["roles"]}
    full, cheap = rows["teacher"], rows["teacher at the student's cost"]
    assert (full["calls"], cheap["calls"]) == (posthoc.load(teacher).calls, 2) and full["calls"] > 5
    assert len({full["score"], cheap["score"], record["winner"]["score"]}) == 3
    assert not record["screen"] and all(row["at"] for row in record["curve"])
    assert "teacher at the student&#39;s cost, 2 calls" in RunFolder(student).report.read_text()
    assert posthoc.load(student).calls == 2
    cli("sweep", student, *SWEEP, "sweep.metric=loss").refused("no loss that compares")


def test_another_model_cannot_win_however_good():
    own, other = Candidate(Point(0.05, 8), calls=4), Candidate(BASE, calls=4, other="teacher")
    scores = {own: Outcome(Estimate(9.0)), other: Outcome(Estimate(1.0))}
    verdict = decide(
        Shortlist({CHOICE: own, Role(RoleKind.OTHER, "teacher"): other}), lambda some: map(scores.get, some)
    )
    assert verdict.curve == [own] and "no better than the teacher" in verdict.notes[0]


def test_a_flow_with_a_transformer_teaches_one_call(runs, tmp_path):
    flow = ["digits-flow", *LOOP, "model.width=24", "model.depth=1", "sample.steps=3"]
    teacher = runs.trained(*flow)
    run = train(tmp_path / "run", *of(teacher), "model.calls=1", "train.samples=160", "log.every=80")
    first, last = (row["error"] for row in RunFolder(run).read_metrics()[-2:])
    assert last < first and posthoc.load(run).calls == 1


def test_a_teacher_on_latents_passes_on_its_vae_and_normalisation(runs, tmp_path):
    pytest.importorskip("diffusers")
    teacher = runs.trained(*DIGITS, *latent_data(runs), "train.samples=16")
    model = posthoc.load(
        train(tmp_path / "run", *of(teacher), "optimizer.lr=0", "train.samples=8"), std="plain"
    )
    same = posthoc.load(teacher).with_settings(solver="euler", sigma_min=model.task.known.sigmas[-1])
    assert error(model, same) < 0.5


def test_unfit_teachers_and_data_are_refused_before_any_folder_is_made(cli, teacher, tmp_path):
    def refused(name, *more):
        return cli("train", *of(name), *more, "--out", tmp_path / "run").refused

    shutil.copytree(teacher / "best", tmp_path / "alone")
    refused(tmp_path / "alone")("data.path=FOLDER")
    refused(tmp_path / "missing")("does not exist")
    refused(teacher, "data.resolution=16")("data.resolution=8x8")
    refused(teacher, "model.teacher_settings.step=3")("no setting 'step'")
    refused(train(tmp_path / "toy", *toy(tmp_path)))("cannot be a teacher")
    assert not (tmp_path / "run").exists()


def test_levels_fall_from_the_teachers_first():
    assert student_sigmas(1, 80, 0.7) == [80]
    assert student_sigmas(2, 1e9, 0.7) == pytest.approx([1e9, 0.7])
    assert (sigmas := student_sigmas(16, 2, 0.7)) == sorted(set(sigmas), reverse=True) and sigmas[-1] > 0


def test_contrast_tells_blur_from_a_shifted_texture():
    stripes = torch.tensor([1.0, -1.0]).repeat(1, 1, 8, 4)
    assert log_contrast(stripes).equal(log_contrast(stripes.roll(1, 3)))
    assert log_contrast(stripes)[0, :, 4, 4].exp().tolist() == pytest.approx([0.03, 2.03], abs=2e-3)


def test_overshooting_is_free_only_where_the_target_is_at_that_end():
    x = torch.tensor([-1.3, 1.3, -1.3, -1.3, -0.9], requires_grad=True)
    seen, target = clipped(x, torch.tensor([-0.99, 1.2, 0.0, 1.0, -1.0]))
    (seen - target).abs().sum().backward()
    assert x.grad.tolist() == [0, 0, -1, -1, 1]

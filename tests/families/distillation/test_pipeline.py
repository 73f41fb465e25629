import numpy as np
import pytest
import torch
from pipelines import saved
from tiny import LOOP

import posthoc
from posthoc.families.distillation.pipeline import euler_steps
from posthoc.families.pipelines.denoiser import PipelineDenoiser
from posthoc.methods.fitting.steps import sample
from posthoc.methods.solvers import euler


def arguments(runs, kind, *more):
    base, images = saved(runs, kind)
    sizes = [
        "model.calls=2",
        "model.teacher_settings.steps=4",
        "loss.pairs=32",
        "data.resolution=8",
        "train.samples=64",
    ]
    return ["distill", *LOOP, *sizes, f"model.teacher={base}", f"data.path={images}", *more]


def test_its_stored_steps_are_eulers():
    noise, sigmas = torch.randn(2, 5, 4, 4), [9.0, 1.5, 0.3]
    stored = euler_steps(sigmas, 9.5, channels=5).model_dump()
    ours = sample(stored, lambda x, level, _: ((x / (1 + level)).sin(), None), noise)
    theirs = euler(lambda x, level: (x / (1 + level)).sin(), 9.5 * noise, [*sigmas, 0.0])
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "kind", ["pixel", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("text", "flux"))]
)
def test_a_student_comes_nearer_to_its_pipeline(runs, kind):
    run, base = runs.trained(*arguments(runs, kind, "optimizer.lr=0.001")), saved(runs, kind)[0]
    student, teacher = posthoc.load(run, std="plain"), posthoc.load(base)
    untrained = teacher.with_settings(**student.settings.model_dump() | {"scheduler": None, "steps": None})
    prompts = None if kind == "pixel" else ["a cat"] * 8
    assert student.calls == 2

    with teacher.sampling():
        denoiser = PipelineDenoiser(teacher.task.drawer, student.settings.replace(guidance=None), batch=8)
        target = denoiser.decode(denoiser.path(range(8), prompts, denoiser.teacher_levels(4))[:, -1], prompts)
    before, after = (
        (one.sample(range(8), prompt=prompts).float() - target).abs().mean() for one in (untrained, student)
    )
    assert after < 0.95 * before


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_it_is_swept_beside_its_teacher_and_exported_as_a_pipeline(cli, runs, tmp_path):
    import diffusers

    sweep = ["sweep.enabled=true", "sweep.budget=32", "sweep.final_images=4", "sweep.pictures=1"]
    assert "teacher" in cli("train", *arguments(runs, "text", *sweep), "--out", tmp_path / "run").ok().out
    cli("export", tmp_path / "run", "--to", "diffusers", "--out", tmp_path / "out").ok()
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", trust_remote_code=True)
    theirs = np.asarray(pipe("a dog", generator=torch.Generator().manual_seed(3)).images[0])
    ours = posthoc.load(tmp_path / "run").sample([3], prompt="a dog")[0].permute(1, 2, 0)
    assert np.abs(theirs.astype(int) - ours.numpy()).max() <= 1


def test_a_text_pipeline_needs_captions(cli, runs):
    uncaptioned = f"data.path={saved(runs, 'pixel')[1]}"
    cli("train", *arguments(runs, "text", uncaptioned), "--check").refused("no captions")

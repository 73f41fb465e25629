import json

import pytest
import torch

import posthoc
from posthoc.families.diffusion.fitting import SamplerFitting
from posthoc.methods.pixels import from_pixels
from posthoc.metrics.looks import fine_detail

pytestmark = pytest.mark.usefixtures("no_plots")


def passes_of(model):
    seen = []
    networks = {model.task.main, (model.guide or model).task.main}
    hooks = [net.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0]))) for net in networks]
    model.sample([0])
    for hook in hooks:
        hook.remove()
    return sum(seen)


@pytest.fixture(scope="module")
def teacher(trained):
    settings = {"solver": "euler", "steps": 8, "guidance": 2, "contrast": 1.02}
    return posthoc.load(trained, guide_at=384).with_settings(**settings)


@pytest.fixture(scope="module")
def fitted(teacher):
    seeds = range(1000, 1030)
    with teacher.sampling():
        samplers = SamplerFitting(teacher, seeds, teacher.task.condition(seeds), batch=16).samplers(
            4, trials=3
        )
    return teacher.with_settings(fitted=samplers[0])


def test_a_fit_is_nearer_to_the_teacher_on_new_seeds_than_its_own_solver_at_that_cost(teacher, fitted):
    def apart(model):
        return (from_pixels(model.sample(range(40))) - from_pixels(teacher.sample(range(40)))).square().mean()

    assert passes_of(fitted) == fitted.calls == 4
    rivals = [teacher.with_settings(steps=2, sigma_min=0.5), teacher.with_settings(steps=4, guidance=1)]
    assert apart(fitted) < 0.5 * min(map(apart, rivals))


def test_a_fit_loses_the_grain_that_real_pictures_lack_unless_their_background_is_black(teacher):
    seeds, own = range(1000, 1030), teacher.sample(range(40))
    smooth = (own * 0.5 + 64).byte()

    def detail_beside(real):
        with teacher.sampling():
            fitting = SamplerFitting(teacher, seeds, teacher.task.condition(seeds), batch=16, real=real)
            samplers = fitting.samplers(2, trials=1)
        return [fine_detail(teacher.sample(range(40), fitted=one)).mean() for one in samplers]

    assert max(detail_beside(smooth)) < 1.25 * fine_detail(smooth).mean()
    assert detail_beside(own // 128 * 64) == detail_beside(None)


def test_it_is_stored_in_a_newer_folder_only_where_it_is_used(trained, fitted, tmp_path):
    fitted.save(tmp_path / "fitted")
    posthoc.load(trained).save(tmp_path / "plain")
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("fitted", "plain")]
    assert [config["version"] for config in configs] == [4, 2]
    assert not configs[1]["sample"].keys() & {"fitted", "contrast"}
    assert torch.equal(posthoc.load(tmp_path / "fitted").sample(range(4)), fitted.sample(range(4)))


def test_other_steps_and_edits_take_the_solver(teacher, fitted):
    assert torch.equal(fitted.sample([0], steps=5), teacher.sample([0], steps=5))
    assert fitted.with_settings(guidance=1).calls == 8 and fitted.with_settings(precision="bf16").calls == 4
    picture = teacher.sample([7])[0]
    assert torch.equal(fitted.sample([0], image=picture), teacher.sample([0], image=picture))


def test_a_sweep_fits_every_cost_and_counts_its_calls_truly(cli, run, tmp_path, monkeypatch):
    # So weak a model ties at all costs, and its curve would be one point.
    monkeypatch.setattr("posthoc.search.verdict._simplest_tie", lambda best, *_: best)
    out, sizes = tmp_path / "out", ["--budget", 330, "sweep.pictures=1", "sweep.screen_images=0"]
    record = json.loads(cli("sweep", run, "--calls", 4, "--out", out, *sizes, "--json").ok().out)
    roles = {role: row for row in record["final"] for role in row["roles"]}
    assert roles["Euler with autoguidance"]["settings"]["guidance"] == 2 and record["spent"] <= 330
    assert max(row["calls"] for row in record["rounds"][0]) == 16 and record["winner"]["calls"] <= 4
    assert [roles[role]["calls"] for role in ("search", "best at 2 calls", "best at 1 call")] == [4, 2, 1]
    assert any("fitted" in row["settings"] for row in record["curve"][:-1])
    for row in record["curve"]:
        model = posthoc.load(out, calls=row["calls"])
        assert passes_of(model) == row["calls"] and model.origin["score"] == pytest.approx(row["score"])
        again = posthoc.evaluate(model, "digits", images=41, ref_images=300)
        assert again["mmd"] == pytest.approx(row["score"], rel=0.25)  # The sweep's real images lack 50.


@pytest.mark.slow
def test_a_fitted_sampler_is_in_the_program(cli, fitted, tmp_path):
    fitted.save(tmp_path / "model")
    assert (
        "no pixel differs"
        in cli("export", tmp_path / "model", "--to", "onnx", "--out", tmp_path / "a.onnx").ok().err
    )


def test_a_model_folder_is_swept_with_no_data(cli, teacher, tmp_path):
    teacher.save(model := tmp_path / "model")
    out = tmp_path / "out"
    record = json.loads(cli("sweep", model, "--calls", 3, "--out", out, "--budget", 600, "--json").ok().out)
    winner, seeds = posthoc.load(out, calls=3), range(record["winner"]["samples"])
    assert passes_of(winner) == record["winner"]["calls"] == 3 and winner.settings.fitted
    apart = (from_pixels(winner.sample(seeds)) - from_pixels(teacher.sample(seeds))).square().mean().sqrt()
    assert record["winner"]["apart"] == pytest.approx(float(apart), rel=1e-3)
    cli("sample", out, "--calls", 2, "--grid", tmp_path / "a.png").refused("--calls 2")
    cli("sweep", model, "--calls", 3).refused("--out")
    cli("sweep", model, "--calls", 16, "--out", tmp_path / "other").refused("steps=N")
    cli("sweep", model, "--calls", 2, "--out", model).refused("holds a model")

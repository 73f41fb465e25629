"""`Model.calls` against the samples that really pass through the networks."""

from itertools import product

import pytest
from pipelines import WIDE, finetuned
from tiny import DIGITS

import posthoc
from posthoc.tasks.settings import Range


def assert_counts(model, networks, settings, **condition):
    rows = []

    def count(_, inputs, named):
        rows.append(len(inputs[0] if inputs else named["hidden_states"]))

    for network in networks:
        network.register_forward_pre_hook(count, with_kwargs=True)
    for values in product(*settings.values()):
        chosen = model.with_settings(**dict(zip(settings, values, strict=True)))
        rows.clear()
        chosen.sample([0], **condition)
        assert chosen.calls == sum(rows), values


def assert_offers(model, names, strong_guidance=8, **condition):
    """Each setting that the task offers to the sweep changes the picture."""
    space = dict(model.task.search_space())
    assert set(space) == set(names.split())
    space.pop("guidance_interval", None)
    for name, values in space.items():
        ends = (
            (values.low, min(values.high, 5) if name == "steps" else values.high)
            if isinstance(values, Range)
            else (values[0], values[-1])
        )
        ends = (ends[0], strong_guidance) if name.endswith("guidance") else ends
        first, second = (model.sample(range(8), **{name: end}, **condition) for end in ends)
        assert not first.equal(second), name


def test_diffusion_with_every_solver_interval_and_guide(runs):
    run = runs.trained(*DIGITS, "loss.label_dropout=0.1", "sample.steps=4")
    settings = {
        "solver": ["heun", "euler", "dpm++"],
        "guidance": [1, 2],
        "guidance_interval": [None, (0.1, 5)],
    }
    model = posthoc.load(run)
    assert_counts(model, [model.task.main], settings)
    assert_offers(model, "solver steps sigma_min sigma_max rho contrast guidance guidance_interval")
    model = posthoc.load(run, guide_at=16).with_settings(guidance=2, churn=9, guidance_interval=(0, 5))
    assert_counts(model, [model.task.main, model.guide.task.main], {"solver": ["heun", "euler"]})


def test_masked_models_and_styles(runs):
    model = posthoc.load(runs.by_text())
    assert_counts(model, [model.task.main], {"steps": [1, 3], "guidance": [0, 1, 3]}, prompt="a 1")
    # Barely trained, these models hardly read their prompt.
    assert_offers(model, "steps temperature guidance", 1e5, prompt="a 1")
    model = posthoc.load(runs.style())
    settings = {"style_guidance": [0, 1, 3], "guidance": [None, 1, 3]}
    assert_counts(model, [model.task.base.main], settings, prompt="a 1")
    assert_offers(model, "steps temperature guidance style_guidance", 1e5, prompt="a 1")


def test_fine_tunes_with_every_scheduler(runs):
    model = posthoc.load(finetuned(runs, "text"))
    settings = {"scheduler": ["own", "ddim", "ddpm", "dpm++"], "guidance": [None, 1]}
    assert_counts(model, [model.task.main], settings, prompt="a cat")
    assert_offers(model, "scheduler steps guidance lora_scale", prompt="a cat")


@pytest.mark.parametrize(
    ("kind", "guidance", "offered"),
    [
        ("sd3", [None, 1], "steps guidance lora_scale"),
        ("flux", [None, 1], "steps guidance lora_scale"),
        ("schnell", [None], "steps lora_scale"),
    ],
)
def test_flow_pipelines_whose_distilled_guidance_costs_no_call(runs, kind, guidance, offered):
    model = posthoc.load(finetuned(runs, kind, *WIDE))
    assert model.calls == (4 if kind == "sd3" else 2)
    assert_counts(model, [model.task.main], {"guidance": guidance}, prompt="a cat")
    assert_offers(model, offered, prompt="a cat")


def test_a_range_is_of_integers_only_if_both_ends_are():
    assert Range(2, 8).integer
    assert not Range(2, 8.0).integer
    assert Range(2, 8, limits=(1, 64)).bounds == (1, 64)


@pytest.mark.parametrize("arguments", [(3, 2), (0, 1, True), (1, 4, False, (2, 8)), (1, float("nan"))])
def test_an_impossible_range_is_refused(arguments):
    with pytest.raises(posthoc.PosthocError, match="Range"):
        Range(*arguments)

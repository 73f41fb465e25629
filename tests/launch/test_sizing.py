"""A run sized to its folder and to --minutes. The clock is a made-up one, which each step moves on."""

import json
import signal

import pytest
import torch
from datafiles import encoded, speckled, write
from gan_runs import ADVERSARIAL_TOKENIZER, GAN
from PIL import Image
from ranks import run_ranks
from tiny import DIGITS, FLOW, LEARNED, PHOTOS, STUDENT, assert_same, checkpoint

import posthoc
from posthoc.launch import Launch
from posthoc.launch.sizing import Allowance
from posthoc.scoring.scorer import real_items
from posthoc.training.stepper import Stepper

SMALL = [
    "model.channels=4",
    "model.head_channels=4",
    "model.blocks=0",
    "preview.every=0",
    "sweep.enabled=false",
]
TIMED = ["digits", *SMALL, "train.batch=8", "train.precision=fp32", "snapshot.every=0", "checkpoint.every=0"]


def folder(path, count, side=8):
    write(
        path,
        {
            f"{number}.png": encoded(Image.fromarray(speckled(side, side, 3, seed=number)))
            for number in range(count)
        },
    )
    return f"data.path={path}"


def planned(recipe, *overrides, minutes=None):
    launch = Launch.read(recipe, overrides, minutes and Allowance(minutes, 0))
    data = launch._open_data()
    launch._size(data, torch.device("cpu"))
    return launch.config, data


class Clock:
    now = 0.0

    def cost(self, stepper, time):
        return 1.0


@pytest.fixture
def clock(monkeypatch):
    clock, step = Clock(), Stepper.step

    def timed_step(stepper, batch, time, fresh):
        step(stepper, batch, time, fresh)
        clock.now += clock.cost(stepper, time)

    monkeypatch.setattr(Stepper, "step", timed_step)
    for name in ("sizing.monotonic", "pace.monotonic", "rehearsal.perf_counter"):
        monkeypatch.setattr(f"posthoc.launch.{name}", lambda: clock.now)
    return clock


def train(out, recipe, *overrides, minutes=None):
    return Launch.read(str(recipe), overrides, minutes and Allowance(minutes, 0)).train(out)


@pytest.mark.parametrize(("count", "held_out", "samples"), [(9, 0, 8000), (20, 4, 8000), (100, 20, 12_000)])
def test_a_recipe_sizes_itself_to_the_folder_and_is_judged_by_unseen_pictures(
    tmp_path, count, held_out, samples
):
    config, data = planned("diffusion", folder(tmp_path, count))
    assert (len(data.held_out or ()), config.train.samples) == (held_out, samples)
    assert config.schedule.warmup <= samples / 10
    assert real_items(data) is (data.held_out if held_out else data.reference)


def test_the_plan_leaves_what_the_user_set():
    own = ["train.samples=600k", "optimizer.lr=0.01", "model.multipliers=[1,2,3]", "train.precision=fp32"]
    config, data = planned("diffusion", "data.path=digits", "data.resolution=28", "data.holdout=0", *own)
    assert (config.train.samples, config.optimizer.lr, config.train.precision) == (600_000, 0.01, "fp32")
    assert (config.model["multipliers"], config.model["channels"]) == ([1, 2, 3], 64)
    assert "fold" not in config.model and data.held_out is None


@pytest.mark.parametrize("change", ["model.architecture=dit", "model.architecture=ddpm++"])
def test_the_sizes_are_not_for_another_kind_of_network(change):
    config, _ = planned("diffusion", "data.path=digits", change)
    assert config.optimizer.name == "adam" and "augment" not in config.loss


def test_check_says_the_plan_in_four_lines(cli, tmp_path):
    arguments = ["train", "diffusion", folder(tmp_path, 100), "data.resolution=8", *SMALL]
    ready, length, held_out, time = cli(*arguments, "--check").ok().out.splitlines()
    assert "80 images of 8x8" in ready and "150 epochs" in length and "20 of 100" in held_out
    assert time.startswith("Time: about")
    assert "samples: 12000" in cli(*arguments, "--print-config").ok().out


def test_more_time_buys_a_larger_network_and_few_pictures_end_early(clock, tmp_path):
    clock.cost = lambda stepper, _: stepper.config.batch / 1000
    quick = ["data.resolution=8", "model.blocks=0", "sweep.enabled=false"]
    short, _ = planned("diffusion", "data.path=digits", *quick, minutes=1)
    longer, _ = planned("diffusion", "data.path=digits", *quick, minutes=6)
    few, _ = planned("diffusion", folder(tmp_path, 20), *quick, minutes=6)
    assert short.train.samples == pytest.approx(60_000, rel=0.02)
    assert short.model["channels"] == few.model["channels"] < longer.model["channels"]
    assert few.train.samples == 16 * 600


@pytest.mark.parametrize(
    ("schedule", "cost_from_step_10"),
    [("wsd", 2.0), ("wsd", 0.7), ("linear", 3.0)],
    ids=["slower", "quicker", "slower in its decay"],
)
def test_it_ends_on_time_when_the_speed_changes_and_its_config_repeats_it(
    clock, tmp_path, schedule, cost_from_step_10
):
    clock.cost = lambda _, time: 1.0 if time < 80 else cost_from_step_10
    train(tmp_path / "timed", *TIMED, f"schedule.kind={schedule}", "schedule.decay_start=null", minutes=1)
    assert clock.now == pytest.approx(60, rel=0.1)
    assert posthoc.Run(tmp_path / "timed").summary()["finished"]

    train(tmp_path / "again", tmp_path / "timed/config.yaml")
    assert_same(checkpoint(tmp_path / "again"), checkpoint(tmp_path / "timed"))


def test_a_timed_run_resumes_exactly_whatever_the_speed_is_then(clock, tmp_path, cli):
    def stop_halfway(_, time):
        if time == 64:
            signal.raise_signal(signal.SIGTERM)
        return 3.0

    clock.cost, out = stop_halfway, tmp_path / "run"
    arguments = ["diffusion", folder(tmp_path / "pictures", 12), "data.resolution=8", *SMALL]
    assert not train(out, *arguments, minutes=1).finished
    clock.cost = lambda *_: 50.0
    train(tmp_path / "unbroken", out / "config.yaml")

    cli("train", *arguments, "--minutes", 2, "--out", out).refused("--minutes 1", "train.samples")
    cli("train", *arguments, "optimizer.lr=0.5", "--out", out).refused("optimizer.lr was")
    cli("train", *arguments, "loss.augment=null", "--out", out).refused("loss.augment")
    assert train(out, *arguments, minutes=1).finished
    assert_same(checkpoint(out), checkpoint(tmp_path / "unbroken"))
    assert json.loads((out / "run.json").read_text())["minutes"] == 1


def test_a_new_run_takes_the_shape_of_the_weights_that_it_starts_from(runs, tmp_path):
    weights = runs.trained(*DIGITS)
    start = [f"networks.denoiser.weights={weights}", "train.samples=8", "train.batch=8", "optimizer.lr=0"]
    train(tmp_path, "diffusion", "data.path=digits", "data.resolution=8", *start, *SMALL[3:])
    ours, theirs = (posthoc.load(run).task.main.state_dict() for run in (tmp_path, weights))
    torch.testing.assert_close(ours, theirs, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["--minutes", "0"], "above 0"),
        (["--minutes", "nan"], "above 0"),
        (["--minutes", "1e-6"], "Give more minutes"),
        (["--minutes", "5", "train.samples=1k"], "Leave one out"),
    ],
)
def test_a_time_that_cannot_be_kept_is_refused(cli, tmp_path, arguments, phrase):
    cli("train", *TIMED, *arguments, "--out", tmp_path / "run").refused(phrase)
    assert not (tmp_path / "run").exists()


def without_length(arguments):
    lengths = ("train.samples=", "loss.pairs=", "schedule.decay_start=16")
    return [word for word in map(str, arguments) if not word.startswith(lengths)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["flow", "gan", "tokenizer", "student", "masked", "style", "enlarger"])
def test_every_kind_of_recipe_keeps_its_time(clock, runs, tmp_path, kind):
    arguments = {
        "flow": lambda: FLOW,
        "gan": lambda: GAN,
        "tokenizer": lambda: ADVERSARIAL_TOKENIZER,
        "student": lambda: [*STUDENT, "model.calls=2", f"model.teacher={runs.trained(*LEARNED)}"],
        "masked": runs.class_arguments,
        "style": runs.style_arguments,
        "enlarger": lambda: ["super-resolution", *PHOTOS[1:]],
    }[kind]()
    clock.now, clock.cost = 0.0, lambda *_: 3.0
    train(tmp_path / "timed", *without_length(arguments), minutes=1)
    assert clock.now == pytest.approx(60, rel=0.1)

    train(tmp_path / "again", tmp_path / "timed/config.yaml")
    assert_same(checkpoint(tmp_path / "again"), checkpoint(tmp_path / "timed"))


@pytest.mark.slow
def test_ranks_agree_on_a_plan(tmp_path):
    # Their clocks are real, so only the end of the run is checked, and not its time.
    recipe, *overrides = (
        *without_length(PHOTOS),
        "train.parallel=fsdp",
        "snapshot.every=0",
        "checkpoint.every=0",
    )
    call = f"posthoc.train({recipe!r}, {overrides!r}, minutes=0.3, out={str(tmp_path)!r})"
    run_ranks(2, "-c", f"import posthoc; {call}; posthoc.distributed.stop()")
    assert posthoc.Run(tmp_path).summary()["finished"]

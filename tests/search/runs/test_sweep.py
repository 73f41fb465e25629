import json
import shlex
import shutil

import pytest
import torch
from ranks import run_ranks
from tiny import DIGITS

import posthoc
from posthoc.ema.point import Point
from posthoc.ema.profiles import PLAIN
from posthoc.families.diffusion.task import Diffusion
from posthoc.metrics.standard import Loss
from posthoc.models.open import load, open_run
from posthoc.search.runs.sweep import RunSweep, sweep_run
from posthoc.search.space import Candidate
from posthoc.search.sweep import Workplace

pytestmark = pytest.mark.usefixtures("no_plots")


def swept(cli, run, *arguments):
    return json.loads(cli("sweep", run, *arguments, "--json").ok().out)


def scores(record):
    return {
        (row["label"], row["samples"]): row["score"]
        for rows in (*record["rounds"], record["final"])
        for row in rows
    }


@pytest.fixture
def drawn(monkeypatch):
    """Every seed that is sampled; a `limit` interrupts as Ctrl-C would."""
    sample = Diffusion.sample

    class Seeds(list):
        limit = float("inf")

    def counted(self, seeds, *rest):
        if len(seen) > seen.limit:
            raise KeyboardInterrupt
        seen.extend(seeds)
        return sample(self, seeds, *rest)

    seen = Seeds()
    monkeypatch.setattr(Diffusion, "sample", counted)
    return seen


def test_the_figures_shown_come_from_fresh_seeds_and_eval_gives_them_again(cli, run, drawn):
    record = swept(cli, run, "data.holdout=0")
    assert sum(seed >= 10**9 for seed in drawn) == record["spent"] <= 300
    roles = {role: row for row in record["final"] for role in row["roles"]}
    assert {"search", "plain", "tracked 0.05", "tracked 0.1"} <= roles.keys()
    assert all(row["gap"] >= 0 or row["tie"] or row["failed"] for row in record["final"])
    open_run(run).model(Point(PLAIN, 1536)).save(plain := run.parent / "plain")
    for row, model in ((record["winner"], run), (roles["plain"], plain)):
        flags = ["--ref", "digits", "--images", 41, "--ref-images", 300, "--json"]
        again = json.loads(cli("eval", model, *flags).ok().out)
        assert [again["mmd"], again["agreement"]] == pytest.approx([row["score"], row["agreement"]], rel=1e-4)


def pictures_in(folder):
    return [path.read_bytes() for path in sorted(folder.iterdir())]


@pytest.mark.parametrize("autoguidance", [False, True])
def test_what_is_fixed_stays_fixed_and_best_and_the_command_reproduce_it(
    cli, run, tmp_path, monkeypatch, autoguidance
):
    fixed = [
        "sweep.stds=0.2",
        "sweep.times=0.5",
        "sweep.guidance=1.5",
        "sample.steps=3",
        "sample.solver=euler",
    ]
    if autoguidance:  # A model that lacks the classifier-free kind has no other.
        record = json.loads((run / "run.json").read_text())
        record["blueprint"]["loss"]["label_dropout"] = 0
        (run / "run.json").write_text(json.dumps(record))
    fixed += [f"sweep.autoguidance={autoguidance}", "sweep.guide_times=192", "sweep.guide_stds=0.1"]
    record = swept(cli, run, *fixed, "--budget", 64, "sweep.final_images=8", "sweep.pictures=0")
    for row in (record["winner"], *record["rounds"][0]):
        assert (row["std"], row["at"], row["settings"]["guidance"]) == (0.2, 768, 1.5)
        assert not row["settings"].keys() & {"steps", "solver"} and 3 < row["calls"] <= 6

    monkeypatch.chdir(tmp_path)
    cli(*shlex.split(record["command"])[1:], "--seeds", "0-3").ok()
    same_length, shorter = (load(run, std=std).sample(range(4)) for std in (0.2, 0.05))
    shutil.rmtree(run / "snapshots")
    cli("sample", run, "--seeds", "0-3", "--out", "from-best").ok()
    assert pictures_in(tmp_path / "samples") == pictures_in(tmp_path / "from-best")
    best = load(run)
    assert (best.settings.steps, best.settings.solver, best.settings.guidance) == (3, "euler", 1.5)
    assert torch.equal(same_length, best.sample(range(4))) and not torch.equal(shorter, same_length)
    assert (best.guide and best.guide.origin) == ({"std": 0.1, "samples": 192} if autoguidance else None)


def test_calls_are_limited_truly_counted_and_any_point_of_the_curve_samples(cli, run, tmp_path):
    out = tmp_path / "sweeps/eight"
    sizes = ["--budget", 500, "sweep.final_images=100"]
    record = swept(cli, run, "--calls", 8, "--out", out, *sizes, "sweep.fit=false")
    assert not (run / "best").exists()
    tried = record["rounds"][0]
    assert max(row["calls"] for row in tried) == 8 and len({row["settings"]["solver"] for row in tried}) > 1
    assert len(record["curve"]) > 1 and record["curve"][-1] == record["winner"]
    (rival,) = (row for row in record["final"] if any("winner's cost" in role for role in row["roles"]))
    assert 0 <= record["winner"]["calls"] - rival["calls"] <= 1
    for row in record["curve"]:
        model, passes = load(out, calls=row["calls"]), []
        for network in {model.task.main, (model.guide or model).task.main}:
            network.register_forward_hook(lambda _, inputs, __, seen=passes: seen.append(len(inputs[0])))
        model.sample([0])
        assert sum(passes) == row["calls"]
        again = posthoc.evaluate(model, "digits", images=100, ref_images=300)
        assert again["mmd"] == pytest.approx(row["score"], rel=0.25)  # The sweep's real images lack 50.
    cli("sample", out, "--calls", 1, "--grid", tmp_path / "cheap.png").ok()
    cli("sample", run, "--calls", 1, "--grid", tmp_path / "none.png").refused("posthoc sweep")
    cli("sweep", run, "--calls", 1, "sample.steps=2").refused("at most 1 calls")


def test_each_batch_is_one_pass_and_the_memory_cap_changes_no_score(run, tmp_path):
    records, passes, made = [], [], []
    for memory in ("1GB", 0):
        opened = open_run(shutil.copytree(run, tmp_path / str(memory)), {"sweep.memory": memory})
        many, wanted = opened.snapshots.many, []
        opened.snapshots.many = lambda some, *rest, many=many, log=wanted, **named: (
            log.extend(some) or many(some, *rest, **named)
        )
        records.append(sweep_run(opened))
        passes.append(opened.snapshots.passes)
        made.append(wanted)
    # Weights that are summed in other company differ in the last bit.
    assert scores(records[0]) == pytest.approx(scores(records[1]), rel=1e-4)
    assert len(made[0]) == len(set(made[0])) and set(made[0]) == set(made[1])
    assert passes[0] <= 12 and passes[1] > 2 * passes[0]


def test_snapshots_that_fit_in_memory_are_read_once_and_still_checked(run):
    expected = open_run(run).weights(Point(0.15, 1536))
    damaged = sorted((run / "snapshots").iterdir())[-1]
    held, spoilt = open_run(run), open_run(run)
    held.keep_weights(2**30)
    damaged.write_bytes(damaged.read_bytes()[:-8] + bytes(8))
    spoilt.keep_weights(2**30)
    shutil.rmtree(run / "snapshots")
    assert all(
        torch.equal(tensor, expected[name]) for name, tensor in held.weights(Point(0.15, 1536)).items()
    )
    with pytest.raises(posthoc.PosthocError, match=damaged.name):
        spoilt.weights(Point(0.15, 1536))


def test_changed_snapshots_and_damaged_entries_are_scored_again(cli, run, drawn):
    small = ["--budget", 32, "sweep.pictures=0", "sweep.final_images=8"]
    first = scores(swept(cli, run, *small))
    for path in (run / "sweep-cache").iterdir():
        path.write_bytes(path.read_bytes()[:-64] + bytes([63] * 64))
    assert scores(swept(cli, run, *small)) == first
    drawn.clear()
    swept(cli, run, *small)
    assert drawn == list(range(8))  # Only the written winner.
    for path in sorted((run / "snapshots").iterdir())[4:8]:
        path.unlink()
    swept(cli, run, *small)
    assert len(drawn) > 2 * 8


def test_a_users_files_outlive_a_second_sweep(cli, run, tmp_path):
    (theirs := tmp_path / "elsewhere" / ("a" * 32)).mkdir(parents=True)
    (theirs / "thesis.txt").write_text("mine")
    (run / "sweep-cache").symlink_to(theirs.parent)
    (run / "report.html").write_text("my own report")
    small = ["--budget", 32, "sweep.pictures=0", "sweep.final_images=8"]
    swept(cli, run, *small)
    (run / "best/notes.txt").write_text("my notes")
    assert "set-aside" in cli("sweep", run, *small, "sweep.stds=0.2").ok().err
    kept = {
        path.read_text() for name in ("notes.txt", "report.html") for path in run.glob(f"set-aside/**/{name}")
    }
    assert kept == {"my notes", "my own report"} and (theirs / "thesis.txt").exists()


def test_an_interrupted_sweep_resumes_and_a_changed_sampler_does_not_reuse_it(cli, run, drawn):
    whole = swept(cli, run)
    total = len(drawn)
    shutil.rmtree(run / "sweep-cache")
    drawn.clear()
    drawn.limit = 150
    assert cli("sweep", run).code != 0
    drawn.limit = float("inf")
    assert scores(swept(cli, run)) == pytest.approx(scores(whole), rel=1e-4)
    assert len(drawn) == total

    drawn.clear()
    record = swept(cli, run, "sample.steps=1", "--budget", 32)
    assert len(drawn) > record["spent"]


def test_two_ranks_and_another_batch_give_the_same_sweep(cli, run, tmp_path):
    other = shutil.copytree(run, tmp_path / "other")
    small = ["--metric", "kid", "--budget", 130, "sweep.times=1", "sweep.stds=0.2", "sweep.pictures=1"]
    small += ["sweep.screen_images=0"]
    alone = swept(cli, run, *small)
    run_ranks(2, "-m", "posthoc", "sweep", other, *small, "sweep.batch=8")
    assert scores(json.loads((other / "sweep.json").read_text())) == pytest.approx(scores(alone), rel=1e-3)


def test_held_out_loss_alone_samples_only_the_pictures(cli, run, drawn):
    record = swept(cli, run, "--metric", "loss", "sweep.pictures=1", "sweep.picture_lengths=0")
    assert record["metric"]["title"] == "held-out loss"
    assert set(drawn) == {0}
    assert {row["at"] for row in record["rounds"][0]} == {768, 1536}
    assert record["winner"]["at"] == 1536


def test_any_metric_of_losses_leaves_the_sampler_out_of_the_search(run):
    class OwnLoss(Loss):
        name = "own-loss"

    axes = RunSweep(open_run(run), metric=OwnLoss()).space.axes
    assert [axis.name for axis in axes] == ["EMA length", "stopping point"]


def test_a_time_limit_sets_the_budget_and_the_tables_are_printed(cli, run):
    out = cli("sweep", run, "--minutes", 0.002, "--budget", "10M").ok().out
    assert json.loads((run / "sweep.json").read_text())["budget"] < 20_000
    assert "winner" in out and str(run / "report.html") in out


def test_a_separate_guide_is_searched(cli, run, tmp_path):
    load(run, at=192).save(tmp_path / "weak")
    record = swept(cli, run, f"sweep.guide={tmp_path / 'weak'}", "sweep.guidance=1,3")
    assert {row["settings"]["guidance"] for row in record["rounds"][0]} == {1, 3}
    sweep = RunSweep(open_run(run, [f"sweep.guide={tmp_path / 'weak'}"]))
    sweep.prepare(Workplace(None, None))
    guided = sweep.evaluator.model(Candidate(Point(0.1, 1536), (("guidance", 3.0),))).sample(range(4))
    expected = open_run(run).model(Point(0.1, 1536), load(tmp_path / "weak"), guidance=3)
    assert torch.equal(guided, expected.sample(range(4)))


def test_a_group_takes_its_own_length(run):
    opened = open_run(run, ["sweep.groups=true"])
    assert {"unet.enc", "unet.dec"} <= set(RunSweep(opened).space.groups)
    mixed = opened.model(Point(0.05, 1536, (("unet.enc", 0.2),))).task.main.state_dict()
    short, long = opened.snapshots.many([(0.05, 1536), (0.2, 1536)])
    for name, tensor in mixed.items():
        torch.testing.assert_close(tensor, (long if name.startswith("unet.enc.") else short)[name])


def test_a_run_that_started_from_weights_is_compared_with_them(cli, run, tiny, tmp_path):
    tuned = tmp_path / "tuned"
    cli("train", "digits", *tiny, f"networks.denoiser.weights={run}", "train.samples=64", "--out", tuned).ok()
    record = swept(cli, tuned, "--budget", 32, "data.holdout=0", "sweep.pictures=1")
    (base,) = (row for row in record["final"] if "base" in row["roles"])
    assert base["score"] == pytest.approx(
        posthoc.evaluate(run, "digits", images=41, ref_images=300)["mmd"], rel=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["sweep.budgte=5"], "sweep.budget"),
        (["--budget", "20"], "at least 32"),
        (["--features", "dino"], "Did you mean 'dinov2'"),
        (["sweep.stds=0.3"], "sweep.stds"),
        (["sweep.times=9k"], "outside the run"),
        (["sweep.options.step=[1,2]"], "Did you mean 'steps'"),
        (["sweep.groups=unet.encoder"], "Did you mean 'unet.enc'"),
        (["--metric", "loss", "data.holdout=0"], "data.holdout"),
        (["--metric", "loss", "sweep.guidance=2"], "cannot see guidance"),
    ],
)
def test_mistakes_are_refused_before_any_sampling(cli, run, drawn, arguments, phrase):
    cli("sweep", run, *arguments).refused(phrase)
    assert not drawn and not (run / "best").exists()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [("sweep.budget=20", "at least 32"), ("sweep.options.step=1", "'steps'"), ("sweep.times=9k", "outside")],
)
def test_a_sweep_that_cannot_run_is_found_before_training(cli, tiny, change, phrase):
    cli("train", "digits", *tiny, "sweep.enabled=true", change, "--check").refused(phrase)


def test_guidance_with_nothing_to_guide_by_is_an_error(cli, runs, tmp_path):
    runs.copy(tmp_path, *DIGITS)
    cli("sweep", tmp_path, "sweep.guidance=[1,2]", "sweep.autoguidance=false").refused("nothing to guide by")
    cli("eval", tmp_path, "--ref", "digits", "--guidance", 2).refused("something to guide by")


def test_an_edm2_run_is_swept_without_plain_weights(cli, edm2_fashion, tmp_path):
    for path in sorted(edm2_fashion.glob("snapshots/*.pkl"))[-4:]:
        shutil.copy(path, tmp_path)
    cli("sweep", tmp_path).refused("--ref")
    small = ["sample.steps=1", "sweep.final_images=10", "sweep.pictures=1", "sweep.reference_images=50"]
    record = swept(cli, tmp_path, "--ref", "digits", "--budget", 48, "--feature-size", 7, *small)
    assert "plain" not in [role for row in record["final"] for role in row["roles"]]
    assert load(tmp_path).origin["std"] == record["winner"]["std"]
    assert load(tmp_path, std=0.2).origin == {"std": 0.2, "samples": 65536}

"""Sweeps of checkpoints by the user's own function or program."""

import json
import re
import shlex
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import posthoc
from posthoc import PosthocError, PosthocWarning
from posthoc.storage.lock import sole_writer

pytestmark = pytest.mark.usefixtures("no_plots")
SIZE = 600


def noisy_run(folder, drift=lambda step: 0.0, noise=1.0, count=20, seed=0):
    """Weights that scatter around `drift`. The best weights are 0."""
    folder.mkdir(parents=True)
    generator = torch.Generator().manual_seed(seed)
    for step in range(1, count + 1):
        weights = drift(step) + noise * torch.randn(SIZE, generator=generator)
        torch.save({"model": {"w": weights}, "step": 100 * step}, folder / f"step-{100 * step}.pt")
    return folder


def states(folder):
    paths = sorted(folder.glob("step-*.pt"), key=lambda path: int(path.stem[5:]))
    return torch.stack([torch.load(path)["model"]["w"] for path in paths])


def best_window(folder):
    weights = states(folder)
    ends = range(1, len(weights) + 1)
    return min(weights[start:end].mean(0).square().mean() for end in ends for start in range(end))


def loss(weights, indices=slice(None)):
    return weights["w"][indices].square()


def winner_of(out):
    return torch.load(out / "best.pt")["model"]["w"]


def sweep(run, out, score=loss, **options):
    return posthoc.sweep_checkpoints(run, out, score=score, maximize=False, **options)


@pytest.mark.parametrize("drift", [lambda step: 3 / step, lambda step: (step - 4) / 3], ids=["late", "early"])
@pytest.mark.parametrize("examples", [None, SIZE])
def test_fifteen_passes_come_close_to_the_best_of_all_windows(tmp_path, drift, examples):
    run, seen = noisy_run(tmp_path / "run", drift), []

    def counted(weights, indices=range(SIZE)):
        seen.append(len(indices))
        return loss(weights, indices) if examples else loss(weights).mean()

    record = sweep(run, tmp_path / "out", counted, examples=examples)
    assert sum(seen) / SIZE == pytest.approx(record["passes"]) and record["passes"] <= (
        15 if examples else 16
    )
    assert winner_of(tmp_path / "out").square().mean() < 1.2 * best_window(run)
    shares = torch.tensor([row["weight"] for row in record["checkpoints"]])
    torch.testing.assert_close(winner_of(tmp_path / "out"), shares @ states(run))
    roles = {role for row in record["final"] for role in row["roles"]}
    assert roles == {"search", "last checkpoint", "best checkpoint", "mean of the last 5"}
    assert record["fresh"] == bool(examples)
    assert {path.name for path in (tmp_path / "out").iterdir()} - {".lock"} == {
        "best.pt",
        "sweep.json",
        "report.html",
    }


def test_a_third_of_a_functions_values_chooses_nothing(tmp_path):
    run = noisy_run(tmp_path / "run")
    record = sweep(run, tmp_path / "out")
    assert record["fresh"]
    assert record["winner"]["score"] == pytest.approx(
        winner_of(tmp_path / "out")[2::3].square().mean().item()
    )
    last = next(row for row in record["rounds"][0] if row["label"] == "step 2000")
    assert last["score"] == pytest.approx(states(run)[-1].view(-1, 3)[:, :2].square().mean().item())


def test_leaders_that_the_data_cannot_tell_apart_are_blended(tmp_path):
    run = noisy_run(tmp_path / "run", lambda step: 3 / step)
    record = sweep(run, tmp_path / "out", examples=SIZE)
    others = [row["score"] for row in record["rounds"][0] if not row["label"].startswith("blend")]
    assert record["winner"]["label"].startswith("blend") and record["rounds"][0][0]["score"] < min(others)
    assert sum(row["weight"] for row in record["checkpoints"]) == pytest.approx(1)


def test_a_run_that_drifts_away_is_tried_with_the_weights_of_a_decay(tmp_path):
    run = noisy_run(tmp_path / "run", lambda step: step / 5)
    record = sweep(run, tmp_path / "out", lambda weights: loss(weights).mean())
    (row,) = (row for row in record["rounds"][0] if "leaning early" in row["label"])
    first, last = (int(word) // 100 for word in re.findall(r"\d+", row["label"]))
    rates = 1 - torch.linspace(0, 1, last - first + 2).sqrt()
    weights = -rates.diff() @ states(run)[first - 1 : last]
    assert row["score"] == pytest.approx(weights.square().mean().item(), rel=1e-5)


def test_it_says_when_averaging_gained_nothing(tmp_path):
    record = sweep(noisy_run(tmp_path / "run", lambda step: 20 / step, noise=0.001), tmp_path / "out")
    assert "Averaging gained nothing" in record["notes"][0]
    assert not any(
        "gained nothing" in note for note in sweep(noisy_run(tmp_path / "b"), tmp_path / "c")["notes"]
    )


def test_a_diverged_end_loses(tmp_path):
    run = noisy_run(tmp_path / "run", lambda step: 0.0 if step < 17 else torch.nan)
    with pytest.warns(PosthocWarning, match="inf or NaN"):
        sweep(run, tmp_path / "out")
    assert winner_of(tmp_path / "out").square().mean() < 0.5


def test_the_distance_from_the_base_is_searched(tmp_path):
    save_file({"w": torch.full([SIZE], -3.0)}, base := tmp_path / "base.safetensors")
    run = noisy_run(tmp_path / "run", lambda step: 2.0, noise=0.01, count=3)
    record = sweep(run, tmp_path / "out", base=base, examples=SIZE)
    assert record["winner"]["strength"] == 0.6
    assert winner_of(tmp_path / "out").abs().max() < 0.05
    (row,) = (row for row in record["final"] if "base" in row["roles"])
    assert row["score"] == pytest.approx(9)


def test_runs_are_souped_on_request(tmp_path):
    offsets = {"a": 1.0, "b": -1.0, "poor": 9.0}
    runs = [noisy_run(tmp_path / "runs" / name, lambda _, x=x: x, 0.01, 3) for name, x in offsets.items()]
    with pytest.raises(PosthocError, match="--soup"):
        sweep(runs, tmp_path / "out")
    for paths in (runs, tmp_path / "runs"):
        record = sweep(paths, tmp_path / "out", soup=True)
        assert winner_of(tmp_path / "out").abs().max() < 0.05
        shares = [
            sum(row["weight"] for row in record["checkpoints"] if row["title"] == name) for name in offsets
        ]
        assert shares == pytest.approx([0.5, 0.5, 0])


def test_recomputed_statistics_reach_the_output(tmp_path):
    (run := tmp_path / "run").mkdir()
    model = torch.nn.Sequential(torch.nn.Linear(40, 30, bias=False), torch.nn.BatchNorm1d(30, affine=False))
    inputs, truth = torch.randn(200, 40) + 1, torch.randn(30, 40)
    targets = torch.nn.functional.batch_norm(inputs @ truth.T, None, None, training=True)

    def recompute(weights):
        model.load_state_dict(weights)
        torch.optim.swa_utils.update_bn([inputs], model)
        return model.state_dict()

    def errors(weights):
        model.load_state_dict(weights)
        return (model.eval()(inputs) - targets).square().mean(1)

    for step in range(1, 9):
        weights = model.state_dict() | {"0.weight": truth + torch.randn(30, 40)}
        save_file(recompute(weights), run / f"model-{step}.safetensors")
    assert "--recompute" in sweep(run, tmp_path / "out", errors)["notes"][0]
    sweep(run, tmp_path / "out", errors, recompute=recompute)
    best = load_file(tmp_path / "out" / "best.safetensors")
    torch.testing.assert_close(best["1.running_var"], (inputs @ best["0.weight"].T).var(0))


def test_a_stopped_sweep_resumes_and_keeps_the_earlier_results(tmp_path):
    run, out, calls = noisy_run(tmp_path / "run"), tmp_path / "out", []
    first = sweep(run, out)

    def stopping(weights):
        calls.append(1)
        if len(calls) == 6:
            raise KeyboardInterrupt
        return loss(weights)

    with pytest.raises(KeyboardInterrupt):
        sweep(run, out, stopping)
    assert json.loads((out / "sweep.json").read_text()) == first
    assert (
        sweep(run, out, stopping)["passes"] == first["passes"] == len(calls) - 2
    )  # One was stopped, and one is a check.
    with sole_writer(out), pytest.raises(PosthocError, match="another process"):
        sweep(run, out)


def test_the_python_sweep_gains_the_means_unless_it_is_given_lengths(tmp_path):
    run = noisy_run(tmp_path / "run", lambda step: (step - 3) / 2)
    result = posthoc.sweep(run, loss, maximize=False)
    assert result.score == pytest.approx(loss(result.weights).mean().item())
    assert result.score < 1.2 * best_window(run) and result.std is None and result.at <= 700
    assert posthoc.sweep(run, loss, maximize=False, stds=[0.1], times=[0.25]).std == 0.1
    assert posthoc.sweep(noisy_run(tmp_path / "b", float, 0.01), lambda weights: -loss(weights)).std is None


@pytest.mark.parametrize("count", [1, 2, 9])
def test_the_smallest_budgets_and_runs_work(tmp_path, count):
    run = noisy_run(tmp_path / "run", count=count)
    for budget in (2, 3, 5):
        assert posthoc.sweep(run, loss, maximize=False, budget=budget).record["spent"] <= budget


def test_snapshots_end_in_the_form_of_lightnings_checkpoint(tmp_path):
    model = torch.nn.ParameterDict({"w": torch.zeros(SIZE)})
    averager = posthoc.Averager(model)
    for step in range(1, 41):
        model["w"].data.normal_()
        averager.update(1)
        if step % 10 == 0:
            averager.save(tmp_path / "ema")
    with pytest.warns(PosthocWarning, match="plain state dict"):
        assert sweep(tmp_path / "ema", tmp_path / "flat")["best"] == "best.safetensors"
    (logged := tmp_path / "lightning_logs" / "version_0" / "checkpoints").mkdir(parents=True)
    saved = {"pytorch-lightning_version": "2.6", "global_step": 40, "hyper_parameters": {"size": SIZE}}
    torch.save(saved | {"state_dict": model.state_dict()}, logged / "epoch=0-step=40.ckpt")
    sweep(tmp_path / "ema", tmp_path / "out")
    best = torch.load(tmp_path / "out" / "best.ckpt")
    assert best["hyper_parameters"] == {"size": SIZE}
    assert torch.equal(best["state_dict"]["w"], load_file(tmp_path / "flat" / "best.safetensors")["w"])
    assert loss(best["state_dict"]).mean() < 0.1


def test_adapters_without_a_mean_compete_as_they_are(tmp_path):
    (run := tmp_path / "run").mkdir()
    for step in range(1, 7):
        factors = {f"lora_unet_a.oft_r{n}": torch.full((2, 2), step - 2.2) for n in (1, 2)}
        save_file(factors, run / f"style-step{step:08d}.safetensors")
    record = sweep(run, tmp_path / "out", lambda weights: weights["lora_unet_a.oft_r1"].abs().sum())
    assert record["winner"]["label"] == "step 2" and "Only single checkpoints" in record["notes"][0]


PROGRAM = """
import json, struct, sys
assert sys.argv[1:-1] == ["$HOME; *"], sys.argv
data = open(sys.argv[-1], "rb").read()
print("loading 7 files")
print(abs(struct.unpack("f", data[-4:])[0] - 2.5))
"""


@pytest.fixture
def numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "own_scores", raising=False)
    (tmp_path / "run").mkdir()
    for step in range(1, 5):
        save_file({"w": torch.tensor([step**1.1])}, tmp_path / "run" / f"model-{step}.safetensors")
    (tmp_path / "my score.py").write_text(PROGRAM)
    (tmp_path / "own_scores.py").write_text("def top(w):\n    return w['w']\ndef same(w):\n    return 1\n")


def test_a_program_gets_the_path_as_one_argument_and_no_shell(cli, numbers, tmp_path):
    command = f"{shlex.quote(sys.executable)} -IS 'my score.py' '$HOME; *' {{}}"
    out = cli("sweep", "run", "--out", "it's $(out)", "--command", command, "--minimize").ok().out
    assert load_file(tmp_path / "it's $(out)" / "best.safetensors")["w"].item() == pytest.approx(2.5, abs=0.3)
    assert "best.safetensors" in out and "optimistic" in out
    found = cli("sweep", "run", "--out", "b", "--score", "own_scores.py:top", "--maximize", "--json").ok()
    assert json.loads(found.out)["winner"]["score"] >= 4**1.1 - 1e-6


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("", "one way to score"),
        ("--score own_scores.py:top", "--minimize or --maximize"),
        ("--score own_scores.py:top --minimize --maximize", "not both"),
        ("--score own_scores.py:same --minimize", "every candidate scored 1"),
        ("--text own_scores.py --minimize", "--score or --command, not with --text"),
        ("--text own_scores.py", "not a transformers model"),
        ("--text own_scores.py --calls 4", "--calls is for"),
        ("--text own_scores.py sweep.budget=4", "changes a run's config"),
        ("--data run", "--base"),
        ("--minimize --command true", "needs {}"),
        ("--minimize --command 'cat {} | tail'", "no shell"),
        ("--minimize --command 'false {}'", "status 1"),
        ("--minimize --command 'echo {}'", "not a number"),
        ("--minimize --command './absent {}'", "cannot run"),
    ],
)
def test_mistakes_are_named(cli, numbers, words, phrase):
    cli("sweep", "run", "--out", "out", *shlex.split(words)).refused(phrase)


def test_a_run_takes_no_flag_of_checkpoints_and_a_users_best_stays(cli, numbers, tmp_path):
    (tmp_path / "ours").mkdir()
    (tmp_path / "ours" / "run.json").write_text("{}")
    cli("sweep", "ours", "--text", "a.txt").refused("--text is for other trainers'")
    cli("sweep", "run").refused("--out DIR")
    save_file({"other": torch.zeros(2)}, theirs := tmp_path / "run" / "best.safetensors")
    before = theirs.read_bytes()
    score = ["--score", "own_scores.py:top", "--maximize", "--inprefix", "model"]
    cli("sweep", "run", "--out", "run", *score).refused("Choose another --out")
    assert theirs.read_bytes() == before

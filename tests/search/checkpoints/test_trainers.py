"""A sweep beside the trainer: its own choices and figures, and the files that it still writes and deletes."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import posthoc
from posthoc import PosthocError
from posthoc.search.store import RowStore

pytestmark = [
    pytest.mark.usefixtures("no_plots"),
    pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning"),
]
SIZE = 60


def save(path, step, value, **more):
    noise = 0.01 * torch.randn(SIZE, generator=torch.Generator().manual_seed(step))
    path.parent.mkdir(exist_ok=True)
    torch.save({"model": {"w": value + noise}, "step": step, **more}, draft := path.with_name("draft"))
    draft.replace(path)


def numbered(folder, count=6):
    for step in range(1, count + 1):
        save(folder / f"step{step}00.pt", 100 * step, float(step))
    return folder


def trainer_folder(folder, losses, rate=lambda step: 1e-3):
    """As transformers' Trainer leaves it. Checkpoint n has weights of about n."""
    log = []
    for step, loss in enumerate(losses, 1):
        (checkpoint := folder / f"checkpoint-{step}").mkdir(parents=True)
        noise = 0.01 * torch.randn(SIZE, generator=torch.Generator().manual_seed(step))
        save_file({"w": step + noise}, checkpoint / "model.safetensors")
        log += [{"step": step, "loss": 1.0, "learning_rate": rate(step)}, {"step": step, "eval_loss": loss}]
        (checkpoint / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": log}))
    return folder


def sweep(run, score, **options):
    return posthoc.sweep_checkpoints(run, run.with_name("out"), score=score, maximize=False, **options)


def near(target):
    return lambda weights: (weights["w"] - target).square() + 1


def test_the_headline_is_the_paired_gain_over_the_trainers_best(tmp_path):
    run = trainer_folder(tmp_path / "run", [9, 5, 2, 3, 5, 9])
    record = sweep(run, near(3.5))
    theirs, ours = (
        load_file(path / "model.safetensors") for path in (run / "checkpoint-3", tmp_path / "out/best")
    )
    gains = (near(3.5)(theirs) - near(3.5)(ours))[2::3].double()
    assert record["gain"]["over"] == "the trainer's best" and not record["warning"]
    assert record["gain"]["value"] == pytest.approx(gains.mean().item())
    assert record["gain"]["margin"] == pytest.approx(2.093 * gains.std().item() / 20**0.5, rel=0.01)


def test_a_ranking_against_the_trainers_is_said_first(cli, tmp_path):
    run = trainer_folder(tmp_path / "run", [9, 8, 7, 6, 5, 4])
    (tmp_path / "wrong_way.py").write_text("def loss(weights):\n    return (weights['w'] - 6).square()\n")
    score = ["--score", f"{tmp_path / 'wrong_way.py'}:loss", "--maximize"]
    result = cli("sweep", run, "--out", tmp_path / "out", *score).ok()
    assert result.out.strip().startswith(
        "This ranking contradicts the trainer's. Its eval_loss is best at step 6"
    )
    assert result.err.startswith("The sweep of 6 checkpoints takes up to 15 passes")
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("contradicts") < page.index("The winner gains") and "posthoc sweep " in page


@pytest.mark.parametrize(
    ("rate", "phrase"), [(lambda step: 6 - step, "had decayed"), (lambda step: 1, "had not fallen")]
)
def test_without_a_gain_the_single_checkpoint_is_delivered_and_the_logged_rate_gives_the_reason(
    tmp_path, rate, phrase
):
    run = trainer_folder(tmp_path / "run", [9, 8, 7, 6, 5, 4], rate)
    record = sweep(run, lambda weights: 10_000 + (weights["w"] - 5.6).square().mean())
    assert "Averaging gained nothing" in record["notes"][0] and phrase in record["notes"][0]
    best, last = (
        load_file(path / "model.safetensors") for path in (tmp_path / "out/best", run / "checkpoint-6")
    )
    assert torch.equal(best["w"], last["w"])


def test_a_model_without_a_step_is_a_baseline_and_can_win(tmp_path):
    run = numbered(tmp_path / "run")
    torch.save({"model": {"w": torch.full([SIZE], -4.0)}}, run / "best.pt")
    record = sweep(run, near(-4))
    assert record["winner"]["label"] == "best.pt" and record["gain"]["value"] == 0
    assert torch.load(tmp_path / "out/best.pt")["model"]["w"].eq(-4).all()


def test_the_trainers_ema_is_a_baseline_and_can_win(tmp_path):
    for step in range(1, 5):
        states = {
            "state_dict": {"w": torch.full([SIZE], 1.0 * step)},
            "state_dict_ema": {"w": -torch.ones(SIZE)},
        }
        (tmp_path / "run").mkdir(exist_ok=True)
        torch.save(
            states | {"epoch": step, "arch": "x", "version": 2}, tmp_path / f"run/checkpoint-{step}.pth.tar"
        )
    record = sweep(tmp_path / "run", near(-1))
    assert record["gain"]["over"] == "the trainer's EMA" and record["winner"]["score"] == 1
    assert torch.load(tmp_path / "out" / record["best"])["state_dict"]["w"].eq(-1).all()


@pytest.mark.parametrize("call", [1, 6, 12])
@pytest.mark.parametrize("way", ["checkpoints", "python", "lengths"])
def test_what_the_trainer_overwrites_or_deletes_meanwhile_is_never_delivered(tmp_path, call, way):
    run, calls = numbered(tmp_path / "run", 5), []
    save(run / "last.pt", 600, 6.0)
    (run / "step700.pt").write_bytes((run / "last.pt").read_bytes()[:300])

    def score(weights):
        calls.append(1)
        if len(calls) == call:
            save(run / "last.pt", 800, -50.0)
            (run / "step100.pt").unlink()
        return near(5.7)(weights).mean()

    if way == "checkpoints":
        record, weights = sweep(run, score), torch.load(tmp_path / "out/best.pt")["model"]
    else:
        result = posthoc.sweep(
            run, score, maximize=False, stds=[0.02, 0.05, 0.1, 0.2] if way == "lengths" else None
        )
        record, weights = result.record, result.weights
    assert len(calls) >= call
    assert (
        record["winner"]["score"] == pytest.approx(near(5.7)(weights).mean().item())
        and weights["w"].mean() > 4
    )
    assert all(name in " ".join(record["notes"]) for name in ("step700.pt", "last.pt", "step100.pt"))


def test_checkpoints_with_equal_stamps_have_their_own_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("posthoc.ema.snapshots.stamp", lambda path: "the same")
    assert sweep(numbered(tmp_path / "run"), near(2))["winner"]["score"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("inside", [".", "swept"])
@pytest.mark.parametrize(
    "make", [numbered, lambda run: trainer_folder(run, [5, 4, 3, 2])], ids=["files", "folders"]
)
def test_a_result_in_the_trainers_folder_is_never_an_input(tmp_path, make, inside):
    run = make(tmp_path / "run")
    records = [
        posthoc.sweep_checkpoints(run, run / inside, score=near(2.5), maximize=False) for _ in range(3)
    ]
    assert records[0]["final"] == records[2]["final"] and records[0]["notes"] == records[2]["notes"]


def test_it_stops_when_no_checkpoint_is_left(tmp_path):
    run = numbered(tmp_path / "run")
    with pytest.raises(PosthocError, match=r"every checkpoint .* was deleted"):
        sweep(run, lambda weights: shutil.rmtree(run) or 1.0)


def test_compact_deletes_nothing_under_a_sweep(cli, tmp_path):
    run, results = numbered(tmp_path / "run"), []

    def score(weights):
        results.append(results or cli("compact", run, "--keep", 2, "--delete"))
        return near(3)(weights)

    sweep(run, score)
    results[0].refused("a sweep")
    assert len(list(run.iterdir())) == 6


def test_a_score_that_differs_from_call_to_call_is_named_and_delivers(tmp_path):
    noise = torch.Generator().manual_seed(0)
    record = sweep(
        numbered(tmp_path / "run"), lambda w: near(3)(w).mean() + 0.1 * torch.rand((), generator=noise)
    )
    assert any("differs from call to call" in note for note in record["notes"])


def test_a_failed_score_is_tried_again_once_it_is_mended(tmp_path):
    run, target = numbered(tmp_path / "run"), [torch.nan]

    def score(weights):
        return near(target[0])(weights).mean()

    with pytest.raises(PosthocError, match="no candidate has a finite score"):
        sweep(run, score)
    target[0] = 2.0
    assert sweep(run, score)["winner"]["score"] == pytest.approx(1, abs=0.01)


def test_on_windows_a_candidate_that_is_still_mapped_stops_nothing(tmp_path, monkeypatch):
    """There a mapped file can be neither deleted nor replaced, and links need a privilege."""
    run, mapped, unlink = trainer_folder(tmp_path / "run", [3, 2, 1, 2]), [], os.unlink

    def refusing_unlink(name, *, dir_fd=None):
        if os.stat(name, dir_fd=dir_fd).st_ino in mapped:
            raise PermissionError(13, "The process cannot access the file")
        unlink(name, dir_fd=dir_fd)

    def score(path):
        mapped[:] = [Path(path, "model.safetensors").stat().st_ino]
        return near(2.5)(load_file(Path(path, "model.safetensors")))

    monkeypatch.setattr(os, "unlink", refusing_unlink)
    monkeypatch.delattr(os, "symlink")
    assert sweep(run, score, takes="path")["winner"]["score"] == pytest.approx(1, abs=0.01)
    assert not list((tmp_path / "out").glob(".partial-*"))


@pytest.mark.slow
@pytest.mark.parametrize("deleted", [1, 4])
def test_a_language_model_is_delivered_whole_after_a_checkpoint_was_deleted(tmp_path, monkeypatch, deleted):
    import language_models as tiny

    model, write = tiny.llama(), RowStore._write
    run = tiny.wander(model, tmp_path / "run", tiny.tokenizer(), steps=4)
    text = tiny.write_lines(tmp_path / "valid.jsonl", [{"text": f"{q} {a}"} for q, a in tiny.pairs(15)])
    gone = run / f"checkpoint-{deleted}"
    monkeypatch.setattr(RowStore, "_write", lambda *row: shutil.rmtree(gone, True) or write(*row))
    record = posthoc.sweep_checkpoints(run, tmp_path / "out", text=text)
    assert [item["name"] for item in record["left_out"]] == [gone.name]
    assert (
        type(model).from_pretrained(tmp_path / "out/best") and (tmp_path / "out/best/tokenizer.json").exists()
    )

"""What `reconstruct` and `compact` may write, replace and delete."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from snapshotfiles import read_only, record_run, small_model, write_edm2

from posthoc import PosthocError, PosthocWarning, reconstruct
from posthoc.ema.checkpoint import Figure
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.compaction import compact
from posthoc.ema.readers import reading_from
from posthoc.ema.reconstruction import reconstruct_each
from posthoc.ema.writing import is_intact, output_suffix, write_average
from posthoc.storage.lock import sole_writer

STEPS = range(100, 900, 100)


def write_folders(folder, steps=STEPS, value=float):
    for step in steps:
        (folder / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
        (folder / f"checkpoint-{step}/config.json").write_text("{}")
        state = {"w": torch.full((3,), value(step)), "count": torch.tensor(step)}
        save_file(state, folder / f"checkpoint-{step}/model.safetensors")
    return folder


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def folders(tmp_path):
    return write_folders(tmp_path / "in")


@pytest.fixture
def command(cli, tmp_path):
    return lambda *more: cli("reconstruct", "--indir", tmp_path / "in", "--outdir", tmp_path / "out", *more)


def test_last_is_the_even_mean_however_the_checkpoints_are_spaced(tmp_path, command):
    folder = write_folders(tmp_path / "in", [10, 100, 700, 1000])
    assert "100 700 1000" in command("--last", 3).ok().out
    result = load_file(tmp_path / "out/phema-0001000-last3/model.safetensors")
    assert (result["w"][0].item(), result["count"].item()) == (600, 1000)
    assert reconstruct(folder, last=2, at=500)["w"][0] == 55
    command("--last", 5).refused("holds 4 plain checkpoints")
    command("--best", 2).refused("no validation figure")
    command("--last", 2, "--maximize").refused("only to --best")


def test_best_follows_the_figures_direction_and_names_those_without_one(folders):
    snapshots = SnapshotSet.open(folders)
    for snapshot, value in zip(snapshots.snapshots, (9, 1, 5, 2, 2, 8, 7), strict=False):
        snapshot.figure = Figure("score", value, None)
    with pytest.raises(PosthocError, match="whether a higher 'score' is better"):
        reconstruct(snapshots, best=2)
    with pytest.warns(PosthocWarning, match="checkpoint-800"):
        assert reconstruct(snapshots, best=2, maximize=False)["w"][0] == (200 + 500) / 2
    assert reconstruct(snapshots, best=2, maximize=True, at=700)["w"][0] == (100 + 600) / 2


def test_a_mixture_is_written_in_the_inputs_form_with_replaced_tensors(tmp_path, folders):
    snapshots = SnapshotSet.open(folders)
    assert output_suffix(snapshots) == ""
    write_average(snapshots, {200: 0.25, 600: 0.75}, tmp_path / "best")
    assert load_file(tmp_path / "best/model.safetensors")["w"][0] == 500
    assert (tmp_path / "best/config.json").read_text() == "{}"
    with pytest.raises(PosthocError, match="holds other files"):
        write_average(snapshots, 0.1, write_folders(tmp_path / "mine"))

    model = small_model()
    (tmp_path / "files").mkdir()
    for step in (1, 2):
        torch.nn.init.constant_(model[0].bias, step)
        torch.save({"model": model.state_dict(), "step": step}, tmp_path / f"files/step-{step}.pt")
    snapshots, given = SnapshotSet.open(tmp_path / "files"), {"1.running_mean": torch.arange(40.0).double()}
    write_average(
        snapshots, {1: 0.5, 2: 0.5}, tmp_path / f"best{output_suffix(snapshots)}", replacements=given
    )
    model.load_state_dict(torch.load(tmp_path / "best.pt")["model"])
    assert model[0].bias[0] == 1.5 and model[1].running_mean.tolist() == list(range(40))
    for wrong, problem in (({"1.mean": torch.ones(40)}, "no tensor"), ({"0.bias": torch.ones(4)}, "shape")):
        with pytest.raises(PosthocError, match=problem):
            write_average(snapshots, None, tmp_path / "best.pt", replacements=wrong)


def test_only_our_own_outputs_are_replaced(tmp_path, folders, command):
    output = tmp_path / "out/phema-0000800-last2"
    output.mkdir(parents=True)
    (output / "notes.txt").write_text("mine")
    command("--last", 2).refused("holds other files")
    (output / "notes.txt").unlink()
    command("--last", 2).ok()
    assert "Replaced the earlier" in command("--last", 2).ok().err
    (output / "notes.txt").write_text("mine")
    assert "moved to" in command("--last", 2).ok().err
    assert [path.read_text() for path in tmp_path.rglob("notes.txt")] == ["mine"]
    command("--last", 2, "--outdir", folders / "checkpoint-800/out").refused("lies inside the input")
    assert names(folders / "checkpoint-800") == ["config.json", "model.safetensors"]


def test_two_times_in_one_thousand_get_two_files(tmp_path, command):
    record_run(tmp_path / "in", steps=4, every=1)
    for _ in range(2):
        for at in (2048, 2000):
            (made,) = json.loads(command("--outstd", 0.1, "--at", at, "--json").ok().out)["outputs"]
            torch.testing.assert_close(load_file(made["path"]), reconstruct(tmp_path / "in", 0.1, at=at))
    assert len(names(tmp_path / "out")) == 2


def test_skip_keeps_only_what_the_same_request_made_from_the_same_files(tmp_path, folders):
    def skipped(source, **more):
        (result,) = reconstruct_each(source, last=2, outdir=tmp_path / "out", skip=True, **more)
        return result.skipped

    assert [skipped(folders), skipped(folders)] == [False, True]
    (folders / "checkpoint-800/config.json").write_text('{"a": 1}')
    assert not skipped(folders)
    assert not skipped(folders, dtype="float16")
    assert not skipped(write_folders(tmp_path / "other", value=lambda step: -1.0), dtype="float16")
    assert load_file(tmp_path / "out/phema-0000800-last2/model.safetensors")["w"][0] == -1


def test_the_advice_for_three_checkpoints_lowers_the_error(tmp_path):
    snapshots = SnapshotSet.open(write_folders(tmp_path, [1800, 1900, 2000]))
    with pytest.warns(PosthocWarning, match=r"--last 3") as caught:
        reconstruct(snapshots, 0.1)
    advised = float(str(caught[0].message).split("For std ")[1].split()[0])
    assert snapshots.predicted_error(advised) < 0.8 * snapshots.predicted_error(0.1)


def test_one_length_from_pickles_does_not_import_torch(tmp_path):
    for kimg in (1024, 2048):
        write_edm2(tmp_path / f"in/network-snapshot-{kimg:07d}-0.050.pkl", kimg / 1024)
    arguments = ["reconstruct", "--indir", tmp_path / "in", "--outdir", tmp_path / "out", "--outstd", "0.06"]
    command = [sys.executable, "-X", "importtime", "-m", "posthoc", *arguments]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "numpy" in imported and "torch" not in imported


def test_compact_deletes_nothing_while_a_kept_checkpoint_is_not_finite(tmp_path, cli):
    write_folders(tmp_path, value=lambda step: float(step) if step < 700 else torch.nan)
    cli("compact", tmp_path, "--keep", 3, "--delete").refused("inf or NaN")
    assert len(names(tmp_path)) == 8
    report = json.loads(cli("compact", tmp_path, "--keep", 3, "--delete", "--skip-bad", "--json").ok().out)
    assert names(tmp_path) == [*report["kept"], "checkpoint-700", "checkpoint-800"]
    assert len(report["kept"]) == 3 and report["kept"][-1] == "checkpoint-600"


def test_compact_spares_the_best_and_what_is_linked_to_and_lists_the_rest(tmp_path, cli):
    for step in STEPS:
        state = {"state_dict": {"w": torch.ones(2)}, "global_step": step, "pytorch-lightning_version": "2.6"}
        torch.save(state, tmp_path / ("best.ckpt" if step == 100 else f"epoch=0-step={step}.ckpt"))
    (tmp_path / "favourite").symlink_to("epoch=0-step=200.ckpt")
    before, printed = names(tmp_path), cli("compact", tmp_path, "--keep", 1, "--delete").ok().out
    assert names(tmp_path) == ["best.ckpt", "epoch=0-step=200.ckpt", "epoch=0-step=800.ckpt", "favourite"]
    assert printed.split("Deleted 5 snapshots:")[1].split() == sorted(set(before) - set(names(tmp_path)))


def test_compact_is_refused_by_read_only_folders_and_by_a_runs_lock(tmp_path, cli):
    record_run(tmp_path / "snapshots", steps=6, every=1)
    (tmp_path / "run.json").write_text("{}")
    with read_only(tmp_path / "snapshots"):
        cli("compact", tmp_path / "snapshots", "--keep", 2, "--delete").refused("could not delete", "nothing")
    with sole_writer(tmp_path):
        cli("compact", tmp_path / "snapshots", "--keep", 2, "--delete").refused("another process")
    assert len(names(tmp_path / "snapshots")) == 12


def test_compact_can_be_repeated_but_never_replaces_other_copies(tmp_path, folders):
    assert compact(folders, 3, out=tmp_path / "kept") == compact(folders, 3, out=tmp_path / "kept")
    with pytest.raises(PosthocError, match="not an empty folder"):
        compact(folders, 2, out=tmp_path / "kept", delete=True)
    assert (len(names(tmp_path / "kept")), len(names(folders))) == (3, 8)


@pytest.mark.parametrize("name", ["step-{}.safetensors", "step-{}.pt", "checkpoint-{}/model.safetensors"])
def test_skip_makes_again_an_output_that_was_damaged_in_place(tmp_path, name):
    for step in (100, 200):
        (path := tmp_path / "in" / name.format(step)).parent.mkdir(parents=True, exist_ok=True)
        state = {"long": torch.randn(70_000), "short": torch.randn(3), "count": torch.tensor(step)}
        (torch.save if path.suffix == ".pt" else save_file)(state, path)

    def skipped():
        (result,) = reconstruct_each(tmp_path / "in", last=2, outdir=tmp_path / "out", skip=True)
        return result.skipped

    assert [skipped(), skipped()] == [False, True]
    (output,) = (tmp_path / "out").rglob(f"*{path.suffix}")
    sound = output.read_bytes()
    output.write_bytes(sound[:100_000] + bytes(8) + sound[100_008:])
    assert [skipped(), skipped()] == [False, True]
    assert output.read_bytes()[100_000:100_008] == sound[100_000:100_008]


@pytest.mark.parametrize("first_bad", [100, 400, 800])
def test_the_last_checkpoints_of_a_diverged_run_are_refused_and_the_advice_works(
    tmp_path, command, first_bad
):
    write_folders(tmp_path / "in", value=lambda step: float(step) if step < first_bad else torch.nan)
    for count in (1, 3):
        command("--last", count).refused("inf or NaN", "--skip-bad")
    assert not list(tmp_path.glob("out/*"))
    if first_bad == 100:
        assert command("--last", 1, "--skip-bad").code
        return
    command("--last", 3, "--skip-bad").ok()
    (output,) = (tmp_path / "out").iterdir()
    assert load_file(output / "model.safetensors")["w"][0] == first_bad - 200


def test_a_nan_that_is_a_constant_of_the_model_stays(tmp_path):
    for step in (1, 2):
        state = {"w": torch.full((9,), float(step)), "unset": torch.tensor(torch.nan)}
        save_file(state, tmp_path / f"step-{step}.safetensors")
    assert reconstruct(tmp_path, last=2)["unset"].isnan()


RECOMPUTE = """
import torch
def fresh(weights):
    model = torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.BatchNorm1d(40), torch.nn.Linear(40, 8))
    model.load_state_dict(weights)
    torch.optim.swa_utils.update_bn([torch.eye(24)], model)
    return model.state_dict()
"""


def test_batchnorm_is_recomputed_or_called_stale(tmp_path, command):
    (tmp_path / "in").mkdir()
    for step in (1, 2):
        (model := small_model())(torch.randn(5, 24))
        save_file(model.state_dict(), tmp_path / f"in/step-{step}.safetensors")
    assert "--recompute" not in command("--last", 1).ok().err
    assert "stale" in command("--last", 2).ok().err
    (tmp_path / "statistics_of_mine.py").write_text(RECOMPUTE)
    flags = ("--last", 2, "--skip", "--recompute", f"{tmp_path}/statistics_of_mine.py:fresh")
    assert "stale" not in command(*flags).ok().err
    output = tmp_path / "out/phema-0000002-last2.safetensors"
    model.load_state_dict(load_file(output))
    torch.testing.assert_close(model[1].running_var, model[0](torch.eye(24)).var(0))
    assert is_intact(output)
    with pytest.raises(PosthocError, match="should return the model's state dict"):
        reconstruct(tmp_path / "in", last=2, recompute=lambda weights: None)


def test_compact_deletes_nothing_that_is_in_use(folders, cli):
    with reading_from([folders]), reading_from([folders]):
        cli("compact", folders, "--keep", 2, "--delete").refused("a sweep")
        cli("compact", folders, "--keep", 2).ok()
        assert len(names(folders)) == 8
    cli("compact", folders, "--keep", 2, "--delete").ok()
    assert len(names(folders)) == 2

import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from ranks import run_ranks
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from snapshotfiles import drift, error, power_average, record_run, running_average
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from posthoc import Averager, PosthocError, PosthocWarning, reconstruct
from posthoc.cli.snapshot_options import parse_list
from posthoc.ema.collection import SnapshotSet
from posthoc.ema.reconstruction import reconstruct_each


@pytest.fixture
def run(tmp_path):
    record_run(tmp_path / "in", steps=16, every=2)
    return tmp_path / "in"


@pytest.fixture
def command(cli, tmp_path):
    return lambda *more: cli("reconstruct", "--indir", tmp_path / "in", "--outdir", tmp_path / "out", *more)


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("long")
    return folder, record_run(folder, nn.Linear(50, 40), steps=1024, every=32, dtype="float16")[1]


@pytest.mark.parametrize(("std", "step"), [(0.075, 1024), (0.02, 1024), (0.25, 512), (0.15, 1000)])
def test_a_reconstruction_matches_the_tracked_average_as_predicted(long_run, std, step):
    folder, history = long_run
    result = reconstruct(folder, std, at=step * 1024)
    measured = error(result, power_average(history[:step], std), history[step - 1])
    assert measured < (0.003 if std == 0.075 else 0.1)
    assert 0.5 < SnapshotSet.open(folder).predicted_error(std, step * 1024) / measured < 2


def test_exponential_and_uniform_targets(long_run):
    folder, history = long_run
    classic = running_average(history, lambda step: 0.99)
    assert error(reconstruct(folder, decay=0.99), classic, history[-1]) < 0.01
    warm = running_average(history, lambda step: 0.5 ** (1 / min(80, 0.09 * step)))
    assert error(reconstruct(folder, half_life=80 * 1024, warmup=0.09), warm, history[-1]) < 0.01
    mean = {name: sum(weights[name] for weights in history[-300:]) / 300 for name in history[0]}
    assert error(reconstruct(folder, window=300 * 1024), mean, history[-1]) < 0.02


def test_exponential_snapshots_give_a_power_average(tmp_path):
    model, history = nn.Linear(30, 30), []
    ema = Averager(model, stds=(), decays=[0.9, 0.97], warmup=0.2)
    for step in range(1, 401):
        drift(model)
        ema.update(2)
        history.append({name: weight.double() for name, weight in model.state_dict().items()})
        if step % 25 == 0:
            ema.save(tmp_path)
    assert error(reconstruct(tmp_path, 0.08), power_average(history, 0.08), history[-1]) < 0.02


def test_the_ridge_is_measured_so_a_bfloat16_fine_tune_is_predicted_well(tmp_path):
    model = nn.Linear(60, 60)
    model.weight.data.mul_(100)
    _, history = record_run(tmp_path, model, steps=256, every=16, dtype="bfloat16")
    measured = error(reconstruct(tmp_path, 0.02), power_average(history, 0.02), history[-1])
    assert 0.6 < SnapshotSet.open(tmp_path).predicted_error(0.02) / measured < 1.6


@pytest.mark.parametrize("threads", [1, 3])
def test_blocks_mixed_types_and_threads_give_the_float64_sum(tmp_path, threads):
    shapes = {"big": (3, 190_000), "scalar": (), "empty": (0, 2), "a": (40_000,), "b": (30_000,)}
    model = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    ema = Averager(model)
    for dtype in ("float16", "float32", "bfloat16", "float16"):
        for _ in range(9):
            drift(model, 0.3)
            ema.update(1)
        ema.save(tmp_path, dtype=dtype)
    snapshots, shares = SnapshotSet.open(tmp_path), []
    with threadpool_limits(threads, user_api="blas"):
        results = list(reconstruct_each(snapshots, [0.07, 0.1, 0.2, 0.15], batch=3, progress=shares.append))
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {threads}
    assert shares == sorted(shares) and shares[-1] == 1 and len(shares) > 4
    for result, target in zip(results, snapshots.targets([0.07, 0.1, 0.2, 0.15]), strict=True):
        for name, tensor in result.weights.items():
            exact = sum(x * load_file(item.path)[name].double() for item, x in target.coefficients.items())
            torch.testing.assert_close(tensor, exact.float())


def test_many_gives_tracked_and_plain_weights_bit_for_bit(tmp_path):
    model, history = record_run(tmp_path, plain=True)
    snapshots = SnapshotSet.open(tmp_path)
    assert snapshots.stds == [0.05, 0.1] and snapshots.plain_times == snapshots.times
    with torch.inference_mode():
        plain, _, early, tracked = snapshots.many([(None, None), (0.07, None), (None, 8192), (0.1, 8192)])
    torch.testing.assert_close(plain, dict(model.state_dict()), atol=0, rtol=0)
    torch.testing.assert_close(early, history[7], atol=0, rtol=0, check_dtype=False)
    torch.testing.assert_close(tracked, load_file(next(tmp_path.glob("*08192-0.100*"))), atol=0, rtol=0)


def test_2000_snapshots_need_few_open_files(tmp_path):
    for step in range(1, 2001):
        save_file({"w": torch.tensor([step / 2000])}, tmp_path / f"step-{step}.safetensors")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert reconstruct(tmp_path, 0.05)["w"].item() == pytest.approx(17.9721986 / 18.9721986, abs=1e-5)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_lists_expand_to_exact_decimals():
    assert parse_list("0.010,0.015,...,0.250") == [float(f"0.{n:03d}") for n in range(10, 251, 5)]
    assert parse_list("0.3, 0.2, ..., 0.1, 7") == [0.3, 0.2, 0.1, 7]
    for text in (
        "0.1,...,0.2",
        "0.1,0.2,...",
        "0.1,0.2,...,0.45",
        "0.1,0.1,...,0.2",
        "0.2,0.3,...,0.1",
        "",
        "nan",
    ):
        with pytest.raises(PosthocError):
            parse_list(text)


def test_outputs_have_distinct_names_and_their_own_metadata(run, command):
    printed = command("--outstd", "0.0125,0.013,0.05", "--outkimg", 8, "--json").ok()
    names = [f"phema-0000008-{std}.safetensors" for std in ("0.0125", "0.013", "0.050")]
    assert sorted(path.name for path in (run.parent / "out").iterdir()) == names
    with safe_open(run.parent / "out" / names[0], "pt") as file:
        record = json.loads(file.metadata()["posthoc"])
    assert (record["time"], record["profile"]["std"]) == (8192, 0.0125)
    assert sorted(record["sources"]) == sorted(path.name for path in run.iterdir())[:8]
    assert record["predicted_error"] == json.loads(printed.out)["outputs"][0]["predicted_error"]


def test_mistakes_get_one_message_and_no_output(run, command, monkeypatch):
    for std in ("0", "-0.1", "0.29"):
        command("--outstd", std).refused("0.2887")
    command().refused("--outstd")
    command("--outstd", "0.1", "--outkimg", 99).refused("end at 16,384")
    command("--outstd", "0.1", "--instd", "0.07").refused("0.05, 0.1")
    command("--outstd", "0.1", "--inprefix", "snapshop").refused("Did you mean 'snapshot'")
    command("--outstd", "0.1", "--device", "tpu").refused("not a device")
    command("--outstd", "0.1", "--rank", 2).refused("LoRA")
    command("--outwindow", "2k", "--solver", "paper").refused("only power profiles")
    command("--outstd", "0.1", "--indir", run / "absent").refused("does not exist")
    command("--outstd", "0.1", "--outdir", run, "--outprefix", "snapshot").refused("--outprefix")
    monkeypatch.setenv("WORLD_SIZE", "2")
    command("--outstd", "0.1").refused("one process")
    assert not list(run.parent.glob("out/*"))


def test_runs_are_never_mixed_and_outputs_never_become_inputs(run, command):
    before = reconstruct(run, 0.075)
    command("--outstd", "0.2", "--outdir", run).ok()
    command("--outstd", "0.2", "--outdir", run, "--outprefix", "mine").ok()
    torch.testing.assert_close(reconstruct(run, 0.075), before, atol=0, rtol=0)
    record_run(run, steps=3, every=3, prefix="old")
    command("--outstd", "0.1").refused("'old' (2 files) and 'snapshot' (16 files)", "--inprefix")
    torch.testing.assert_close(reconstruct(run, 0.075, prefix="snapshot"), before, atol=0, rtol=0)
    record_run(run.parent / "twin", steps=3, every=3)
    shutil.copytree(run.parent / "twin", run, dirs_exist_ok=True)
    command("--outstd", "0.1", "--inprefix", "snapshot").refused("two runs with the same name")


@pytest.mark.parametrize("damage", ["truncated", "zeroed", "zeroed counter", "header", "empty"])
def test_a_damaged_snapshot_is_named_and_can_be_left_out(run, command, damage):
    path = sorted(run.iterdir())[11]
    data = path.read_bytes()
    first = 8 + int.from_bytes(data[:8], "little")
    spoilt = {
        "truncated": data[:-9],
        "zeroed": data[:-200] + bytes(64) + data[-136:],
        "zeroed counter": data[:first] + b"\1" + data[first + 1 :],
        "header": bytes(64) + data[64:],
        "empty": b"",
    }
    path.write_bytes(spoilt[damage])
    command("--outstd", "0.075").refused(path.name, "--skip-bad")
    assert not list(run.parent.glob("out/*"))
    assert path.name in command("--outstd", "0.075", "--skip-bad").ok().err
    path.unlink()
    (output,) = run.parent.glob("out/*")
    torch.testing.assert_close(load_file(output), reconstruct(run, 0.075), atol=0, rtol=0)


def test_skip_does_no_work_but_rebuilds_a_truncated_output(run, command):
    command("--outstd", "0.07,0.08").ok()
    whole, cut = sorted(run.parent.glob("out/*"))
    stamp, expected = whole.stat().st_mtime_ns, load_file(cut)["0.weight"].clone()
    assert command("--outstd", "0.07,0.08", "--skip").ok().out.count("already there") == 2
    cut.write_bytes(cut.read_bytes()[:-1])
    assert command("--outstd", "0.07,0.08", "--skip").ok().out.count("already there") == 1
    assert whole.stat().st_mtime_ns == stamp
    torch.testing.assert_close(load_file(cut)["0.weight"], expected)


def test_a_target_out_of_reach_warns_with_the_error_and_a_remedy(run):
    with pytest.warns(PosthocWarning, match=r"predicted error of \d.*snapshot more often"):
        reconstruct(run, 0.002)


def test_infinities_that_never_change_are_kept_and_others_are_named(tmp_path):
    for step in (1, 2, 3):
        state = {"mask": torch.tensor([-np.inf, 0]), "w": torch.tensor([1e5 * step])}
        save_file(state, tmp_path / f"step-{step}.safetensors")
    assert reconstruct(tmp_path, 0.25)["mask"].tolist() == [-np.inf, 0]
    with pytest.raises(PosthocError, match="'w' has values too large for float16"):
        reconstruct(tmp_path, 0.25, dtype="float16")
    save_file(state | {"w": torch.tensor([np.nan])}, tmp_path / "step-2.safetensors")
    with pytest.raises(PosthocError, match=r"step-2.safetensors: its tensor 'w' holds inf or NaN"):
        reconstruct(tmp_path, 0.25)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_product_on_a_gpu_matches_the_cpu(run):
    torch.testing.assert_close(reconstruct(run, 0.075, device="cuda"), reconstruct(run, 0.075))


def test_a_quarter_chosen_by_compact_beats_an_even_quarter(long_run, cli, tmp_path):
    folder, history = long_run
    report = json.loads(cli("compact", folder, "--keep", 16, "--out", tmp_path / "kept", "--json").ok().out)
    assert len(list(folder.iterdir())) == 64 and not report["deleted"]
    assert sorted(path.name for path in (tmp_path / "kept").iterdir()) == report["kept"]
    kept, full = SnapshotSet.open(tmp_path / "kept"), SnapshotSet.open(folder)
    assert sorted(report["lost_times"] + kept.times) == full.times
    even = SnapshotSet(folder, [item for item in full.snapshots if item.time % 2**17 == 0], full.options)
    for std in (0.02, 0.075):
        chosen, spread = (
            error(s.weights(std), power_average(history, std), history[-1]) for s in (kept, even)
        )
        assert chosen < 0.7 * spread
        (row,) = (row for row in report["errors"] if row["std"] == std)
        assert row["before"] < row["after"] == pytest.approx(kept.predicted_error(std))


def test_compact_deletes_only_when_told_and_never_for_a_damaged_choice(run, cli):
    assert "Nothing was deleted" in cli("compact", run, "--keep", 5).ok().out
    cli("compact", run, "--keep", 5, "--out", run).refused("not an empty folder")
    last = max(run.iterdir())
    data = last.read_bytes()
    last.write_bytes(data[:-40] + bytes(40))
    cli("compact", run, "--keep", 5, "--delete").refused(last.name)
    assert len(list(run.iterdir())) == 16
    last.write_bytes(data)
    cli("compact", run, "--keep", 5, "--delete", "--at", 4096).ok()
    assert len(list(run.iterdir())) == 5 and 4096 in SnapshotSet.open(run).times


def test_inspect_takes_another_trainers_config_for_no_run_of_ours(tmp_path, cli):
    averager = Averager(torch.nn.Linear(2, 2))
    averager.update(8)
    averager.save(tmp_path / "snapshots")
    (tmp_path / "config.yaml").write_text("seed_everything: 0")
    facts = json.loads(cli("inspect", tmp_path, "--json").ok().out)
    assert "run" not in facts and facts["snapshot_sets"][0]["times"] == [8]


def test_inspect_lists_snapshots_and_the_lengths_they_support(run, cli):
    (facts,) = json.loads(cli("inspect", run, "--json").ok().out)["snapshot_sets"]
    assert len(facts["snapshots"]) == 16 and facts["tracked_stds"] == [0.05, 0.1]
    ((low, _),) = facts["supported_stds"]
    snapshots = SnapshotSet.open(run)
    assert snapshots.predicted_error(low) <= 0.1 < snapshots.predicted_error(low - 0.005)
    assert f"{low} to " in cli("inspect", run).ok().out
    assert "samples: 16384" in cli("inspect", max(run.iterdir())).ok().out
    (run / "empty").mkdir()
    cli("inspect", run / "empty").refused("no snapshots")


def test_given_coefficients_are_made_in_one_pass_with_solved_lengths(tmp_path):
    _, history = record_run(tmp_path, plain=True, steps=24)
    snapshots = SnapshotSet.open(tmp_path)
    mixed, solved = snapshots.many([({8192: -0.5, 16384: 1.5}, None), (0.07, None)])
    expected = 1.5 * history[15]["0.weight"] - 0.5 * history[7]["0.weight"]
    torch.testing.assert_close(mixed["0.weight"], expected.float())
    torch.testing.assert_close(solved, snapshots.weights(0.07))
    for coefficients, problem in (({8192: 0.5}, "sum to 1"), ({5: 1}, "no plain checkpoint at 5")):
        with pytest.raises(PosthocError, match=problem):
            snapshots.weights(coefficients)


def test_ranks_share_a_pass_and_get_the_same_bits(tmp_path):
    record_run(tmp_path / "sound", nn.Sequential(nn.Linear(640, 600), nn.BatchNorm1d(600)), steps=6, every=2)
    spoilt = sorted(shutil.copytree(tmp_path / "sound", tmp_path / "damaged").iterdir())[1]
    spoilt.write_bytes(spoilt.read_bytes()[:-8] + b"\1" * 8)
    run_ranks(2, Path(__file__).with_name("sharing_ranks.py"), tmp_path / "sound", tmp_path / "damaged")

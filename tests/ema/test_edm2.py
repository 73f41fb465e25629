import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file
from snapshotfiles import EasyDict, Persistent, edm2_modules, error, write_edm2

from posthoc import PosthocError, PosthocWarning, reconstruct
from posthoc.ema.collection import SnapshotSet

STDS = (0.02, 0.075, 0.15, 0.25)


@pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning")
@pytest.mark.parametrize("std", STDS)
def test_against_edm2s_own_tool(edm2_fashion, std):
    theirs, truth, plain = (
        load_file(edm2_fashion / f"expected/{name}.safetensors")
        for name in (f"edm2-tool-{std:.3f}", f"tracked-{std:.3f}", "last-weights")
    )
    paper = reconstruct(edm2_fashion / "snapshots", std, solver="paper", dtype="float16")
    torch.testing.assert_close(paper, theirs, rtol=2**-10, atol=2e-6)
    truth = {name: tensor for name, tensor in truth.items() if "fourier" not in name}
    ours = error(reconstruct(edm2_fashion / "snapshots", std), truth, plain)
    assert ours < error(theirs, truth, plain) / (2 if std >= 0.15 else 1)


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_pickles_in_give_pickles_out_with_the_same_structure(tmp_path, cli, protocol):
    for step in (1, 2, 3):
        for std in ("0.050", "0.100"):
            write_edm2(tmp_path / f"net-{step * 8:07d}-{std}.pkl", step, protocol, nimg=step * 8000 + 7)
    options = ("--indir", tmp_path, "--outdir", tmp_path, "--outstd", 0.2, "--at", 20_000)
    cli("reconstruct", *options).ok()
    cli("reconstruct", *options, "--format", "safetensors").ok()
    cli("reconstruct", *options, "--dtype", "float32").refused("--format safetensors")
    data = (tmp_path / "phema-0000020-0.200.pkl").read_bytes()
    flat = load_file(tmp_path / "phema-0000020-0.200.safetensors")
    assert {tensor.dtype for tensor in flat.values()} == {torch.float32}
    assert 1 < flat["gain"] < 2.9 and flat["freqs"].eq(3).all()
    for load in (pickle.loads, pickle._loads):
        with edm2_modules():
            top = load(data)
        assert type(top) is EasyDict and list(top) == ["ema", "dataset_kwargs", "nimg", "posthoc"]
        assert top["nimg"] == top["posthoc"]["time"] == 20_000
        assert top["dataset_kwargs"]["mean"].tolist() == [0, 1, 2]
        assert top["ema"].source == Persistent.source and top["ema"].filter.tolist() == [1, 1]
        expected = {name: tensor.half() for name, tensor in flat.items()}
        torch.testing.assert_close(dict(top["ema"].state_dict()), expected, atol=0, rtol=0)


def test_a_time_comes_from_nimg_then_the_batch_then_1024_then_the_thousand(tmp_path):
    for name, extras in {"a-0000065": {"nimg": 65_001}, "b-0000065": {}, "c-0000042": {}}.items():
        write_edm2(tmp_path / f"{name}-0.050.pkl", 1, **extras)
    write_edm2(tmp_path / "b-0000000-0.050.pkl", 0)
    with warnings.catch_warnings(action="error"):
        assert SnapshotSet.open(tmp_path, "a", training_batch=1500).times == [65_001]
        assert SnapshotSet.open(tmp_path, "b", training_batch=1300).times == [65_000]
        assert SnapshotSet.open(tmp_path, "b").times == [65_536]
    with pytest.warns(PosthocWarning, match="only to the thousand"):
        assert SnapshotSet.open(tmp_path, "c").times == [42_000]
    with pytest.warns(PosthocWarning, match="Several multiples of 128"):
        SnapshotSet.open(tmp_path, "b", training_batch=128)
    with pytest.raises(PosthocError, match="no multiple of --training_batch 2048"):
        SnapshotSet.open(tmp_path, "c", training_batch=2048)


def test_edm2s_outputs_and_training_state_are_not_inputs(tmp_path):
    write_edm2(tmp_path / "net-0000008-0.050.pkl", 1)
    write_edm2(tmp_path / "phema-0000008-0.075.pkl", 9)
    torch.save({"net": {"w": torch.ones(1)}}, tmp_path / "training-state-0000008.pt")
    assert [snapshot.prefix for snapshot in SnapshotSet.open(tmp_path).snapshots] == ["net"]

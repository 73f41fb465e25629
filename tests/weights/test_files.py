import json
import pickle
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from snapshotfiles import small_model, write_edm2

from posthoc import PosthocError
from posthoc.weights.inert import Inert
from posthoc.weights.nvidia_pickles import read_network
from posthoc.weights.pickles import load_inert
from posthoc.weights.tensors import read_tensors, write_tensors


def awkward_tensors():
    base = torch.randn(6, 8)
    return {
        "whole": base,
        "view": base[2:, 1::2],
        "transposed": base.T,
        "expanded": torch.ones(1).expand(3),
        "scalar": torch.tensor(70_001),
        "empty": torch.zeros(0, 3),
        "mask": base > 0,
        "brain": base.bfloat16(),
        "complex": torch.complex(base, base),
        "unsigned": torch.tensor([1, 2], dtype=torch.uint16),
    }


def same(first, second):
    torch.testing.assert_close(dict(first), dict(second), atol=0, rtol=0)


def test_safetensors_agree_with_the_library_both_ways(tmp_path):
    tensors = awkward_tensors()
    write_tensors(tmp_path / "ours.safetensors", tensors, {"note": "ü"})
    same(load_file(tmp_path / "ours.safetensors"), tensors)
    save_file({name: t.contiguous().clone() for name, t in tensors.items()}, tmp_path / "theirs.safetensors")
    same(read_tensors(tmp_path / "theirs.safetensors"), tensors)


@pytest.mark.parametrize("options", [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}])
def test_torch_files_of_every_layout_are_read(tmp_path, options):
    tensors, model = awkward_tensors(), small_model()
    torch.save(tensors, tmp_path / "a.pt", **options)
    same(read_tensors(tmp_path / "a.pt"), tensors)
    for content in (model, {"net": model.state_dict(keep_vars=True), "loss": torch.ones(())}):
        torch.save(content, tmp_path / "b.pt", **options)
        same(read_tensors(tmp_path / "b.pt"), model.state_dict())


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_edm2_pickles_are_read_without_edm2(tmp_path, protocol):
    state = write_edm2(tmp_path / "net.pkl", 2, protocol, nimg=np.int64(5))
    network = read_network(tmp_path / "net.pkl")
    same(network.tensors, state)
    assert (network.init_kwargs, network.encoder_name, network.nimg) == ({"img_resolution": 8}, None, 5)
    assert "dnnlib" not in sys.modules


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_plain_pickles_give_real_arrays_and_inert_objects(tmp_path, protocol):
    arrays = {"mu": np.arange(3.0), "sigma": np.arange(6, dtype=">i4").reshape(2, 3).T, "n": np.float32(2)}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"fid": arrays, "other": [range(3), {1}]}, protocol))
    value = load_inert(tmp_path / "a.pkl")
    np.testing.assert_equal(value["fid"], arrays)
    assert isinstance(value["other"][0], Inert) and value["other"][1] == {1}


def test_nothing_that_a_file_names_is_called_or_imported(tmp_path):
    class Call:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    marker = tmp_path / "marker"
    call = Call(open, (str(marker), "w"))
    write_edm2(tmp_path / "a.pkl", 1, loss_fn=call)
    torch.save({"w": torch.ones(1), "extra": call}, tmp_path / "a.pt")
    assert "gain" in read_tensors(tmp_path / "a.pkl") and "w" in read_tensors(tmp_path / "a.pt")
    write_edm2(tmp_path / "b.pkl", 1, extra=Call(torch.storage._load_from_bytes, (pickle.dumps(call),)))
    with pytest.raises(PosthocError, match=r"b\.pkl"):
        read_tensors(tmp_path / "b.pkl")
    (tmp_path / "c.pkl").write_bytes(b"cthis\ns\n.")
    load_inert(tmp_path / "c.pkl")
    assert not marker.exists() and "this" not in sys.modules


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt", "old.pt", "a.pkl"])
def test_a_file_cut_anywhere_gets_a_message_that_names_it(tmp_path, name):
    state = write_edm2(tmp_path / "a.pkl", 1)
    write_tensors(tmp_path / "a.safetensors", state)
    torch.save(state, tmp_path / "a.pt")
    torch.save(state, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    data = (tmp_path / name).read_bytes()
    for length in (0, 1, 9, 100, 700, len(data) // 2, len(data) - 30, len(data) - 1):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(PosthocError, match=name):
            read_tensors(tmp_path / name)


def test_an_index_names_only_files_beside_it(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "one.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    for homes, phrase in [
        ({"a": "../one.safetensors"}, "beside it"),
        ({"b": "one.safetensors"}, "lacks 'b'"),
    ]:
        index.write_text(json.dumps({"weight_map": homes}))
        with pytest.raises(PosthocError, match=phrase):
            read_tensors(index)

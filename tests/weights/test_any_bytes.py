"""Whatever a weight file holds, reading it gives the right value or a PosthocError.

POSTHOC_FUZZ=5000 tries so many fresh cases of each, in place of the usual few.
"""

import io
import json
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save
from snapshotfiles import Persistent, edm2_modules, write_edm2

from posthoc import PosthocError
from posthoc.weights.entries import read_entries
from posthoc.weights.files import open_weight_file
from posthoc.weights.nvidia_pickles import open_edm2, read_network
from posthoc.weights.pickles import load_inert
from posthoc.weights.tensors import read_tensors

FUZZ = int(os.environ.get("POSTHOC_FUZZ", 0))
cases = settings(max_examples=FUZZ or 40, derandomize=not FUZZ, database=None, deadline=None)

sizes = st.integers(0, 3) | st.sampled_from([-1, 2**31, 2**62, 2**70, True, 1.0, "x", None])
plain_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
# Each is where, as a share of the file; how many bytes go; and which come.
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bytes")


def written(path, data):
    path.write_bytes(data)
    return path


def or_none(read, path):
    try:
        return read(path)
    except PosthocError:
        return None


def sound_file(name):
    network = Persistent()
    network.weight = torch.nn.Parameter(torch.arange(6.0).view(2, 3))
    network.register_buffer("turned", torch.arange(6).view(2, 3).T)
    if name == "a.safetensors":
        return save({"weight": network.weight.data, "count": torch.tensor(3)}, {"format": "pt"})
    if name.endswith(".pkl"):
        with edm2_modules():
            return pickle.dumps({"ema": network, "mean": np.arange(3.0)}, int(name[0]))
    torch.save(network.state_dict(), file := io.BytesIO(), _use_new_zipfile_serialization=name == "zipped.pt")
    return file.getvalue()


@pytest.mark.parametrize("name", ["a.safetensors", "2.pkl", "4.pkl", "zipped.pt", "unzipped.pt"])
def test_a_damaged_file_is_read_or_refused(folder, name):
    sound = sound_file(name)
    assert read_tensors(written(folder / name, sound))["weight"].tolist() == [[0, 1, 2], [3, 4, 5]]

    @cases
    @given(edits, st.booleans())
    def check(changes, same_length):
        data = bytearray(sound)
        for share, count, new in changes:
            start = int(share * len(data))
            data[start : start + (len(new) if same_length else count)] = new
        path = written(folder / name, data)
        if tensors := or_none(read_tensors, path):
            assert all(type(key) is str and tensor.numel() < 2**28 for key, tensor in tensors.items())
        if name.endswith(".pkl"):
            or_none(load_inert, path)
            or_none(read_network, path)

    check()


@cases
@given(plain_values, st.integers(0, 5))
def test_plain_values_come_back_from_every_protocol(folder, value, protocol):
    assert load_inert(written(folder / "plain.pkl", pickle.dumps(value, protocol))) == value


class View:
    """Pickles as a tensor with any layout over the numbers 0 to 11."""

    def __init__(self, *layout):
        self.layout = layout

    def __reduce__(self):
        rebuild, (storage, *_) = torch.arange(12.0).__reduce_ex__(4)
        return rebuild, (storage, *self.layout, False, {})


@cases
@given(sizes, st.lists(st.tuples(sizes, sizes), max_size=3))
def test_a_pickled_view_is_torchs_or_is_refused(folder, start, dimensions):
    shape, strides = [length for length, _ in dimensions], [stride for _, stride in dimensions]
    module = Persistent()
    module._buffers["view"] = View(start, shape, strides)
    with edm2_modules():
        file = or_none(open_edm2, written(folder / "view.pkl", pickle.dumps({"ema": module})))
    if file:
        tensor = read_entries(file.entries)["view"]
        assert list(tensor.shape) == shape
        used = [stride * (length > 1) for length, stride in dimensions]
        assert not tensor.numel() or tensor.equal(torch.arange(12.0).as_strided(shape, used, start))


@cases
@given(
    st.lists(
        st.tuples(st.sampled_from(["F32", "U8", "F4", 3]), st.lists(sizes, max_size=3) | sizes), max_size=3
    ),
    st.dictionaries(st.text(max_size=2), st.text(max_size=2) | sizes, max_size=2) | sizes,
)
def test_a_safetensors_header_is_read_as_the_library_reads_it_or_is_refused(folder, tensors, metadata):
    header, end = {"__metadata__": metadata}, 0
    for index, (dtype, shape) in enumerate(tensors):
        is_small = isinstance(shape, list) and all(length in (0, 1, 2, 3) for length in shape)
        size = int(np.prod(shape)) * (4 if dtype == "F32" else 1) if is_small else 0
        header[f"t{index}"] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    data = len(text).to_bytes(8, "little") + text + bytes(index % 100 for index in range(end))
    if file := or_none(open_weight_file, written(folder / "header.safetensors", data)):
        with safe_open(file.path, "pt") as library:
            assert file.metadata == (library.metadata() or {})
            expected = {name: library.get_tensor(name) for name in library.keys()}  # noqa: SIM118
        torch.testing.assert_close(read_entries(file.entries), expected, atol=0, rtol=0)


def test_pickles_of_one_size_keep_their_own_values_and_facts(tmp_path):
    for nimg, value in ((1000, 1), (1000, 2), (2000, 3)):
        expected = write_edm2(tmp_path / f"{value}.pkl", value, nimg=nimg)
        file = open_edm2(tmp_path / f"{value}.pkl")
        assert file.metadata["nimg"] == nimg
        torch.testing.assert_close(read_entries(file.entries), dict(expected), atol=0, rtol=0)

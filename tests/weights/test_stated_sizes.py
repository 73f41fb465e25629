"""Small files that state huge tensors are refused before anything is made."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from posthoc import PosthocError, reconstruct
from posthoc.weights.pickles import load_inert
from posthoc.weights.tensors import read_tensors


def expanded():
    return {f"w{number}": torch.zeros(1).expand(2**27) for number in range(64)}


def shared():
    return dict.fromkeys(map(str, range(5000)), torch.zeros(2**17))


def doubling_modules():
    module = nn.Linear(1, 1)
    for _ in range(40):
        module = nn.ModuleDict({"a": module, "b": module})
    return module


def module_in_itself():
    module = nn.Linear(1, 1)
    module.inner = module
    return module


def repeated_dictionaries():
    level = {"w": torch.zeros(1)}
    for _ in range(3):
        level = dict.fromkeys(map(str, range(3000)), level)
    return level


@pytest.mark.parametrize(
    "make", [expanded, shared, doubling_modules, module_in_itself, repeated_dictionaries]
)
def test_a_torch_file(tmp_path, make):
    torch.save(make(), tmp_path / "small.pt")
    with pytest.raises(PosthocError, match=r"small\.pt.*(state [\d,]+ bytes|repeats over|without end)"):
        read_tensors(tmp_path / "small.pt")


def test_a_plain_pickle(tmp_path):
    (tmp_path / "small.pkl").write_bytes(pickle.dumps(expanded()))
    with pytest.raises(PosthocError, match="state 34,359,738,368 bytes"):
        load_inert(tmp_path / "small.pkl")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_metadata_of_shards(tmp_path):
    dcp.save({"w": torch.zeros(4)}, checkpoint_id=tmp_path / "step-1")
    metadata = pickle.loads((tmp_path / "step-1/.metadata").read_bytes())
    tensor = metadata.state_dict_metadata["w"]
    tensor.size = tensor.chunks[0].sizes = torch.Size([2**40])
    (tmp_path / "step-1/.metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(PosthocError, match="larger than the bytes that hold it"):
        reconstruct(tmp_path, last=1)


def test_tied_layers_and_expanded_masks_are_read(tmp_path):
    state = nn.ModuleList([nn.Linear(64, 64)] * 200).state_dict() | {"mask": torch.ones(1).expand(512, 512)}
    torch.save(state, tmp_path / "tied.pt")
    torch.testing.assert_close(read_tensors(tmp_path / "tied.pt"), dict(state))

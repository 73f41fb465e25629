from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from snapshotfiles import record_run

from posthoc.ema.collection import SnapshotSet
from posthoc.ema.writing import write_average
from posthoc.weights.layout import DamagedFile, NotFiniteTensor


@pytest.mark.parametrize("length", [{1: 0.25, 2: 0.25, 3: 0.5}, {2: 1}])
def test_each_tensor_is_the_one_that_is_written_and_only_it_is_read(tmp_path, length):
    for step in (1, 2, 3):
        state = {"long": torch.randn(70_000), "q.lora_A.weight": torch.randn(2, 5), "none": torch.empty(0)}
        state = {name: tensor.bfloat16() for name, tensor in state.items()}
        state |= {"q.lora_B.weight": torch.randn(4, 2).half(), "count": torch.tensor(step)}
        save_file(state, tmp_path / f"step-{step}.safetensors")
    run = SnapshotSet.open(tmp_path)
    average = run.tensors(length)
    assert (average.shapes["long"], average.dtypes["long"], run.bytes_read) == ((70_000,), "bfloat16", 0)
    assert average["long"].nbytes * len(length) == run.bytes_read
    write_average(run, length, path := tmp_path / "out/mean.safetensors")
    with ThreadPoolExecutor(3) as pool:
        made = dict(zip(average, pool.map(average.get, average), strict=True))
    torch.testing.assert_close(made, load_file(path), atol=0, rtol=0)


def test_damage_and_divergence_are_found_as_in_a_whole_pass(tmp_path):
    record_run(tmp_path / "ours", steps=4, every=2)
    last = max((tmp_path / "ours").iterdir())
    last.write_bytes(last.read_bytes()[:-40] + bytes(40))
    with pytest.raises(DamagedFile, match="checksum"):
        dict(SnapshotSet.open(tmp_path / "ours").tensors(0.07))
    for step, value in {1: 1.0, 2: torch.nan}.items():
        save_file({"w": torch.tensor([value])}, tmp_path / f"step-{step}.safetensors")
    with pytest.raises(NotFiniteTensor, match="step-2"):
        SnapshotSet.open(tmp_path).tensors(None)["w"]

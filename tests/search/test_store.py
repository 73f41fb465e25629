import pytest
import torch

from posthoc.search.store import RowStore


def test_only_missing_or_damaged_rows_are_computed_and_another_identity_starts_afresh(tmp_path):
    asked = []

    def rows(count, identity="run"):
        def compute(numbers):
            asked.append(numbers)
            return torch.tensor(numbers)

        assert RowStore(tmp_path, identity).rows("series", count, compute).tolist() == list(range(count))

    for count in (5, 3, 8):
        rows(count)
    damaged = next(tmp_path.glob("*-5.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"\x01")
    with pytest.warns(match="damaged"):
        rows(8)
    rows(2, "longer run")
    assert asked == [range(5), range(5, 8), range(5, 8), range(2)]
    assert len(list(tmp_path.glob("*.safetensors"))) == 1

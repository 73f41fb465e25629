import numpy as np
import pytest
from PIL import Image

from posthoc.data.account import HELD_OUT
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({"train": 5, "test": 4, "Val": 3}, 3),
        ({"train": 5, "test": 4}, 4),
        ({"train": 5}, 5),
        ({"": 2}, 2),
        ({"test": 2, "tube": 3}, 5),
    ],
)
def test_held_out_means_the_validation_split_before_any_other(tmp_path, counts, expected):
    for split, count in counts.items():
        (tmp_path / split / "cat").mkdir(parents=True)
        for number in range(count):
            Image.fromarray(np.full((8, 8), number, np.uint8)).save(tmp_path / split / f"cat/{number}.png")
    data = open_data(DataConfig(path=str(tmp_path), split=HELD_OUT, resolution=8, holdout=0))
    assert len(data.reference) == expected

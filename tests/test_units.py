import pytest

from posthoc.errors import PosthocError
from posthoc.units import parse_count, parse_seconds


def test_counts_and_times():
    assert [parse_count(v) for v in ("50k", "1.5M", "8Mi", "1_000", 1e6, 7)] == [
        50_000,
        1_500_000,
        2**23,
        1000,
        10**6,
        7,
    ]
    assert [parse_seconds(v) for v in ("90s", "30m", "1.5h", 2)] == [90, 1800, 5400, 2]


@pytest.mark.parametrize("text", ["", "1.5", "1,000", "k", "5x", True, "nan"])
def test_what_is_no_count_is_refused(text):
    with pytest.raises(PosthocError, match="50k"):
        parse_count(text)

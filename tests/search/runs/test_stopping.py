import pytest

from posthoc.metrics.estimate import Estimate
from posthoc.scoring.outcome import Outcome
from posthoc.search.runs.stopping import screened
from posthoc.search.space import LENGTH, TIME, Axis, Space


@pytest.mark.parametrize(
    ("losses", "kept", "start"),
    [
        ((0.30, 0.2457, 0.2463), (200, 300), 300),
        ((0.30, 0.25, 0.28), (200, 300), 200),
        ((0.3, 0.2, 0.1), (300,), 300),
    ],
)
def test_the_search_begins_before_the_end_only_if_the_held_out_loss_has_clearly_risen(losses, kept, start):
    by_time = dict(zip((100, 200, 300), losses, strict=True))
    space = Space((Axis(LENGTH, (0.1,)), Axis(TIME, tuple(by_time))), {TIME: 300})
    narrowed, _ = screened(
        space, lambda some: {one: Outcome(Estimate(by_time[one.point.at])) for one in some}
    )
    assert (narrowed.axis(TIME).values, narrowed.usual[TIME]) == (kept, start)

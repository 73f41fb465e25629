"""`sweep.within`, on a made-up clock that each judged sample moves on."""

import json
from time import monotonic
from types import SimpleNamespace

import pytest
from tiny import LEARNED

import posthoc
from posthoc.config.sweep import SweepConfig
from posthoc.scoring.scorer import Scorer
from posthoc.search.runs.timetable import Timetable


@pytest.fixture
def clock(monkeypatch):
    """Each call has a fixed cost, so small batches are slow. `loading` is paid once, by the first."""
    clock, features = SimpleNamespace(now=0.0, loading=0.0), Scorer.features

    def timed(scorer, model, seeds, *judges, **options):
        clock.now += clock.loading + 0.1 + len(seeds) * (0.02 + 0.03 * model.calls / 4)
        clock.loading = 0.0
        return features(scorer, model, seeds, *judges, **options)

    monkeypatch.setattr(Scorer, "features", timed)
    for module in ("sweep", "evaluator", "timetable"):
        monkeypatch.setattr(f"posthoc.search.runs.{module}.monotonic", lambda: clock.now)
    return clock


@pytest.mark.parametrize("loading", [0, 3])
def test_a_sweep_fills_its_time(runs, tmp_path, clock, loading, no_plots):
    run = posthoc.Run(runs.copy(tmp_path, *LEARNED))
    clock.loading = loading

    run.sweep(within=25 + loading, calls=4, reference_images=100, pictures=0, show=False)

    # Three seconds are kept for the report, which this clock does not count.
    assert 18 < clock.now - loading < 25


def test_the_limit_of_agreement_comes_from_as_many_samples_as_the_finalists_get(
    runs, tmp_path, clock, no_plots
):
    run = posthoc.Run(runs.copy(tmp_path, *LEARNED))

    run.sweep(within=25, calls=4, reference_images=100, pictures=0, show=False)

    record = json.loads((run.path / "sweep.json").read_text())
    own = [
        row for row in record["final"] if any(role.startswith(("plain", "tracked")) for role in row["roles"])
    ]
    assert record["figures"]["agreement"]["limit"] in [row["agreement"] for row in own]
    assert 0 < record["figures"]["agreement"]["limit"] < 1


def test_what_the_user_set_stays_and_the_search_gets_the_rest():
    timetable = Timetable(monotonic() + 103, 100, {"sweep.final_images"})
    few, many = (timetable.shared_out(SweepConfig(final_images=count)) for count in (10, 500))
    assert (few.final_images, many.final_images) == (10, 500)
    assert 6000 < few.budget < 10_000 and many.budget < 2000

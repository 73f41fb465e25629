"""`sweep.within`, on a made-up clock that each judged sample moves on."""

from time import monotonic

from tiny import LEARNED

import posthoc
from posthoc.config.sweep import SweepConfig
from posthoc.scoring.scorer import Scorer
from posthoc.search.runs.timetable import Timetable


def test_a_sweep_fills_its_time(runs, tmp_path, monkeypatch, no_plots):
    now, features = [0.0], Scorer.features

    def timed(scorer, model, seeds, *judges, **options):
        now[0] += len(seeds) * (0.02 + 0.03 * model.calls / 4)
        return features(scorer, model, seeds, *judges, **options)

    monkeypatch.setattr(Scorer, "features", timed)
    for module in ("sweep", "evaluator", "timetable"):
        monkeypatch.setattr(f"posthoc.search.runs.{module}.monotonic", lambda: now[0])
    run = posthoc.Run(runs.copy(tmp_path, *LEARNED))

    run.sweep(within=25, calls=4, reference_images=100, pictures=0, show=False)

    # Three seconds are kept for the report, which this clock does not count.
    assert 18 < now[0] < 25


def test_what_the_user_set_stays_and_the_search_gets_the_rest():
    timetable = Timetable(monotonic() + 103, 100, {"sweep.final_images"})
    few, many = (timetable.shared_out(SweepConfig(final_images=count)) for count in (10, 500))
    assert (few.final_images, many.final_images) == (10, 500)
    assert 6000 < few.budget < 10_000 and many.budget < 2000

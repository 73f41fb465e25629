import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from posthoc import PosthocError, Range
from posthoc.config.sweep import DEFAULT_STDS
from posthoc.ema.point import BASE, Point
from posthoc.ema.profiles import PLAIN
from posthoc.metrics.estimate import Estimate
from posthoc.models.choice import Curve
from posthoc.report.record import CHOICE, Column, Role, RoleKind
from posthoc.scoring.outcome import Outcome
from posthoc.search import recording
from posthoc.search.engine import Budget, Search
from posthoc.search.runs.stopping import screened
from posthoc.search.space import LENGTH, TIME, Axis, Candidate, Space, largest_parts, snap_times
from posthoc.search.sweep import Shortlist
from posthoc.search.verdict import decide
from posthoc.seeding import derive_seed


def space_of(*axes, times=(100,), defaults=(), groups=()):
    points = {Role(RoleKind.SHIPPED, f"tracked {std}"): Point(std, 100) for std in (0.05, 0.1)}
    points = {Role(RoleKind.CAUTIOUS, "plain"): Point(PLAIN, 100), **points}
    return Space(
        (Axis(LENGTH, (PLAIN, *DEFAULT_STDS)), Axis(TIME, times), *axes),
        {TIME: 100, **dict(defaults)},
        {role: Candidate(point, defaults) for role, point in points.items()},
        plain_times=(100,),
        groups=groups,
    )


GUIDED = space_of(Axis("guidance", (1.0, 1.2, 1.5, 2.0)), times=(50, 100), defaults=(("guidance", 1.0),))


def valley(candidate):
    """As on ImageNet, guidance helps and shortens the best length, from 0.15 to 0.025."""
    guidance = candidate.settings.get("guidance", 1)
    best = {1.0: 0.15, 1.2: 0.075, 1.5: 0.025, 2.0: 0.025}[guidance]
    length = 0.1 * math.log((candidate.point.std or 0.002) / best) ** 2
    return length + 3 * (guidance - 1.5) ** 2 + (100 - candidate.point.at) / 100


def noisy(truth, noise=0.3, seed=0, calls=None, excess=None):
    """Noise of its own, more noise that all candidates share, and a bias that falls with the sample."""

    def measure(candidates, size):
        for candidate in candidates:
            if calls is not None:
                calls[candidate] = max(size, calls.get(candidate, 0))
            own, shared = (
                np.random.default_rng(derive_seed(seed, key)).normal(size=size)
                for key in (str(candidate), "")
            )
            excesses = {"agreement": Estimate.mean_of(excess(candidate) + 0.05 * own)} if excess else {}
            yield Outcome(
                Estimate.mean_of(truth(candidate) + noise * own + 3 * shared + 1000 / size), excesses
            )

    return measure


@pytest.mark.parametrize("seed", range(3))
def test_a_fifth_of_the_grids_samples_finds_its_best(seed):
    calls = {}
    search = Search(GUIDED, noisy(valley, seed=seed, calls=calls), Budget(6400, 16, unit=10))
    assert valley(search.run().roles[CHOICE]) < 0.01
    assert search.spent == sum(calls.values()) <= 6400
    sizes = sorted(search.rounds)
    assert len(sizes) > 1 and all(size % 10 == 0 for size in sizes)
    assert search.rounds[sizes[-1]].keys() < search.rounds[sizes[0]].keys()


@pytest.mark.parametrize("total", [32, 100, 333, 1000, 50_000])
def test_no_budget_is_exceeded(total):
    calls = {}
    Search(GUIDED, noisy(valley, calls=calls), Budget(total, 16, unit=10)).run()
    assert total / 2 < sum(calls.values()) <= total


def test_the_search_ends_when_its_time_does():
    calls = {}
    Search(GUIDED, noisy(valley, calls=calls), Budget(6400, expired=lambda: len(calls) >= 3)).run()
    assert len(calls) == 3


def test_the_search_moves_past_the_end_of_a_range_and_says_where_it_could_not():
    def truth(one):
        settings = one.settings
        return math.log(settings["a"] / 8) ** 2 - settings["b"] + (settings["kind"] != "y")

    axes = (
        Axis("a", Range(1.0, 4.0, log=True, limits=(0.5, 32))),
        Axis("b", (1, 2)),
        Axis("kind", tuple("xyz")),
    )
    search = Search(space_of(*axes), noisy(truth, 0.05), Budget(4000))
    winner = search.run().roles[CHOICE]
    assert 6 < winner.settings["a"] < 11 and (winner.settings["b"], winner.settings["kind"]) == (2, "y")
    notes = search.space.ends_reached(search.values[winner] | {LENGTH: 0.1})
    assert notes == ["The winner's b, 2, is the highest of its list."]


def test_the_search_stays_on_the_right_side_of_a_guard():
    space = space_of(Axis("x", Range(0.0, 1.0)))
    measure = noisy(lambda one: -one.settings["x"], 0.05, excess=lambda one: one.settings["x"] - 0.6)
    assert 0.45 < Search(space, measure, Budget(4000)).run().roles[CHOICE].settings["x"] < 0.62


def test_a_screen_leads_to_an_early_stop_and_rules_out_undertrained_ones():
    def truth(candidate):
        return {25: 3, 50: 0, 75: 1.5, 100: 1}[candidate.point.at] + abs((candidate.point.std or 0) - 0.1)

    calls = {}
    space, _ = screened(
        space_of(times=(25, 50, 75, 100)), lambda some: dict(zip(some, noisy(truth)(some, 100), strict=True))
    )
    assert Search(space, noisy(truth, calls=calls), Budget(4000)).run().roles[CHOICE].point.at == 50
    assert {candidate.point.at for candidate in calls} == {50, 100}


SWEEP = SimpleNamespace(
    metric=Column(title="score"), figures={}, judged=500, fresh=True, best="best", row=Candidate.record
)


def record_of(truth, fresh, space=None, noise=0.3):
    search = Search(space or space_of(), noisy(truth, noise), Budget(6400))
    shortlist = search.run()
    verdict = decide(shortlist, lambda some: noisy(fresh, noise, seed=1)(some, 500))
    return recording.record_of(SWEEP, shortlist, verdict).dump()


def test_a_difference_within_the_noise_is_a_tie_and_a_real_one_is_not():
    def truth(candidate):
        return float(candidate.point.std is None)

    record = record_of(truth, truth)
    assert [row["tie"] for row in record["final"][1:]] == [True] * (len(record["final"]) - 2) + [False]
    assert record["final"][-1]["roles"] == ["plain"]


def test_a_choice_that_fails_on_fresh_seeds_loses_to_a_baseline():
    record = record_of(lambda one: -float(one.point.std == 0.2), lambda one: -float(one.point.std == 0.05))
    assert record["winner"]["roles"] == ["tracked 0.05"]
    assert "The search chose std 0.2" in record["notes"][0] and "then lost" in record["notes"][0]
    close = record_of(lambda one: -float(one.point.std == 0.2), lambda one: 0.01 * (one.point.std == 0.2))
    assert close["final"][1]["tie"] and "within the noise" in close["notes"][0]


def verdict_among(scores, excess=None, baselines=None):
    """Finalists that cost so many calls, by their true scores."""
    finalists = {
        Role(RoleKind.FINALIST, str(calls)): Candidate(Point(0.1, calls), calls=calls) for calls in scores
    }
    finalists[CHOICE] = finalists.pop(Role(RoleKind.FINALIST, str(max(scores))))
    measure = noisy(lambda one: scores.get(one.calls, -9), excess=excess)
    return decide(Shortlist(finalists | (baselines or {})), lambda some: measure(some, 500))


def test_a_tie_goes_to_the_cheaper_and_the_curve_only_improves():
    verdict = verdict_among({16: 0, 8: 0.035, 4: 3, 2: 2, 1: 5})
    assert [one.calls for one in verdict.curve] == [1, 2, 8] and verdict.winner.calls == 8
    assert "tied with a cheaper" in verdict.notes[0]
    assert verdict_among({16: 0, 8: 0.2}).winner.calls == 16


def test_a_finalist_that_fails_a_guard_cannot_win_unless_all_do():
    verdict = verdict_among({16: 0, 8: 1}, lambda one: 0.1 if one.calls == 16 else -0.1)
    assert verdict.winner.calls == 8 and "follows its class or prompt less often" in verdict.notes[0]
    verdict = verdict_among({16: 0, 8: 1}, lambda one: 0.1)
    assert verdict.winner.calls == 16 and "no finalist passed" in verdict.notes[0]


def test_a_cheap_setting_that_fails_a_guard_is_offered_with_a_warning():
    verdict = verdict_among({16: 0, 2: 1}, lambda one: 0.1 if one.calls == 2 else -0.1)
    assert "at 2 calls follows its class or prompt less often" in verdict.notes[0]
    rows = recording.rows_of(SWEEP, verdict.outcomes, 500, sign=1)
    curve = Curve.parse(
        {"run": ".", "sample": {}, "curve": [rows[one].model_dump() for one in verdict.curve]}
    )
    with pytest.warns(match="within 4 calls follows its class or prompt less often"):
        assert curve.within(4).calls == 2


def test_a_base_that_scores_best_does_not_win_but_is_named():
    verdict = verdict_among({16: 0}, baselines={Role(RoleKind.BASE, "base"): Candidate(BASE, calls=3)})
    assert verdict.winner.calls == 16 and "no better than the base" in verdict.notes[0]


@pytest.mark.parametrize("real_gain", [0.0, 1.0])
def test_lengths_for_groups_are_kept_only_if_they_win_on_fresh_seeds(real_gain):
    def truth(gain):
        def score(one):
            return 20 * abs((one.point.std or 0) - 0.1) - gain * (dict(one.point.groups).get("head") == 0.2)

        return score

    record = record_of(truth(1), truth(real_gain), space_of(groups=("body", "head")), 0)
    assert any("per group" in row["roles"] for row in record["final"])
    assert record["winner"]["groups"].get("head") == (0.2 if real_gain else None)


def test_scores_that_are_not_numbers_lose():
    def truth(candidate):
        return math.nan if candidate.point.std != 0.05 else 1.0

    assert record_of(truth, truth)["winner"]["std"] == 0.05
    with pytest.raises(PosthocError, match="no candidate has a finite score"):
        record_of(lambda _: math.nan, lambda _: math.nan)


def test_times_are_shares_or_samples():
    assert snap_times([0.26, 1, 610], [250, 500, 750, 1000]) == (250, 500, 1000)
    with pytest.raises(PosthocError, match="outside the run"):
        snap_times([2000], [1000])


def test_groups_are_whole_name_parts():
    sizes = {"net.block1.w": 100, "net.block10.w": 100, "gain": 1}
    assert largest_parts(sizes) == ("net.block1", "net.block10")


def test_the_first_round_changes_its_seeds_and_takes_out_their_luck():
    asked, drawn = [], {}

    def fresh(candidates, numbers):
        asked.extend((one, numbers) for one in candidates)
        luck = -50 * numbers.start / len(numbers)
        for outcome in noisy(valley, seed=numbers.start)(candidates, len(numbers)):
            yield Outcome(Estimate(outcome.value + luck, outcome.score.influence))

    known = {LENGTH: 0.05, TIME: 100, "guidance": 1.2}
    space = replace(GUIDED, known_good={"known": known})
    search = Search(space, noisy(valley, calls=drawn), Budget(6400, 16, unit=10), fresh=fresh)
    choice = search.run().roles[CHOICE]
    first = search.rounds[min(search.rounds)]
    assert next(iter(first)) == space.candidate(known) and len({numbers for _, numbers in asked}) > 2
    assert np.std([outcome.value - valley(one) for one, outcome in first.items()]) < 0.1
    assert search.spent == sum(drawn.values()) + sum(len(numbers) for _, numbers in asked) <= 6400
    assert valley(choice) < 0.06

"""The models that a trainer's user has without a sweep, and whether our ranking agrees with the trainer's."""

from posthoc.ema.finding.baselines import Baseline
from posthoc.report.record import Column, Role, RoleKind
from posthoc.report.tables import with_margin
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.timeline import Timeline, timelines_of
from posthoc.search.sweep import Verdict
from posthoc.search.verdict import NEGLIGIBLE_GAIN

LAST = "last checkpoint"
_TITLES = {"best": "the trainer's best", "ema": "the trainer's EMA", "finished": "the finished model"}


def shipped_anyway(pool: Pool, soup: bool = False) -> dict[Role, Average]:
    """The trainer's best, EMA and finished file, or a tracked average; without any, the last checkpoint."""
    preferred: dict[str, Average] = {}
    last: dict[str, Average] = {}
    for line in timelines_of(pool, soup):
        of_run = f" of {line.title}" if line.title else ""
        own = _preferred(pool, line)
        preferred |= {title + of_run: one for title, one in own.items()}
        if line.times[-1] in line.snapshots.plain_times and not (soup and own):
            last[LAST + of_run] = line.single(line.last)
    # A tracked average or an EMA may or may not be what the user takes. The trainer's best is.
    kind = RoleKind.BASELINE if _TITLES["best"] in preferred else RoleKind.SHIPPED
    roles = {Role(RoleKind.SHIPPED, title): one for title, one in preferred.items()}
    return roles | {Role(kind, title): one for title, one in last.items()}


def _preferred(pool: Pool, line: Timeline) -> dict[str, Average]:
    if line.is_tracked:
        return {f"tracked {std:g}": line.power(std, line.last) for std in line.snapshots.stds[-1:]}
    found: dict[str, Average] = {}
    for baseline in pool.baselines(line.number):
        title = _TITLES[baseline.role]
        found[f"{title} ({baseline.name})" if title in found else title] = _candidate(pool, line, baseline)
    return found


def _candidate(pool: Pool, line: Timeline, baseline: Baseline) -> Average:
    if baseline.snapshot in line.snapshots.snapshots:
        return line.single(line.times.index(baseline.snapshot.time))
    return pool.apart(line.number, baseline, f"{line.title}: " if line.title else "")


def contradiction(pool: Pool, soup: bool, verdict: Verdict[Average], metric: Column) -> str | None:
    """If a checkpoint that the trainer ranks low clearly beats the one that it ranks highest, say so."""
    sign = 1 if metric.lower_is_better else -1
    for line in timelines_of(pool, soup):
        ranked = [line.single(place) for place in line.by_stored_figure]
        judged = [one for one in ranked if one in verdict.outcomes]
        if len(judged) < 2:
            continue
        theirs, ours = judged[0], min(judged, key=lambda one: verdict.outcomes[one].value)
        # Two measures on different data often swap neighbours.
        is_neighbour = ranked.index(ours) - ranked.index(theirs) < min(2, len(ranked) - 1)
        scores = [verdict.outcomes[one].score for one in (theirs, ours)]
        figures = {item.time: item.figure for item in line.snapshots.snapshots if item.figure}
        stored = [figures[one.point.at] for one in (theirs, ours)]
        differ = _differ(scores[0].value, scores[1].value) and _differ(stored[0].value, stored[1].value)
        if is_neighbour or not differ or not scores[1].beats(scores[0]):
            continue
        shown = [with_margin(sign * score.value, None) for score in scores]
        return (
            f"This ranking contradicts the trainer's. Its {stored[0].name} is best at {theirs} "
            f"({stored[0].value:.4g}), and puts {ours} in place {ranked.index(ours) + 1} of {len(ranked)} "
            f"({stored[1].value:.4g}). Here they score {shown[0]} and {shown[1]}, where "
            f"{'lower' if sign == 1 else 'higher'} is better. Check the data, the score and its direction."
        )
    return None


def _differ(first: float, second: float) -> bool:
    return abs(first - second) > NEGLIGIBLE_GAIN * abs(second)

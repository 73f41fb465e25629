"""The models that a trainer's user has without a sweep."""

from posthoc.ema.profiles import PLAIN
from posthoc.report.record import Kind, Role
from posthoc.search.checkpoints.pool import Average, Pool
from posthoc.search.checkpoints.timeline import Timeline, timelines_of

LAST = "last checkpoint"


def shipped_anyway(pool: Pool, soup: bool) -> dict[Role, Average]:
    """The trainer's best, a tracked average, or else the last checkpoint, which is shown in any case."""
    roles: dict[Role, Average] = {}
    for line in timelines_of(pool, soup):
        of_run = f" of {line.title}" if line.title else ""
        preferred = _preferred(line)
        roles |= {Role(Kind.SHIPPED, title + of_run): one for title, one in preferred.items()}
        if line.times[-1] in line.snapshots.plain_times and not (soup and preferred):
            roles[Role(Kind.BASELINE if preferred else Kind.SHIPPED, LAST + of_run)] = line.single(line.last)
    return roles


def _preferred(line: Timeline) -> dict[str, Average]:
    if line.is_tracked:
        return {f"tracked {std:g}": line.power(std, line.last) for std in line.snapshots.stds[-1:]}
    plain = [snapshot for snapshot in line.snapshots.snapshots if snapshot.profile == PLAIN]
    marked = [line.times.index(snapshot.time) for snapshot in plain if "best" in snapshot.marks]
    places = marked[-1:] or line.by_stored_figure[:1]
    return {"the trainer's best": line.single(places[0])} if places else {}

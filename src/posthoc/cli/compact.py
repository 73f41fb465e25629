"""`posthoc compact`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posthoc.cli.snapshot_options import COUNTS, NUMBERS, POSITIVE, format_error, read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.units import format_count

if TYPE_CHECKING:
    from posthoc.ema.collection import SnapshotSet

_SHOWN_TIMES = 16


def _losses(
    before: "SnapshotSet", after: "SnapshotSet", stds: list[float], asked: list[int]
) -> dict[str, Any]:
    from posthoc.ema.summary import errors_by_std

    def compare(at: int) -> list[dict[str, float]]:
        old, new = (errors_by_std(snapshots, stds, at) for snapshots in (before, after))
        return [{"std": std, "before": old[std], "after": new[std]} for std in stds]

    earlier = [time for time in before.times if time < before.last_time]
    shown = sorted({*earlier[:: -1 - len(earlier) // _SHOWN_TIMES], *asked})
    return {
        "errors": compare(before.last_time),
        "lost_times": sorted(set(before.times) - set(after.times)),
        "earlier": [{"time": time, "errors": compare(time)} for time in shown],
    }


def _show(facts: dict[str, Any]) -> None:
    from statistics import median

    kept, unit = facts["kept"], facts["unit"]
    say(
        f"Keep {len(kept)} of {len(kept) + len(facts['dropped'])} snapshots, "
        f"{format_count(facts['bytes_after'])}B of {format_count(facts['bytes_before'])}B:"
    )
    say("".join(f"  {name}\n" for name in kept))
    say("Predicted errors at the end of the run:")
    rows = [[row["std"], format_error(row["before"]), format_error(row["after"])] for row in facts["errors"]]
    say_table(["std", "before", "after"], rows)
    if facts["earlier"]:
        say("\nEarlier stopping points, by the median error of those lengths:")
        rows = [
            [
                f"{row['time']:,}",
                *(format_error(median(e[s] for e in row["errors"])) for s in ("before", "after")),
            ]
            for row in facts["earlier"]
        ]
        say_table([unit, "before", "after"], rows)
    if lost := facts["lost_times"]:
        say(f"\nStopping points that lose all their snapshots ({unit}): {' '.join(map(str, lost))}")
    if facts["out"]:
        say(f"\nCopied the kept snapshots to {facts['out']}.")
    say(f"\nDeleted {len(facts['dropped'])} snapshots." if facts["deleted"] else "\nNothing was deleted.")


@click.command("compact")
@click.argument("folder", metavar="DIR")
@click.option("--keep", required=True, type=POSITIVE, help="How many snapshots to keep.")
@click.option("--out", type=click.Path(path_type=Path), help="Copy the kept snapshots to this new folder.")
@click.option("--delete", is_flag=True, help="Delete the others from DIR.")
@click.option("--outstd", type=NUMBERS, help="The lengths to serve. [default: 0.02 to 0.25]")
@click.option("--at", type=COUNTS, help="Earlier stopping points to serve as well.")
@read_options
@click.option("--json", "as_json", is_flag=True, help="Print the choice as JSON.")
def command(
    folder: str,
    keep: int,
    out: Path | None,
    delete: bool,
    outstd: list[float] | None,
    at: list[float] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Choose the snapshots worth keeping, and say what is lost."""
    from posthoc.ema.collection import SnapshotSet
    from posthoc.ema.compaction import STDS, choose, copy_snapshots
    from posthoc.ema.snapshots import Snapshot
    from posthoc.ema.summary import SHOWN_STDS
    from posthoc.storage.atomic import remove

    # Only a local path may be deleted from, never the Hub's cache.
    before = SnapshotSet.open(Path(folder) if delete else folder, **options)
    times = [int(time) for time in at or ()]

    def choose_whole() -> list[Snapshot]:
        kept = choose(before, keep, outstd or STDS, times)
        if out or delete:
            from posthoc.ema.combine import verify

            for snapshot in kept:
                verify(snapshot)
        return kept

    kept = before.despite_damage(choose_whole)
    dropped = [snapshot for snapshot in before.snapshots if snapshot not in kept]
    facts = {
        "unit": before.unit,
        "kept": [snapshot.path.name for snapshot in kept],
        "dropped": [snapshot.path.name for snapshot in dropped],
        "bytes_before": sum(snapshot.nbytes for snapshot in before.snapshots),
        "bytes_after": sum(snapshot.nbytes for snapshot in kept),
        **_losses(before, SnapshotSet(before.folder, kept, before.options), outstd or [*SHOWN_STDS], times),
        "out": out and str(out),
        "deleted": delete,
    }
    if out:
        copy_snapshots(kept, out)
    for snapshot in dropped if delete else ():
        remove(snapshot.path)
    (say_json if as_json else _show)(facts)

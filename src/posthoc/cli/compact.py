"""`posthoc compact`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from posthoc.cli.snapshot_options import COUNTS, NUMBERS, POSITIVE, format_error, read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.units import format_count


def _show(facts: dict[str, Any]) -> None:
    from statistics import median

    kept, unit = facts["kept"], facts["unit"]
    say(
        f"Keep {len(kept)} of {len(kept) + len(facts['dropped'])} snapshots, "
        f"{format_count(facts['bytes_after'])}B of {format_count(facts['bytes_before'])}B:"
    )
    for name in kept:
        say(f"  {name}" + (f" ({facts['protected'][name]})" if name in facts["protected"] else ""))
    say()
    say("Predicted errors at the end of the run:")
    rows = [[row["std"], format_error(row["before"]), format_error(row["after"])] for row in facts["errors"]]
    say_table(["std", "before", "after"], rows)
    if facts["earlier"]:
        say("\nEarlier stopping points, by the median error of those lengths:")
        rows = []
        for row in facts["earlier"]:
            medians = [median(error[side] for error in row["errors"]) for side in ("before", "after")]
            rows.append([f"{row['time']:,}", *map(format_error, medians)])
        say_table([unit, "before", "after"], rows)
    if lost := facts["lost_times"]:
        say(f"\nStopping points that lose all their snapshots ({unit}): {' '.join(map(str, lost))}")
    if facts["out"]:
        say(f"\nCopied the kept snapshots to {facts['out']}.")
    deleted = facts["dropped"] if facts["deleted"] else []
    say(f"\nDeleted {len(deleted)} snapshots:" if deleted else "\nNothing was deleted.")
    for name in deleted:
        say(f"  {name}")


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
    from posthoc.ema.compaction import compact

    times = [int(time) for time in at or ()]
    result = compact(folder, keep, lengths=outstd, at=times, out=out, delete=delete, **options)
    (say_json if as_json else _show)(asdict(result))

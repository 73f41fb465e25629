"""`posthoc inspect`."""

import json
from typing import Any

import click

from posthoc.cli.snapshot_options import format_error, read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.units import format_count


def _show_facts(facts: dict[str, Any], indent: str = "") -> None:
    for name, value in facts.items():
        if isinstance(value, dict) and value:
            say(f"{indent}{name}:")
            _show_facts(value, indent + "  ")
        elif value is not None:
            say(f"{indent}{name}: {value if isinstance(value, str) else json.dumps(value)}")


def _remarks(row: dict[str, Any]) -> str:
    figure = row["figure"]
    return ", ".join([*([f"{figure['name']} {figure['value']:.5g}"] if figure else []), *row["marks"]])


def _show_snapshots(facts: dict[str, Any]) -> None:
    from posthoc.ema.summary import GOOD_ERROR

    kind = facts["kind"] if facts["layout"] == "plain" else facts["layout"]
    say(
        f"'{facts['prefix']}' ({kind}): {len(facts['snapshots'])} snapshots "
        f"at {len(facts['times'])} times, {format_count(facts['parameters'])} parameters, "
        f"{format_count(facts['bytes'])}B\n"
    )
    rows = [
        [f"{row['time']:,}", row["length"], row["dtype"], row["name"], row["dated_by"], _remarks(row)]
        for row in facts["snapshots"]
    ]
    say_table([facts["unit"], "length", "type", "name", "time from", ""], rows)
    if facts["parts"]:
        say(f"\nEach has the parts {' and '.join(part or 'main' for part in facts['parts'])}.")
    if facts["baselines"]:
        named = "; ".join(f"{row['name']} ({row['role']})" for row in facts["baselines"])
        say(f"\nBaselines of a sweep: {named}")
    spans = ", ".join(f"{low} to {high}" if low < high else str(low) for low, high in facts["supported_stds"])
    say(f"\nSupported stds at the last time (predicted error up to {GOOD_ERROR}): {spans or 'none'}\n")
    errors = facts["predicted_errors"]
    say_table(
        ["std", *(str(row["std"]) for row in errors)],
        [["error", *(format_error(row["error"]) for row in errors)]],
    )


@click.command("inspect")
@click.argument("path")
@read_options
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")
def command(path: str, as_json: bool, **options: Any) -> None:
    """Describe a run, a folder of snapshots or one weight file."""
    from posthoc.models.summary import describe

    facts = describe(path, **options)
    if as_json:
        say_json({"path": path, **facts})
        return
    _show_facts(facts.get("run") or facts.get("model") or {})
    for number, snapshots in enumerate(facts.get("snapshot_sets", ())):
        if number or "run" in facts:
            say()
        _show_snapshots(snapshots)
    if facts.get("left_out"):
        say()
        say_table(["left out", "why"], [[item["name"], item["reason"]] for item in facts["left_out"]])

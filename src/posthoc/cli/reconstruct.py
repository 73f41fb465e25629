"""`posthoc reconstruct`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posthoc.cli.snapshot_options import COUNT, COUNTS, NUMBERS, POSITIVE, format_error, read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.errors import PosthocError

if TYPE_CHECKING:
    from posthoc.ema.collection import SnapshotSet
    from posthoc.ema.reconstruction import Reconstruction

_LENGTHS = ("lengths", "decay", "half_life", "window", "last", "best")
_DETAILS = ("maximize", "warmup", "at", "kimg")
_SETTINGS = ("outdir", "outprefix", "format", "dtype", "rank", "solver", "skip", "batch", "device")


def _show(
    results: list["Reconstruction"], snapshots: "SnapshotSet", loading: str | None, as_json: bool
) -> None:
    from posthoc.ema.profiles import MixedProfile, to_record

    if as_json:
        outputs = [
            {
                "path": str(result.path),
                "time": result.time,
                "profile": to_record(result.profile),
                "predicted_error": result.predicted_error,
                "truncation_error": result.truncation_error,
                "skipped": result.skipped,
            }
            for result in results
        ]
        facts = {"unit": snapshots.unit, "snapshots": len(snapshots.snapshots), "loading": loading}
        say_json(facts | {"outputs": outputs})
        return
    lora = ["truncation error"] if snapshots.pairs else []
    end = max(result.time for result in results)
    say(f"{len(snapshots.snapshots)} snapshots in {snapshots.folder}; at {end:,} {snapshots.unit}:")
    rows = [
        [
            result.profile,
            format_error(result.predicted_error),
            *(format_error(result.truncation_error) for _ in lora),
            f"{result.path}{' (already there)' if result.skipped else ''}",
        ]
        for result in results
    ]
    say_table(["length", "predicted error", *lora, "output"], rows)
    for profile in (result.profile for result in results):
        if isinstance(profile, MixedProfile):
            times = " ".join(str(time) for time, _ in profile.coefficients)
            say(f"The {profile} are at these {snapshots.unit}: {times}")
    if loading:
        say(loading)


@click.command("reconstruct")
@click.option("--indir", required=True, metavar="DIR", help="Snapshots or checkpoints, local or on the Hub.")
@click.option(
    "--outdir", required=True, type=click.Path(file_okay=False), metavar="DIR", help="For the outputs."
)
@click.option(
    "--outstd", "lengths", type=NUMBERS, help="Power profiles, such as 0.075 or 0.01,0.02,...,0.25."
)
@click.option("--outdecay", "decay", type=NUMBERS, help="Classic EMAs, by their decay per step.")
@click.option(
    "--outhalflife", "half_life", type=COUNTS, help="Classic EMAs, by their half-life in samples or steps."
)
@click.option("--outwindow", "window", type=COUNTS, help="Even means over the last so many samples or steps.")
@click.option(
    "--last", type=POSITIVE, multiple=True, metavar="K", help="The even mean of the last K checkpoints."
)
@click.option(
    "--best", type=POSITIVE, multiple=True, metavar="K", help="That of the K with the best stored figures."
)
@click.option("--maximize/--minimize", default=None, help="Which figures are best. [default: the trainer's]")
@click.option("--warmup", type=float, help="Caps a classic EMA's half-life at this share of the time.")
@click.option(
    "--outkimg", "kimg", type=POSITIVE, help="When the averages end, in thousands of samples. [default: last]"
)
@click.option("--at", type=COUNT, help="When the averages end, exactly, in samples or steps.")
@click.option("--outprefix", default="phema", show_default=True, help="Starts the outputs' names.")
@click.option("--format", type=click.Choice(["same", "safetensors"]), default="same", show_default=True)
@click.option(
    "--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Of safetensors outputs."
)
@click.option("--rank", type=POSITIVE, help="Of LoRA outputs. [default: the input's]")
@click.option(
    "--recompute",
    metavar="FILE.py:NAME",
    help="Takes a state dict; returns it with fresh BatchNorm statistics.",
)
@click.option("--solver", type=click.Choice(["drift", "paper"]), default="drift", show_default=True)
@click.option("--skip", is_flag=True, help="Keep whole outputs of the same request and inputs.")
@click.option("--batch", type=POSITIVE, help="Outputs in each pass over the snapshots. [default: all]")
@click.option("--device", default="cpu", show_default=True, help="Where the matrix product runs.")
@read_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def command(indir: str, recompute: str | None, as_json: bool, **given: Any) -> None:
    """Make averages of any length from snapshots or plain checkpoints."""
    from posthoc.ema.collection import SnapshotSet
    from posthoc.ema.reconstruction import reconstruct_each

    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise PosthocError(
            "reconstruct runs as one process, which uses all cores. Start it without torchrun."
        )
    wanted: dict[str, Any] = {name: given.pop(name) or () for name in _LENGTHS}
    settings = {name: given.pop(name) for name in (*_DETAILS, *_SETTINGS)}
    if not any(wanted.values()):
        raise PosthocError(
            "say which averages to make: --outstd, --outdecay, --outhalflife, --outwindow, --last or --best."
        )
    if settings["warmup"] is not None and not (wanted["decay"] or wanted["half_life"]):
        raise PosthocError("--warmup applies only to --outdecay and --outhalflife.")
    snapshots = SnapshotSet.open(indir, **given)
    if recompute:
        from posthoc.config.targets import Importer

        settings["recompute"] = Importer([Path.cwd()]).find(recompute)
    results = list(reconstruct_each(snapshots, **(wanted | settings)))
    loading = snapshots.how_to_load(results[-1].path or Path()) if settings["format"] == "same" else None
    _show(results, snapshots, loading, as_json)

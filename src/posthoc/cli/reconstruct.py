"""`posthoc reconstruct`."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from posthoc.cli.snapshot_options import COUNT, COUNTS, NUMBERS, POSITIVE, format_error, read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.errors import PosthocError

if TYPE_CHECKING:
    from posthoc.ema.collection import SnapshotSet
    from posthoc.ema.reconstruction import Reconstruction


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing torch and reading headers make many objects but little garbage; looking for it is slow."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or the first collection would visit them all.
        gc.enable()


def _time_in_thousand(snapshots: "SnapshotSet", kimg: int) -> int:
    """A snapshot's exact time if one lies in that thousand."""
    if snapshots.unit != "samples":
        raise PosthocError("--outkimg counts samples, but these checkpoints count steps. Use --at STEP.")
    return max((time for time in snapshots.times if time // 1000 == kimg), default=kimg * 1000)


def _show(results: list["Reconstruction"], snapshots: "SnapshotSet", as_json: bool) -> None:
    from posthoc.ema.profiles import to_record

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
        say_json({"unit": snapshots.unit, "snapshots": len(snapshots.snapshots), "outputs": outputs})
        return
    lora = ["truncation error"] if snapshots.pairs else []
    say(
        f"{len(snapshots.snapshots)} snapshots in {snapshots.folder}; "
        f"at {results[0].time:,} {snapshots.unit}:"
    )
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


@click.command("reconstruct")
@click.option("--indir", required=True, metavar="DIR", help="Snapshots or checkpoints, local or on the Hub.")
@click.option(
    "--outdir", required=True, type=click.Path(file_okay=False), metavar="DIR", help="For the outputs."
)
@click.option("--outstd", type=NUMBERS, help="Power profiles, such as 0.075 or 0.01,0.02,...,0.25.")
@click.option("--outdecay", type=NUMBERS, help="Classic EMAs, by their decay per step.")
@click.option("--outhalflife", type=COUNTS, help="Classic EMAs, by their half-life in samples or steps.")
@click.option("--outwindow", type=COUNTS, help="Even means over the last so many samples or steps.")
@click.option("--warmup", type=float, help="Caps a classic EMA's half-life at this share of the time.")
@click.option(
    "--outkimg", type=POSITIVE, help="When the averages end, in thousands of samples. [default: last]"
)
@click.option("--at", type=COUNT, help="When the averages end, exactly, in samples or steps.")
@click.option("--outprefix", default="phema", show_default=True, help="Starts the outputs' names.")
@click.option(
    "--format", "form", type=click.Choice(["same", "safetensors"]), default="same", show_default=True
)
@click.option(
    "--dtype", type=click.Choice(["float32", "float16", "bfloat16"]), help="Of safetensors outputs."
)
@click.option("--rank", type=POSITIVE, help="Of LoRA outputs. [default: the input's]")
@click.option("--solver", type=click.Choice(["drift", "paper"]), default="drift", show_default=True)
@click.option("--skip", is_flag=True, help="Keep outputs that are there and whole.")
@click.option("--batch", type=POSITIVE, help="Outputs in each pass over the snapshots. [default: all]")
@click.option("--device", default="cpu", show_default=True, help="Where the matrix product runs.")
@read_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@_without_garbage_collection()
def command(indir: str, outkimg: int | None, warmup: float | None, as_json: bool, **given: Any) -> None:
    """Make averages of any length from snapshots or plain checkpoints."""
    from posthoc.ema.collection import SnapshotSet
    from posthoc.ema.profiles import ExponentialProfile, PowerProfile, Profile, UniformProfile
    from posthoc.ema.reconstruction import reconstruct_each

    if os.environ.get("WORLD_SIZE", "1") not in ("", "1"):
        raise PosthocError(
            "reconstruct runs as one process, which uses all cores. Start it without torchrun."
        )
    stds, decays, half_lives, windows = (
        given.pop(f"out{n}") or [] for n in ("std", "decay", "halflife", "window")
    )
    if not (stds or decays or half_lives or windows):
        raise PosthocError("say which averages to make: --outstd, --outdecay, --outhalflife or --outwindow.")
    if warmup is not None and not (decays or half_lives):
        raise PosthocError("--warmup applies only to --outdecay and --outhalflife.")
    if outkimg is not None and given["at"] is not None:
        raise PosthocError("give --outkimg or --at, not both.")
    lengths: list[Profile] = [*map(PowerProfile.from_std, stds), *map(UniformProfile, windows)]
    lengths += [ExponentialProfile(half_life, warmup) for half_life in half_lives]
    names = ("outdir", "outprefix", "at", "dtype", "rank", "solver", "skip", "batch", "device")
    settings = {name: given.pop(name) for name in names} | {"format": given.pop("form")}
    snapshots = SnapshotSet.open(indir, **given)
    lengths += [snapshots.decay_profile(decay, warmup) for decay in decays]
    if outkimg is not None:
        settings["at"] = _time_in_thousand(snapshots, outkimg)
    with click.progressbar(
        length=1000, label="averaging", file=sys.stderr, hidden=not sys.stderr.isatty()
    ) as bar:
        each = reconstruct_each(
            snapshots, lengths, progress=lambda done: bar.update(round(1000 * done) - bar.pos), **settings
        )
        results = list(each)
    _show(results, snapshots, as_json)

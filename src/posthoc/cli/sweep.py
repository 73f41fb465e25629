"""`posthoc sweep`."""

from pathlib import Path
from typing import Any

import click

from posthoc.cli.snapshot_options import read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.errors import PosthocError

_FOR_RUNS = ("calls", "budget", "minutes", "features", "feature_size", "ref")


@click.command("sweep")
@click.argument("run", metavar="RUN|CHECKPOINTS")
@click.argument("more", nargs=-1, metavar="[KEY=VALUE|CHECKPOINTS]...")
@click.option(
    "--calls", type=click.IntRange(min=1), help="The most network calls that a sample may cost. Default: 16."
)
@click.option("--out", type=click.Path(path_type=Path), help="A folder for the results. Default: RUN.")
@click.option("--budget", metavar="IMAGES", help="Images the search may generate, such as 50k. Default: 8k.")
@click.option("--minutes", type=click.FloatRange(min=0, min_open=True), help="Time the search may take.")
@click.option(
    "--metric",
    metavar="NAME",
    help="mmd, frechet, kid, loss (held-out) or FILE.py:NAME; for a classifier, loss or accuracy.",
)
@click.option("--features", metavar="NAME", help="As for `posthoc eval`. Default: a small DINOv2.")
@click.option("--feature-size", type=int, metavar="PX", help="The size that the features' network sees.")
@click.option("--ref", metavar="IMAGES|STATS", help="The real data; an EDM2 run needs it.")
@click.option(
    "--text", metavar="FILE", help="Checkpoints: held-out text, for a language model or its adapter."
)
@click.option(
    "--context", type=int, metavar="TOKENS", help="With --text: the pieces' length. Default: up to 256."
)
@click.option(
    "--data", metavar="PATH", help="Checkpoints: held-out images, for a classifier or diffusion model."
)
@click.option("--caption", metavar="TEXT", help="With --data: one caption for all images.")
@click.option("--score", metavar="FILE.py:NAME", help="Checkpoints: your function of a state dict.")
@click.option(
    "--examples",
    type=int,
    metavar="N",
    help="With --score: it also takes indices below N. With --data: draws of noise, by default 384.",
)
@click.option(
    "--confirm", metavar="FILE.py:NAME", help="With --score: the same on other data, for the winner."
)
@click.option("--recompute", metavar="FILE.py:NAME", help="With --score: renews a state dict's BatchNorm.")
@click.option("--command", metavar="'CMD {}'", help="Checkpoints: a program that prints the score of a path.")
@click.option("--minimize", is_flag=True, help="With --score or --command: lower is better.")
@click.option("--maximize", is_flag=True, help="With --score or --command: higher is better.")
@click.option("--base", metavar="MODEL", help="Checkpoints: the model that the fine-tune started from.")
@click.option("--soup", is_flag=True, help="Checkpoints: also average across several runs from one start.")
@click.option("--passes", type=float, help="Checkpoints: the budget, in passes over the data. Default: 15.")
@read_options
@click.option("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N.")
@click.option("--json", "as_json", is_flag=True, help="Print sweep.json in place of the table.")
def command(
    run: str, more: tuple[str, ...], out: Path | None, device: str, as_json: bool, **options: Any
) -> None:
    """Find a run's best weights, sampler and guidance, or the best average of anyone's checkpoints.

    Writes best/, sweep.json and report.html. The same command again resumes.

    For a run, overrides change its config for this sweep, and what they set stays fixed:
    `sample.solver=euler sweep.guidance=1,1.5,2`.

    Checkpoints need --out, and one of --text, --data, --score and --command. The result has their form.
    """
    from posthoc.models.run import is_run

    given = {name: value for name, value in options.items() if value is not None and value is not False}
    for_checkpoints = [name for name in given if name not in (*_FOR_RUNS, "metric")]
    if is_run(Path(run)) or not (for_checkpoints or Path(run).exists()):
        from posthoc.run import Run

        _refuse(for_checkpoints, f"other trainers' checkpoints, and {run} is a run")
        minutes = given.pop("minutes", None)
        record = Run.open(run, device=device).sweep(
            more, out=out, time_limit=minutes and 60 * minutes, **given
        )
    else:
        _refuse(
            [name for name in given if name in _FOR_RUNS],
            f"posthoc's and EDM2's runs, and {run} is not a run",
        )
        record = _sweep_checkpoints(run, more, out, device, given)
    if as_json:
        say_json(record)
    else:
        print_sweep(record, out or Path(run))


def _refuse(names: list[str], purpose: str) -> None:
    flags = {option.name: option.opts[0] for option in command.params}
    if names:
        raise PosthocError(f"{flags[names[0]]} is for {purpose}.")


def _sweep_checkpoints(
    path: str, more: tuple[str, ...], out: Path | None, device: str, options: dict[str, Any]
) -> dict[str, Any]:
    if out is None:
        raise PosthocError(
            f"{path} is not a run. To sweep it as a folder of checkpoints, give --out DIR and one of "
            "--text, --data, --score and --command."
        )
    if override := next((word for word in more if "=" in word and not Path(word).exists()), None):
        raise PosthocError(f"'{override}' changes a run's config, and {path} is not a run.")
    if options.pop("minimize", False):
        if "maximize" in options:
            raise PosthocError("give --minimize or --maximize, not both.")
        options["maximize"] = False
    from posthoc.search.checkpoints.sweep import sweep_checkpoints

    options.setdefault("skip_bad", False)  # Messages then name the flag.
    return sweep_checkpoints([path, *more], out, device=device, **options)


def print_sweep(record: dict[str, Any], folder: Path) -> None:
    from posthoc.report.tables import final_table

    winner, tried = record["winner"], len(record["rounds"][0])
    if "passes" in record:
        say(f"\nThe search tried {tried:,} candidates, in {record['passes']:.3g} passes over the data.")
        fresh = ", on data that the search never saw" if record["fresh"] else ""
        say(f"The winner and the baselines{fresh}{', with 95% intervals' if winner['margin'] else ''}:\n")
    else:
        say(f"\nThe search tried {tried:,} settings on {record['spent']:,} samples.")
        say(
            f"The finalists and the baselines, on {winner['samples']:,} fresh samples each, "
            "with 95% intervals:\n"
        )
    say_table(*final_table(record, labels="passes" in record))
    say(f"\nWinner: {winner['label']}")
    for note in record["notes"]:
        say(note)
    say(f"\nBest model: {folder / record.get('best', 'best')}\nReport: {folder / 'report.html'}")

"""`posthoc train`."""

from pathlib import Path
from time import monotonic

import click

from posthoc.cli.terminal import say
from posthoc.recipes import recipe_summaries


class _WithRecipes(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Recipes"):
            formatter.write_dl(list(recipe_summaries().items()))


@click.command("train", cls=_WithRecipes)
@click.argument("recipe", metavar="RECIPE|FILE.yaml")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option(
    "--out", type=click.Path(path_type=Path), help="The run's folder. The same --out again resumes."
)
@click.option("--minutes", type=float, help="Fit the network, the training and the sweep to this time.")
@click.option("--check", is_flag=True, help="Check everything, say what would be trained, and stop.")
@click.option("--print-config", is_flag=True, help="As --check, but print the whole config as YAML.")
def command(
    recipe: str,
    overrides: tuple[str, ...],
    out: Path | None,
    minutes: float | None,
    check: bool,
    print_config: bool,
) -> None:
    """Train a model, then sweep it.

    Overrides change the config, as in `posthoc train diffusion data.path=my-images train.seed=1`.
    Durations count samples. Ctrl-C and SIGTERM save before they stop.
    """
    # The imports are part of the time that --minutes gives.
    began = monotonic()
    from posthoc.launch import Launch
    from posthoc.launch.sizing import Allowance

    launch = Launch.read(recipe, overrides, None if minutes is None else Allowance(minutes, began))
    if print_config:
        comments = "\n".join(f"# {line}" for line in launch.check())
        say(f"{launch.config.to_yaml()}{comments}")
        return
    if check:
        say("Ready: " + "\n".join(launch.check()))
        return
    from posthoc.cli.sweep import print_sweep

    run = launch.train_and_sweep(out, show=True)
    if run.last_sweep:
        print_sweep(run.last_sweep, run.path)
    elif run.is_swept:
        best, report = run.path / "best", run.path / "report.html"
        say(f"Already swept; `posthoc sweep` searches again.\nBest model: {best}\nReport: {report}")

"""`posthoc sweep`."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import click

from posthoc.cli.snapshot_options import read_options
from posthoc.cli.terminal import say, say_json, say_table
from posthoc.errors import PosthocError
from posthoc.limits import MAX_CALLS


@click.command("sweep")
@click.argument("run", metavar="RUN|PIPELINE|CHECKPOINTS")
@click.argument("more", nargs=-1, metavar="[KEY=VALUE|CHECKPOINTS]...")
@click.option(
    "--calls",
    type=click.IntRange(1, MAX_CALLS),
    help="The most network calls that a sample may cost. Default: 16, or 8 steps of a pipeline.",
)
@click.option("--out", type=click.Path(path_type=Path), help="A folder for the results. Default: RUN.")
@click.option("--budget", metavar="IMAGES", help="Images to generate, such as 50k. Default: 8k; LoRAs: 240.")
@click.option("--minutes", type=click.FloatRange(min=0, min_open=True), help="Time the search may take.")
@click.option(
    "--metric",
    metavar="NAME",
    help="mmd, frechet, kid, loss (held-out) or FILE.py:NAME; for a classifier, loss, accuracy or f1; "
    "with --command, a key of its JSON.",
)
@click.option("--features", metavar="NAME", help="As for `posthoc eval`. Default: a small DINOv2.")
@click.option("--feature-size", type=int, metavar="PX", help="The size that the features' network sees.")
@click.option("--ref", metavar="IMAGES|STATS", help="The real data; an EDM2 run needs it.")
@click.option("--text", metavar="FILE", help="Checkpoints: held-out prose, chats, pairs or labelled texts.")
@click.option(
    "--lm-eval", metavar="TASKS", help="Checkpoints: lm-eval's tasks or YAML files, with commas between."
)
@click.option(
    "--context", type=int, metavar="TOKENS", help="The most tokens of an example. Default: the model's own."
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
@click.option(
    "--takes", metavar="weights|path|model", help="With --score: what it is given. Default: weights."
)
@click.option("--recompute", metavar="FILE.py:NAME", help="With --score or --command: renews BatchNorm.")
@click.option("--command", metavar="'CMD {}'", help="Checkpoints: a program that prints the score of a path.")
@click.option("--timeout", metavar="TIME", help="With a program of yours: the limit of one run, such as 30m.")
@click.option("--minimize", is_flag=True, help="With --score or --command: lower is better.")
@click.option("--maximize", is_flag=True, help="With --score or --command: higher is better.")
@click.option("--base", metavar="MODEL", help="Checkpoints: the model that the fine-tune started from.")
@click.option(
    "--prompts", metavar="FILE", help="What to draw. Default: built-in ones, with a LoRA's trigger."
)
@click.option(
    "--trigger", metavar="WORDS", help="LoRAs: their trigger words. Default: those of the captions."
)
@click.option("--draw", metavar="'CMD {} {out}'", help="LoRAs: a program that draws with one into a folder.")
@click.option("--held-out", metavar="IMAGES", help="LoRAs: unseen pictures, whose loss prunes checkpoints.")
@click.option("--steps", type=int, help="The pipeline's steps: 25 for LoRAs, 32 for a fit's teacher.")
@click.option("--guidance", type=float, help="The pipeline's guidance. Default: its own.")
@click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="A pipeline's other settings.")
@click.option("--soup", is_flag=True, help="Checkpoints: also average across several runs from one start.")
@click.option(
    "--passes", type=float, help="Checkpoints: the budget, in passes over the data. Default: 8 to 15."
)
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

    A diffusers pipeline needs --out, and gets a sampler fitted to --calls. Its overrides are
    those of sampling: `guidance=4 height=768`.

    LoRAs need --out, --data with their training pictures, and --base or --draw. They are judged by what they
    draw; --metric loss takes --data for held-out pictures, and ranks by those.

    Other checkpoints need --out, and one of --text, --data, --lm-eval, --score and --command.
    The result has their form.
    """
    given = {
        name: value for name, value in options.items() if not any(value is no for no in (None, False, ()))
    }
    asked = _Asked(run, more, out, device, given)
    kind = next(kind for kind in _KINDS if kind.claims(asked))
    _check_flags(kind, asked)
    record = kind.sweep(asked)
    if as_json:
        say_json(record)
    else:
        print_sweep(record, out or Path(run))


@dataclass(frozen=True)
class _Asked:
    path: str
    more: tuple[str, ...]
    out: Path | None
    device: str
    flags: dict[str, Any]
    """The others that were given, by their parameters' names."""


@dataclass(frozen=True)
class _Kind:
    one: str
    many: str
    """What it sweeps, as in "X is a run" and "that flag is for runs"."""
    claims: Callable[[_Asked], bool]
    flags: Collection[str]
    sweep: Callable[[_Asked], dict[str, Any]]


def _check_flags(kind: _Kind, asked: _Asked) -> None:
    spelled = {option.name: option.opts[0] for option in command.params}
    for name in asked.flags:
        if name not in kind.flags:
            others = " or ".join(other.many for other in _KINDS if name in other.flags)
            raise PosthocError(f"{spelled[name]} is for {others}, and {asked.path} is {kind.one}.")


def _is_run(asked: _Asked) -> bool:
    """A path that is not there is taken for a run, unless a flag says otherwise."""
    from posthoc.models.run import is_run

    path = Path(asked.path)
    return is_run(path) or (not path.exists() and asked.flags.keys() <= _FOR_RUNS)


def _sweep_run(asked: _Asked) -> dict[str, Any]:
    from posthoc.run import Run

    flags = dict(asked.flags)
    minutes = flags.pop("minutes", None)
    run = Run.open(asked.path, device=asked.device)
    overrides = list(asked.more)
    if "prompts" in flags:
        from posthoc.data.prompts import read_prompts

        # In a config, ${ begins a reference to another key.
        prompts = [prompt.replace("${", "\\${") for prompt in read_prompts(flags.pop("prompts"))]
        overrides.append(f"sample.prompts={json.dumps(prompts, ensure_ascii=False)}")
        flags.setdefault("metric", "likeness")
    return run.sweep(overrides, out=asked.out, time_limit=minutes and 60 * minutes, **flags)


def _is_judged_by_pictures(asked: _Asked) -> bool:
    """Adapters with --data and a pipeline are, unless a flag is one of the sweep by loss."""
    flags = asked.flags
    if flags.keys() & {"draw", "prompts", "trigger", "held_out"} or flags.get("metric") == "likeness":
        return True
    if "data" not in flags or "base" not in flags or "metric" in flags or not flags.keys() <= _FOR_LORAS:
        return False
    from posthoc.search.loras.entry import holds_adapters

    reading = {name: value for name, value in flags.items() if name in _READING}
    return holds_adapters(asked.path, flags["base"], reading)


def _sweep_loras(asked: _Asked) -> dict[str, Any]:
    from posthoc.config.files import parse_override
    from posthoc.search.loras.entry import sweep_loras

    flags = dict(asked.flags)
    if asked.out is None or "data" not in flags:
        raise PosthocError(
            "a sweep of LoRAs needs --out DIR, and --data with the pictures that they learned."
        )
    if asked.more:
        raise PosthocError(
            f"'{asked.more[0]}' is one too many. Give one folder of LoRAs, and settings by --set."
        )
    metric = flags.pop("metric", "likeness")
    if metric != "likeness":
        raise PosthocError(f"--metric is {metric}, but the other flags ask to judge LoRAs by their pictures.")
    settings = dict(map(parse_override, flags.pop("changes", ())))
    settings |= {name: flags.pop(name) for name in ("steps", "guidance") if name in flags}
    minutes = flags.pop("minutes", None)
    flags |= {"settings": settings, "time_limit": minutes and 60 * minutes}
    return sweep_loras(asked.path, asked.out, device=asked.device, **flags)


def _is_pipeline(asked: _Asked) -> bool:
    """Or another finished model. A trainer's folder may be a pipeline too, and is then told by its flags."""
    if not asked.flags.keys() <= _FOR_RUNS | {"steps", "guidance", "changes"}:
        return False
    from posthoc.models.run import is_run
    from posthoc.tasks.model_folder import is_model_folder

    path = Path(asked.path).expanduser()
    if is_run(path):
        return False
    if is_model_folder(path) or is_model_folder(path / "best") or path.suffix == ".pkl":
        return True
    if path.is_dir() and not (path / "model_index.json").is_file():
        return False
    from posthoc.families.pipelines.opening import opens_as_pipeline

    return opens_as_pipeline(asked.path)


def _sweep_pipeline(asked: _Asked) -> dict[str, Any]:
    if asked.out is None:
        raise PosthocError(f"{asked.path} is a finished model. Give --out DIR for its sweep's results.")
    from posthoc.config.files import parse_override
    from posthoc.search.finished.sweep import sweep_pipeline

    flags = dict(asked.flags)
    overrides = map(parse_override, [*asked.more, *flags.pop("changes", ())])
    settings = {key.removeprefix("sample."): value for key, value in overrides}
    if named := settings.keys() & {*_FOR_RUNS, "out", "device"}:
        raise PosthocError(f"{min(named)} is no setting of the sampler. Give it as --{min(named)}.")
    return sweep_pipeline(asked.path, asked.out, device=asked.device, **settings | flags)


def _sweep_checkpoints(asked: _Asked) -> dict[str, Any]:
    if asked.out is None:
        raise PosthocError(
            f"{asked.path} is not a run. To sweep it as a folder of checkpoints, give --out DIR and one of "
            "--text, --data, --lm-eval, --score and --command."
        )
    for word in asked.more:
        if "=" in word and not Path(word).exists():
            raise PosthocError(f"'{word}' changes a run's config, and {asked.path} is not a run.")
    flags = dict(asked.flags)
    if flags.pop("minimize", False):
        if "maximize" in flags:
            raise PosthocError("give --minimize or --maximize, not both.")
        flags["maximize"] = False
    from posthoc.search.checkpoints.sweep import sweep_checkpoints

    return sweep_checkpoints([asked.path, *asked.more], asked.out, device=asked.device, **flags)


_FOR_RUNS = {"calls", "budget", "minutes", "metric", "features", "feature_size", "ref", "prompts"}
_READING = {str(option.name) for option in cast(click.Command, read_options(click.Command("reading"))).params}
_ONLY_FOR_LORAS = {"trigger", "draw", "held_out", "steps", "guidance", "changes"}
_FOR_LORAS = (
    _ONLY_FOR_LORAS | _READING | _FOR_RUNS - {"calls", "ref"} | {"data", "base", "caption", "timeout"}
)
_FOR_CHECKPOINTS = {str(option.name) for option in command.params} - _FOR_RUNS - _ONLY_FOR_LORAS | {"metric"}
_FOR_PIPELINES = _FOR_RUNS - {"metric"} | {"steps", "guidance", "changes"}
_KINDS = (
    _Kind("a finished model", "pipelines and model folders", _is_pipeline, _FOR_PIPELINES, _sweep_pipeline),
    _Kind("a run", "posthoc's and EDM2's runs", _is_run, _FOR_RUNS, _sweep_run),
    _Kind("judged by its pictures", "LoRAs", _is_judged_by_pictures, _FOR_LORAS, _sweep_loras),
    _Kind("not a run", "other trainers' checkpoints", lambda _: True, _FOR_CHECKPOINTS, _sweep_checkpoints),
)
"""The first that claims what was asked for sweeps it."""


def print_sweep(dumped: dict[str, Any], folder: Path) -> None:
    from posthoc.report.record import Record
    from posthoc.report.tables import final_table, headline

    record = Record.model_validate(dumped)
    winner, tried = record.winner, len(record.rounds[0]) if record.rounds else 0
    if record.warning:
        say(f"\n{record.warning}")
    say(f"\n{headline(record)}\n")
    if record.passes is not None:
        say(f"The search tried {tried:,} candidates, in {record.passes:.3g} passes over the data.")
    elif tried:
        say(f"The search tried {tried:,} settings on {record.spent:,} samples.")
    data = f"{winner.samples:,} samples each" if winner.samples else "data"
    fresh = f", on {data} that the search never saw" if record.fresh else ""
    say(f"The winner and the baselines{fresh}{', with 95% intervals' if winner.margin else ''}:\n")
    # A run's labels list a whole sampler, which would not fit.
    say_table(*final_table(record, labels=not record.curve))
    say(f"\nWinner: {winner.label}")
    for note in record.notes:
        if note != record.warning:
            say(note)
    say(f"\nBest model: {folder / record.best}\nReport: {folder / 'report.html'}")

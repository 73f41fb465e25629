"""The public interface. At a release, run this file to record it in interface-VERSION.yaml."""

import dataclasses
import inspect
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin

import click
import yaml
from pydantic import BaseModel

import posthoc
from posthoc.cli import app
from posthoc.config.run import RunConfig
from posthoc.tasks import BUILT_IN_TASKS

RECORDS = sorted(Path(__file__).parent.glob("interface-*.yaml"))

# Beside each module's `__all__`: what the docs show. A class brings the members that are named here.
DOCUMENTED = {
    "posthoc.Averager": "update save capture applied state_dict load_state_dict",
    "posthoc.Step": "log",
    "posthoc.tasks.base.Task": (
        "ModelConfig LossConfig SampleConfig phases sample main noise takes_guide takes_prompts image_shape "
        "source_shape noise_shape segments preview diagnose search_space calls held_out_loss after_step "
        "prepare facts"
    ),
    "posthoc.Run": "open sweep model summary is_swept",
    "posthoc.Estimate": "mean_of",
    "posthoc.Metric": "measure",
    "posthoc.SolverConfig": "visited_sigmas",
    "posthoc.ema.collection.SnapshotSet": "open",
    "posthoc.ema.compaction.compact": "",
    "posthoc.ema.writing.write_average": "",
    "posthoc.data.config.DataConfig": "",
    "posthoc.data.cutouts.composite": "",
    "posthoc.data.cutouts.gaussian_blob": "",
    "posthoc.data.cutouts.outline": "",
    "posthoc.data.cutouts.scale_subject": "",
    "posthoc.data.encoded.encode_captions": "",
    "posthoc.data.encoded.encode_images": "",
    "posthoc.data.sources.open_data": "",
    "posthoc.data.stream.Stream": "batches",
    "posthoc.data.vae.Vae": "load cached",
    "posthoc.ema.reconstruction.reconstruct_each": "",
    "posthoc.integrations.lightning.PosthocCallback": "",
    "posthoc.integrations.transformers.PosthocCallback": "",
    "posthoc.schema.Section": "replace",
    "posthoc.seeding.Noise": "fork uniform normal gumbel integers",
}
# Users are handed these by the function beside each, so their members are public and their modules are not.
RETURNED = {
    "Model": ("posthoc.load", "sample save with_settings followed_by calls fps blueprint task"),
    "SweepResult": ("posthoc.sweep", "std at options score weights record"),
    "Reconstruction": ("posthoc.ema.reconstruction.reconstruct_each", "profile predicted_error weights path"),
    "PendingSnapshots": ("posthoc.Averager.capture", "write"),
}
# The docs never call these classes themselves.
ONLY_OPENED = ("posthoc.Run", "posthoc.Model", "posthoc.ema.collection.SnapshotSet")


def commands(command=app, name="posthoc"):
    """For each command, its flags, the values that they offer, and its arguments by position."""
    words = []
    for position, parameter in enumerate(p for p in command.params if isinstance(p, click.Argument)):
        words += [f"argument {position}", *([f"many of {position}"] if parameter.nargs < 0 else [])]
    for option in (p for p in command.params if isinstance(p, click.Option)):
        for flag in option.opts + option.secondary_opts:
            words.append(flag if option.is_flag else f"{flag}=")
            words += [f"{flag}={choice}" for choice in getattr(option.type, "choices", ())]
    found = {name: words}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for child in command.list_commands(context):
            found |= commands(command.get_command(context, child), f"{name} {child}")
    return found


def keys(annotation, key=""):
    """The dotted keys under a config section, and `key=value` for each value of a fixed choice."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            child = f"{key}.{field.alias or name}".lstrip(".")
            yield child
            yield from keys(field.annotation, child)
    elif get_origin(annotation) is Literal:
        yield from (f"{key}={value}" for value in get_args(annotation))
    else:
        for argument in get_args(annotation):
            yield from keys(argument, key)


def config_keys():
    found = {"any task": list(dict.fromkeys(keys(RunConfig)))}
    for name, target in BUILT_IN_TASKS.items():
        task = resolve_name(target)
        sections = {"model": task.ModelConfig, "loss": task.LossConfig, "sample": task.SampleConfig}
        found[name] = list(dict.fromkeys(key for part, cls in sections.items() for key in keys(cls, part)))
    return found


def recipes():
    return sorted(path.stem for path in Path(posthoc.__file__).with_name("recipes").glob("*.yaml"))


def arguments(name):
    """As in a signature, with `=` after each optional argument. None for what is not called."""
    head, _, member = name.partition(".")
    if head in RETURNED:
        owner = inspect.unwrap(resolve_name(RETURNED[head][0])).__globals__[head]
        if member in {field.name for field in dataclasses.fields(owner)}:
            return None
        found = getattr(owner, member)
    else:
        found = resolve_name(name)
    if (
        name in ONLY_OPENED
        or not callable(found)
        or (isinstance(found, type) and issubclass(found, Exception | BaseModel))
    ):
        return None
    words = []
    for parameter in inspect.signature(found).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word[0] == "*" for word in words):
            words.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        words.append(stars + parameter.name + ("" if parameter.default is parameter.empty else "="))
    return words


def python_names():
    modules = (posthoc, posthoc.distributed, posthoc.media)
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    for name, members in DOCUMENTED.items():
        names += [name, *(f"{name}.{member}" for member in members.split())]
    for name, (_, members) in RETURNED.items():
        names += [f"{name}.{member}" for member in members.split()]
    return {name: arguments(name) for name in names}


if __name__ == "__main__":
    record = {"commands": commands(), "keys": config_keys(), "recipes": recipes(), "python": python_names()}
    heading = f"# What posthoc {posthoc.__version__} offers. Written by interface.py; nothing here may go.\n"
    Path(__file__).with_name(f"interface-{posthoc.__version__}.yaml").write_text(
        heading + yaml.safe_dump(record, default_flow_style=None, sort_keys=False, width=110)
    )

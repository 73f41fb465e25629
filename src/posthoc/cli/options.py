"""Options that several commands share."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from posthoc.errors import PosthocError
from posthoc.limits import MAX_SAMPLES

if TYPE_CHECKING:
    from posthoc.tasks.model import Model

F = TypeVar("F", bound=Callable[..., Any])

_MODEL_OPTIONS = (
    click.option("--std", help="For a run: this EMA length, or 'plain', in place of the best."),
    click.option("--at", help="For a run: the stopping point, in samples."),
    click.option(
        "--calls", type=click.IntRange(min=1), help="For a sweep: its best setting within this cost."
    ),
    click.option("--guidance", type=float, help="The guidance weight; 1 is off."),
    click.option("--guide", metavar="MODEL", help="A weaker or unconditional model to guide by."),
    click.option("--guide-at", help="Autoguidance: guide by the same run at this earlier time."),
    click.option("--guide-std", help="The guide's EMA length."),
    click.option(
        "--then",
        multiple=True,
        metavar="MODEL",
        help="A model, such as an enlarger, to pass the samples on to.",
    ),
    click.option("--steps", type=int, help="The sampler's steps."),
    click.option("--set", "changes", multiple=True, metavar="KEY=VALUE", help="Any other sampler setting."),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "bf16", "fp16"]),
        help="What the networks compute in. By default, as in training.",
    ),
    click.option("--device", default="auto", help="auto, cpu, mps, cuda or cuda:N."),
)


MODEL_CHOICES = (
    *("std", "at", "calls", "guidance", "guide", "guide_at", "guide_std"),
    *("then", "steps", "changes", "precision", "device"),
)
"""The names under which a command gets those options."""


def model_options(command: F) -> F:
    """Adds the options that `open_chosen_model` takes."""
    for option in reversed(_MODEL_OPTIONS):
        command = option(command)
    return command


def open_chosen_model(
    name: str,
    *,
    std: str | None,
    at: str | None,
    calls: int | None,
    guide: str | None,
    guide_at: str | None,
    guide_std: str | None,
    then: tuple[str, ...],
    changes: tuple[str, ...],
    device: str,
    base: str | None = None,
    force_base: bool = False,
    **settings: Any,
) -> "Model":
    """Join the other ranks, if any, and open the model with the sampler settings that were given."""
    from posthoc import distributed
    from posthoc.config.files import parse_override
    from posthoc.models.open import load

    given = dict(map(parse_override, changes)) | {
        key: value for key, value in settings.items() if value is not None
    }
    distributed.start(device)
    guiding: dict[str, Any] = {"guide": guide, "guide_at": guide_at, "guide_std": guide_std}
    model = load(
        name,
        std=std,
        at=at,
        calls=calls,
        base=base,
        force_base=force_base,
        then=then,
        device=device,
        **guiding,
    )
    model = model.with_settings(**given)
    if (
        (guide or guide_at or guide_std)
        and model.task.takes_guide
        and "guidance" not in given
        and getattr(model.settings, "guidance", 1) == 1
    ):
        raise PosthocError("a guide does nothing at weight 1. Add --guidance, for instance --guidance 2.")
    return model


def parse_seeds(text: str) -> list[int]:
    """`0-63` or `1,5,10-12`."""
    seeds: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", part, re.ASCII)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span:
            raise PosthocError(
                f"--seeds: '{part}' is neither a seed nor a rising range. Write it like 0-63 or 1,5,7."
            )
        if len(seeds) + len(span) > MAX_SAMPLES:
            raise PosthocError(f"--seeds names more than {MAX_SAMPLES:,} seeds.")
        seeds += span
    return list(dict.fromkeys(seeds)) if "," in text else seeds

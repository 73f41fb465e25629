"""`posthoc data`: check, pack and encode data sets."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from posthoc.cli.terminal import say, say_json
from posthoc.errors import PosthocError, first_few
from posthoc.limits import MAX_TEXT_LENGTH

if TYPE_CHECKING:
    from posthoc.data.config import DataConfig

_SHOWN = 12


@click.group("data")
def command() -> None:
    """Check, pack or encode a data set.

    PATH is anything that data.path takes. Any other key of the data: section may follow it, as in
    data.flip=true or data.background=black.
    """


def _takes_data(function: Callable[..., None], sizes: bool = False) -> Callable[..., None]:
    size = "The size to crop and resize to." + " Clips take it twice, for both stages." * sizes
    for parameter in (
        click.option("--workers", type=click.IntRange(0, 256), help="Threads that decode. [default: cores]"),
        click.option("--channels", type=int, help="1, 3 or 4. [default: 1 if all is grey, else 3]"),
        click.option("--resolution", metavar="N|HxW|native", multiple=sizes, help=size),
        click.argument("overrides", nargs=-1, metavar="[data.KEY=VALUE]..."),
        click.argument("path"),
    ):
        function = parameter(function)
    return function


_skip_bad = click.option("--skip-bad", is_flag=True, help="Leave out unusable files.")
_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def _config(path: str, overrides: Sequence[str], **options: Any) -> "DataConfig":
    from posthoc.config.files import apply_overrides
    from posthoc.data.config import DataConfig

    values = apply_overrides({}, [override.removeprefix("data.") for override in overrides])
    if refused := sorted(values.keys() & {"path", "sets", "target", "holdout"}):
        raise PosthocError(f"data.{refused[0]} has no use here: `posthoc data` works on all of one PATH.")
    given = {key: value for key, value in options.items() if value is not None and value is not False}
    return DataConfig.parse({**values, **given, "path": path}, "data")


def _shape(sizes: dict[str, int | None]) -> str:
    return ", ".join(f"{key} {value}" for key, value in sizes.items() if value)


def _print_report(report: dict[str, Any]) -> None:
    classes = zip(report["classes"], report["class_counts"], strict=True)
    sizes = [f"{size['height']}x{size['width']} ({size['count']:,})" for size in report["sizes"]]
    duplicates = [" = ".join(group[:3]) + " = ..." * (len(group) > 3) for group in report["duplicates"]]
    output = report["output"]
    rows = {
        report["kind"]: f"{report['images']:,} usable",
        "classes": first_few([f"{name} ({count:,})" for name, count in classes], _SHOWN),
        "captions": report["captions"] and f"{report['captions']:,}",
        "sizes": first_few(sizes, _SHOWN),
        "model sees": output and _shape(output),
        **({"source": _shape(report["source"])} if "source" in report else {}),
        "conversions": ", ".join(f"{change} ({count:,})" for change, count in report["conversions"].items()),
        "duplicates": first_few(duplicates, _SHOWN),
        "sheet": report["sheet"],
        "unused": len(report["unused"]),
        "problems": len(report["problems"]),
    }
    say(report["path"])
    for heading, value in rows.items():
        say(f"  {heading:<12} {value or 'none'}")
    for problem in report["problems"]:
        say(f"    {problem['path']}: {problem['reason']}")
    for note in report["notes"]:
        say(f"note: {note}")


@command.command()
@_takes_data
@click.option("--frames", type=int, help="Read clips, of this many frames.")
@click.option("--sheet", type=click.Path(path_type=Path), help="The contact sheet. [default: in the cache]")
@click.option("--strict", is_flag=True, help="Fail if there is any problem.")
@_json
def check(sheet: Path | None, strict: bool, as_json: bool, **source: Any) -> None:
    """Read everything once, and report what a model would see and what is unusable."""
    from posthoc.data import report as reporting

    report = reporting.check(_config(**source), sheet)
    if as_json:
        say_json(report)
    else:
        _print_report(report)
    if not report["images"]:
        raise PosthocError(f"{report['path']} has nothing usable.")
    if strict and report["problems"]:
        raise PosthocError(f"{report['path']} has problems: {len(report['problems']):,}.")


@command.command()
@partial(_takes_data, sizes=True)
@click.option("--frames", type=int, help="Read clips, which must have at least this many frames.")
@click.option("--out", required=True, type=click.Path(path_type=Path), help="A .zip, or for clips a folder.")
@_skip_bad
def pack(out: Path, resolution: Sequence[str], **source: Any) -> None:
    """Crop and resize images into a zip in EDM2's layout, or videos into a folder in LongVideoGAN's."""
    from posthoc.data.pack import pack_path
    from posthoc.data.pack_clips import pack_clips

    sizes = [_config(**source, resolution=size) for size in resolution] or [_config(**source)]
    if out.suffix.lower() != ".zip":
        count, folders = pack_clips(sizes, out)
        for folder in folders:
            say(f"{folder}: {count:,} clips")
        return
    if len(sizes) > 1:
        raise PosthocError("a zip holds images of one size. Clips of several sizes go to a folder as --out.")
    dataset = pack_path(sizes[0].replace(memory=0), out)
    say(f"{out}: {len(dataset):,} images of {dataset.spec.height}x{dataset.spec.width}")


@command.command()
@_takes_data
@click.option("--vae", metavar="NAME|FOLDER", help="Cache the latents of this diffusers AutoencoderKL.")
@click.option("--edm2-pixels", is_flag=True, help="Feed the VAE pixels in [0, 1], as EDM2 does, not [-1, 1].")
@click.option("--tokenizer", metavar="MODEL", help="Cache the tokens of this tokenizer.")
@click.option("--text-encoder", metavar="NAME|FOLDER", help="Cache this model's features of the captions.")
@click.option(
    "--text-length", type=click.IntRange(2, MAX_TEXT_LENGTH), help="As model.text_length. [default: 64]"
)
@click.option("--truncate-text", is_flag=True, help="As model.truncate_text.")
@click.option("--flip", is_flag=True, help="Also encode mirror images, for data.flip=true.")
@click.option("--batch", type=click.IntRange(1), help="Pictures at once. [default: by their size, up to 32]")
@click.option("--device", default="auto", show_default=True)
@_skip_bad
@_json
def encode(as_json: bool, **options: Any) -> None:
    """Cache encodings, keyed by the data and the encoder. Under torchrun, the ranks share the work."""
    from posthoc.models.encoders import Encoders

    encoders = Encoders(**{field.name: options.pop(field.name) for field in fields(Encoders)})
    items, caches = encoders.fill_cache(_config(**options, memory=0))
    if as_json:
        say_json({"items": items, "caches": caches})
        return
    for cache in caches:
        say(f"{items:,} items {'were already' if cache['reused'] else 'are now'} in {cache['path']}")

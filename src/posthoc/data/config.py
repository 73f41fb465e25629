"""The `data:` section of a config."""

import codecs
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from PIL import ImageColor
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from posthoc.data.types import FrameRate
from posthoc.limits import MAX_FRAMES
from posthoc.migrations import DataRules
from posthoc.schema import Bytes, Extended, Name, Section
from posthoc.units import parse_count

__all__ = ["DataConfig", "SetConfig"]

BUILT_IN = ("digits", "fashion-mnist")
HeldOutSplit = Literal["val", "valid", "validation", "test"]


def _anchor(written: str) -> str:
    """Absolute, so that a run finds its data from any folder. Links stay: their names tell the format."""
    path = Path(os.path.expanduser(written))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    is_local = os.path.exists(path) or re.search(r"[*{]", written)  # noqa: PTH110
    return str(path.absolute()) if is_local and written not in BUILT_IN and "://" not in written else written


def parse_color(value: Any) -> tuple[int, int, int]:
    """A name, `#rrggbb`, one grey level or three levels."""
    levels = [value] * 3 if type(value) is int else value
    if isinstance(value, str):
        try:
            levels = ImageColor.getrgb(value)[:3]
        except ValueError:
            levels = None
    if isinstance(levels, list | tuple) and [type(v) is int and 0 <= v <= 255 for v in levels] == [True] * 3:
        return levels[0], levels[1], levels[2]
    raise ValueError(f"{value!r} is not a colour. Write it like white, '#ff8800' or [255, 136, 0].")


def _parse_resolution(value: Any) -> Any:
    if value is None or value == "native":
        return value
    sides = value if isinstance(value, list | tuple) else re.split("[xX]", str(value))
    if len(sides) not in (1, 2) or not all(str(s).isdecimal() and 1 <= int(s) <= 8192 for s in sides):
        raise ValueError(f"{value!r} is not a size from 1 to 8192. Write it like 64, 36x64 or native.")
    return int(sides[0]) if len(sides) == 1 else (int(sides[0]), int(sides[1]))


def _parse_size(value: Any) -> Any:
    size = _parse_resolution(value)
    if size == "native":
        raise ValueError("leave it out to keep the ratio of the files' sizes, or write it like 16 or 36x64.")
    return (size, size) if isinstance(size, int) else size


def _parse_spacing(value: Any) -> tuple[int, int]:
    ends = list(value) if isinstance(value, list | tuple) else [value, value]
    if (
        len(ends) != 2
        or not all(type(end) is int for end in ends)
        or not 1 <= ends[0] <= ends[1] <= MAX_FRAMES
    ):
        raise ValueError(f"{value!r} is neither a step from 1 to {MAX_FRAMES:,} nor a range such as [1, 3].")
    return ends[0], ends[1]


def _parse_range(value: Any) -> Any:
    """A number, or the two ends between which each sample draws one."""
    if isinstance(value, list | tuple):
        if len(value) != 2 or not all(type(end) in (int, float) for end in value) or value[0] > value[1]:
            raise ValueError(f"{value!r} is neither a number nor a rising range such as [0.5, 1].")
        return tuple(value)
    return value


def _within(value: float | tuple[float, float], most: float) -> float | tuple[float, float]:
    if not all(0 < end <= most for end in (value if isinstance(value, tuple) else (value,))):
        raise ValueError(f"it is {value}, but it should be above 0 and at most {most:g}.")
    return value


def _parse_holdout(value: Any) -> Any:
    """A share, a percentage, a count, a split or `auto`."""
    if value in ("auto", *get_args(HeldOutSplit)):
        return value
    if not isinstance(value, str):
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise ValueError(f"{value!r} is not a share or a count. Write it like 10%, 0.1 or 50.")
        return value
    text = value.strip()
    if not text.endswith("%"):
        return float(text) if re.fullmatch(r"0?\.\d+", text) else _parse_holdout(parse_count(text))
    percent = text.removesuffix("%").strip().replace(",", ".")
    if not re.fullmatch(r"\d{1,2}(\.\d+)?", percent):
        raise ValueError(f"{value!r} is not a share below 100%. Write it like 10%, 0.1 or, as a count, 50.")
    return float(f"{percent}e-2")


def _check_encoding(name: str) -> str:
    try:
        bytes(4).decode(name)
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not a known encoding. Write it like cp1252, cp1251 or gbk.") from None
    return codecs.lookup(name).name


Color = Annotated[tuple[int, int, int], BeforeValidator(parse_color)]
DataPath = Annotated[Name, AfterValidator(_anchor)]
Resolution = Annotated[int | tuple[int, int] | Literal["native"] | None, BeforeValidator(_parse_resolution)]
Range = Annotated[float | tuple[float, float], BeforeValidator(_parse_range)]
ViewNumber = Annotated[int, Field(ge=0, le=5)]


class ScaleSubject(Section):
    factor: Range

    @field_validator("factor")
    @classmethod
    def _in_range(cls, factor: float | tuple[float, float]) -> float | tuple[float, float]:
        return _within(factor, 16)


class Contour(Section):
    """CRM's stroke: a line centred on the silhouette's edge, over the subject."""

    color: Annotated[
        tuple[int, int, int] | Literal["random"],
        BeforeValidator(lambda value: value if value == "random" else parse_color(value)),
    ] = "random"
    width: Range = 1.0
    probability: float = Field(1.0, ge=0, le=1)
    reference_only: bool = False
    """Of objects: the targets stay clean, so the model learns to distrust its input's edge."""

    @field_validator("width")
    @classmethod
    def _in_range(cls, width: float | tuple[float, float]) -> float | tuple[float, float]:
        return _within(width, 64)


class Outline(Section):
    color: Color = (0, 0, 0)
    width: int = Field(1, ge=0, le=256)


class Composite(Section):
    color: Annotated[
        tuple[int, int, int] | Literal["random", "random_grey"],
        BeforeValidator(lambda value: value if value in ("random", "random_grey") else parse_color(value)),
    ] = (255, 255, 255)


class Blob(Section):
    sigma: float = Field(0.2, gt=0)
    keep_subject: bool = True


class Transform(Extended):
    """One step of `data.transforms`: exactly one of these keys."""

    added: ClassVar[tuple[str, ...]] = ("contour",)

    scale_subject: ScaleSubject | None = None
    outline: Outline | None = None
    contour: Contour | None = None
    composite: Composite | None = None
    blob: Blob | None = None

    @model_validator(mode="before")
    @classmethod
    def _allow_bare_names(cls, value: Any) -> Any:
        if isinstance(value, dict) and list(value.values()) == [None]:
            value = next(iter(value))
        return {value: {}} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_step(self) -> Self:
        if sum(step is not None for _, step in self) != 1:
            raise ValueError(
                "each entry names exactly one of scale_subject, outline, contour, composite and blob."
            )
        return self

    @property
    def is_random(self) -> bool:
        if line := self.contour:
            return line.color == "random" or isinstance(line.width, tuple) or line.probability < 1
        if self.scale_subject:
            return isinstance(self.scale_subject.factor, tuple)
        return self.composite is not None and isinstance(self.composite.color, str)


class SourceConfig(Section):
    """Where the picture that each item is to be made from comes from."""

    shrink: int | None = Field(None, ge=1, le=256)
    """The item's sides over its source's. Without a `path`, the source is the item, shrunk."""
    path: DataPath | None = None
    """Holds a file of the same name for each item."""
    ending: str = ""
    """What those names go on with, such as `x4`."""
    resolution: Annotated[tuple[int, int] | None, BeforeValidator(_parse_size)] = None
    channels: Literal[1, 3, 4] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.shrink or self.path or self.resolution):
            raise ValueError("give shrink, as in data.source.shrink=4, or path; or set data.source=null.")
        if self.shrink and self.resolution:
            raise ValueError("shrink and resolution both give the sources' size. Set one of them to null.")
        if not self.path and (self.ending or self.channels):
            raise ValueError("ending and channels are for sources that are read from a path.")
        return self


class _SetOptions(Extended):
    """What may differ between the sets of one run."""

    added: ClassVar[tuple[str, ...]] = ("source", "objects", "references", "fps")

    path: DataPath | None = None
    target: str | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    subset: str | None = None
    """One of the `configs:` of a Hugging Face data set."""
    split: str | None = None
    """`unseen` is the validation split, or else the test split, or else all."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """Of captions and tables that are not Unicode. Without it, one is guessed for the set."""
    image_column: str | None = None
    label_column: str | None = None
    caption_column: str | None = None
    labels: bool = True
    """False ignores subfolders and stored labels."""
    captions: str | None = None
    """One caption for all, or a template with `{class}` or `{caption}`."""
    flip: bool = False
    fit: Literal["crop", "pad", "stretch"] = "crop"
    background: Color = (255, 255, 255)
    transforms: tuple[Transform, ...] = ()
    frame_spacing: Annotated[tuple[int, int], BeforeValidator(_parse_spacing)] = (1, 1)
    fps: FrameRate | None = None
    """Of the files, in place of what they state. Spacing slows it."""
    skip_bad: bool = False
    source: SourceConfig | None = None
    objects: Literal["views", "maps", False] | None = None
    """What is drawn of objects in CRM's layout. False reads their files as single pictures."""
    references: Annotated[tuple[ViewNumber, ...], Field(min_length=1)] | None = None
    """The views that may be an object's reference; by default all."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.params and not self.target:
            raise ValueError("params are given, but no target to pass them to.")
        if self.target and self.source and self.source.path:
            raise ValueError("the items of a target have no names, so source.path cannot be matched to them.")
        if any(step.composite and step.is_random for step in self.transforms[:-1]):
            raise ValueError("a random background must be the last of the transforms.")
        return self

    @property
    def reads_labels(self) -> bool:
        return self.labels or "{class}" in (self.captions or "")


class SetConfig(_SetOptions):
    """One of `data.sets`. What it leaves out comes from the `data:` section."""

    weight: float | None = Field(None, gt=0)
    _rules: DataRules = PrivateAttr(DataRules())

    @property
    def rules(self) -> DataRules:
        return self._rules

    def under(self, rules: DataRules) -> Self:
        """The same set, to be read by a stored run's rules."""
        copy = self.model_copy()
        copy._rules = rules
        return copy

    @model_serializer(mode="wrap")
    def _only_what_was_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Defaults spelled out in a saved config would stop the section's options from applying."""
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class DataConfig(_SetOptions):
    """Where the data is and how it is prepared. `sets` or `target` stands in for `path`."""

    resolution: Resolution = None
    channels: Literal[1, 3, 4] | None = None
    frames: int | None = Field(None, ge=1, le=MAX_FRAMES)
    holdout: Annotated[float | HeldOutSplit | Literal["auto"], BeforeValidator(_parse_holdout)] = 0.0
    """Items kept out of training: a share below 1, a count, a split of the data, or `auto` by its size."""
    sets: dict[str, SetConfig] = Field(default_factory=dict)
    workers: int | None = Field(None, ge=0, le=256)
    prefetch: int = Field(2, ge=1, le=64)
    memory: Bytes = 2**30
    """Bytes that each process may spend on keeping decoded images and clips."""

    def named_sets(self) -> dict[str, SetConfig]:
        """Every set with the section's options filled in. Without `sets` there is one, `main`."""
        shared = {key: getattr(self, key) for key in _SetOptions.model_fields}
        if not self.sets:
            return {"main": SetConfig(**shared)}
        shared |= {"path": None, "target": None, "params": {}}
        return {name: SetConfig(**shared | own.model_dump()) for name, own in self.sets.items()}

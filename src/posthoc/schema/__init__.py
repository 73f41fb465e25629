"""The base of every typed config section, and its error messages."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from posthoc.errors import PosthocError, printable, suggestion
from posthoc.schema.written import LATER, read_as
from posthoc.units import parse_bytes, parse_count, parse_seconds


def _not_empty(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError(f"{text!r} is not a name or a path.")
    return text


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _anchor(name: str) -> str:
    try:
        return str(Path(name).expanduser().resolve(strict=True))
    except (OSError, RuntimeError, ValueError):
        return name


Name = Annotated[str, BeforeValidator(_as_text), AfterValidator(_not_empty)]
"""Text that is not empty. Pydantic's own `min_length` refuses file names whose bytes are not UTF-8."""
Location = Annotated[Name, AfterValidator(_anchor)]
"""A local path, made absolute so that the config works from any folder, or else a Hub name or URL."""
Count = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
PositiveCount = Annotated[int, BeforeValidator(parse_count), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(parse_seconds), Field(gt=0)]
Bytes = Annotated[int, BeforeValidator(parse_bytes), Field(ge=0)]
Unchecked = Annotated[dict[str, Any], LATER]
"""A section whose class is known only later. Its values stay as they were written until then."""


class Section(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    @classmethod
    def parse(cls, values: Any, where: str = "") -> Self:
        """Check `values`, which stand under the key `where`; a mistake becomes one `PosthocError`."""
        try:
            return cls.model_validate(read_as(cls, values))
        except ValidationError as error:
            problems = error.errors()
            # A misspelt key also shows as a missing one, and the misspelling is the cause.
            problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
            raise PosthocError(_explain(cls, problem, where)) from None
        except UnicodeEncodeError as error:  # Pydantic fails on a message that quotes bytes outside UTF-8.
            raise PosthocError(f"{where or 'the config'}: {printable(error.object)}") from None

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some values changed."""
        return self.parse({**self.model_dump(exclude_unset=True), **changes})


class Extended(Section):
    """A section that gained keys after a release. While they have their defaults they are not stored.

    Fingerprints then stay as they were, and older readers can still open what does not use them.
    """

    added: ClassVar[tuple[str, ...]] = ()

    @model_serializer(mode="wrap")
    def _without_unused(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = type(self).model_fields
        unused = {key for key in self.added if getattr(self, key) == fields[key].default}
        return {key: value for key, value in dump(self).items() if key not in unused}


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _explain(section: type[BaseModel], problem: Mapping[str, Any], where: str) -> str:
    path = [where] if where else []
    known: list[str] = []
    for part in problem["loc"]:
        known = list(section.model_fields)
        if part in section.model_fields:
            section = next(_sections_in(section.model_fields[part].annotation), section)
        path.append(str(part))
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        parent = "".join(f"{part}." for part in path[:-1])
        hint = suggestion(path[-1], known).replace(" '", f" '{parent}")
        return f"unknown key '{key}'.{hint}"
    if problem["type"] == "missing":
        return f"'{key}' is not set. Give it in the config, or as {key}=VALUE."
    if problem["type"] == "value_error":
        cause = str(problem["ctx"]["error"])
        return f"{key}: {cause}" if key else cause
    if problem["type"] == "model_type":
        return f"{key} is {problem['input']!r}, but it should be a section of keys and values."
    if problem["msg"].startswith("Input "):
        return f"{key} is {problem['input']!r}, but it {problem['msg'].removeprefix('Input ')}."
    return f"{key} is {problem['input']!r}. {problem['msg']}."

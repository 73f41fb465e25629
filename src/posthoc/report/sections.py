"""What a kind of sweep adds to its report, beyond the record."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from markupsafe import Markup
from torch import Tensor

Table = tuple[list[str], list[list[str]]]
"""A header and rows."""


@dataclass
class Gallery:
    sections: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """Rows of pictures, by their section's title and their own caption."""
    captions: list[str] = field(default_factory=list)
    """The class or prompt of each place in a row."""
    fps: float | None = None


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    svg: bytes


@dataclass
class Sections:
    gallery: Gallery | None = None
    tables: Mapping[str, Table] = field(default_factory=dict)
    """By their titles."""
    plots: Sequence[Callable[[], Iterable[Plot]]] = ()
    """Each is called when the page is made, under the report's style."""
    html: Mapping[str, Markup] = field(default_factory=dict)
    """Parts with a layout of their own, by their titles. They follow the verdict."""

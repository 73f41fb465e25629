"""The folder `finalists/` beside a sweep's result, and the grid that the report makes of it."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

import jinja2
from markupsafe import Markup
from PIL import Image
from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from torch import Tensor

from posthoc.errors import PosthocError, printable
from posthoc.media.images import to_pil
from posthoc.report.record import Record, ScoredRow
from posthoc.report.sections import Sections
from posthoc.report.tables import role_of
from posthoc.search.loras.subject import stills

FOLDER = "finalists"
_SHOWN_EDGE, _COARSE_EDGE = 320, 96
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("posthoc.search.loras", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=lambda value: printable(value) if type(value) is str else value,
)


class Finalist(BaseModel):
    """What a row of `sweep.json` holds under `finalist`. The lists have an item for each picture."""

    number: NonNegativeInt
    """Its place in the sweep's own ranking, from 1, and the name of its folder. The base has 0."""
    nearest: list[NonNegativeInt]
    """Among the training pictures."""
    copied: list[bool]
    likeness: list[float]
    """The influence on its score, from which the interval of a difference follows."""
    weights: list[float]
    """Of each checkpoint in it."""


class Drawn(BaseModel):
    """What `sweep.json` holds under `pictures`."""

    name: str
    """The report's title."""
    prompts: list[str | None]
    seeds: Annotated[list[int | None], Field(min_length=1)]
    """None where a program chose its own."""
    yours: list[NonNegativeInt]
    """The training pictures that show the subject on the page for picking."""


@dataclass(frozen=True)
class Finalists:
    folder: Path

    @classmethod
    def beside(cls, result: Path) -> Self:
        return cls(result / FOLDER)

    def model(self, number: int, name: str) -> Path:
        return self.folder / str(number) / name

    def picture(self, number: int, place: int) -> Path:
        return self.folder / str(number) / f"{place:03}.png"

    def original(self, index: int) -> Path:
        return self.folder / "yours" / f"{index:03}.png"


def save_picture(sample: Tensor, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    to_pil(stills(sample[None])[0]).save(path, compress_level=1)


def read_finalists(record: Record, source: Path) -> tuple[Drawn, list[tuple[ScoredRow, Finalist]]]:
    if "pictures" not in record.details:
        raise PosthocError(
            f"{source} is not from a sweep by pictures, so it has no finalists to look at. "
            "Make one with `posthoc sweep LORAS --base PIPELINE --data IMAGES --out DIR`."
        )
    try:
        drawn = Drawn.model_validate(record.details["pictures"])
        rows = [
            row for row in record.final if "finalist" in row.details
        ]  # One that overflowed has no pictures.
        return drawn, [(row, Finalist.model_validate(row.details["finalist"])) for row in rows]
    except ValidationError as error:
        raise PosthocError(f"{source} is damaged: {error.errors()[0]['msg']}. Sweep again.") from None


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(**values)


def _data_url(path: Path) -> Markup:
    try:
        with Image.open(path) as stored:
            picture = stored.convert("RGB")
    except OSError as error:
        raise PosthocError(f"cannot read {path}: {error}. Sweep again.") from error
    picture.thumbnail((_SHOWN_EDGE, _SHOWN_EDGE))
    kind = "png" if max(picture.size) < _COARSE_EDGE else "jpeg"
    file = io.BytesIO()
    picture.save(file, kind, quality=88)
    return Markup(f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")


def grid_of(record: Record, finalists: Finalists) -> Sections:
    """A column for each finalist, and a row for each prompt and seed."""
    drawn, columns = read_finalists(record, finalists.folder.parent)
    first_places = {prompt: drawn.prompts.index(prompt) for prompt in drawn.prompts}
    places = sorted(range(len(drawn.seeds)), key=lambda place: first_places[drawn.prompts[place]])
    shown = sorted({index for _, finalist in columns for index in finalist.nearest})
    with Image.open(finalists.picture(columns[0][1].number, 0)) as first:
        is_coarse = max(first.size) < _COARSE_EDGE
    grid = render(
        "grid.html",
        drawn=drawn,
        places=places,
        columns=columns,
        role=lambda row: role_of(row, record.winner),
        picture=lambda finalist, place: _data_url(finalists.picture(finalist.number, place)),
        originals={index: _data_url(finalists.original(index)) for index in shown},
        is_coarse=is_coarse,
    )
    return Sections(html={"The finalists, on the same prompts and seeds": Markup(grid)})

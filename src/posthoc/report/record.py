"""What a sweep found. It dumps to `sweep.json`, and is all that the report and the terminal know of it."""

from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)

from posthoc.errors import PosthocError
from posthoc.migrations import upgraded_sweep
from posthoc.models.choice import SWEEP_FORMAT, SWEEP_VERSION
from posthoc.storage.text import check_format, read_json


class RoleKind(StrEnum):
    """Why a candidate is among the finalists, which settles when it may win."""

    CHOICE = "choice"
    """The search's own."""
    FINALIST = "finalist"
    """Another find of the search, such as a cheaper one."""
    SHIPPED = "shipped"
    """What the user would use without a sweep. The winner is never worse."""
    BASELINE = "baseline"
    """A simple rival."""
    CAUTIOUS = "cautious"
    """It wins only by more than the noise."""
    SINGLE = "single"
    """The best single checkpoint. It wins where an average gains next to nothing."""
    BASE = "base"
    """What a fine-tune started from. It cannot win."""
    OTHER = "other"
    """Any other model that is shown for comparison. It cannot win."""


class Role(NamedTuple):
    kind: RoleKind
    title: str


CHOICE = Role(RoleKind.CHOICE, "search")


class _Part(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)

    @property
    def details(self) -> dict[str, Any]:
        """Further keys of `sweep.json`, which only one kind of sweep has. They may be added to."""
        assert self.model_extra is not None
        return self.model_extra


class Column(_Part):
    """Something that candidates are measured by."""

    name: str = ""
    title: str
    meaning: str = ""
    lower_is_better: bool = True
    is_share: bool = False
    of_real: float | None = None
    """The value that real pictures get."""
    limit: float | None = None
    """For a guard, the worst value that a winner may have."""


class ScoredRow(_Part):
    """One candidate's scores on one set of samples. A score that is not finite is None."""

    label: str
    roles: list[Role] = []
    samples: int | None = None
    score: float | None
    margin: float | None
    """Half the width of the 95% interval."""
    gap: float | None
    """How much worse it is than the first row, on the same samples."""
    gap_margin: float | None
    tie: bool
    failed: list[str] = []
    """The guards that it fails."""
    calls: int | None = None

    # Where the candidate is a point of a run:
    std: float | None = None
    at: int | None = None
    groups: dict[str, float] = {}
    settings: dict[str, Any] = {}
    predicted_error: float | None = None
    coefficients: list[list[int | float]] = []
    """Of a mean of checkpoints: pairs of a time and a weight."""
    run: int = 0
    strength: float = 1.0

    def figure(self, name: str) -> tuple[float | None, float | None]:
        """The value and the margin of one of the record's further columns."""
        return self.details.get(name), self.details.get(f"{name}_margin")

    @model_validator(mode="before")
    @classmethod
    def _join_roles(cls, values: Any) -> Any:
        """The file has the roles' titles and their kinds in two lists."""
        if not isinstance(values, dict) or "role_kinds" not in values:
            return values
        values = dict(values)
        return values | {"roles": list(zip(values.pop("role_kinds"), values["roles"], strict=True))}

    @model_serializer(mode="wrap")
    def _part_roles(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        values: dict[str, Any] = dump(self)
        if "roles" in values:
            values["roles"] = [role.title for role in self.roles]
            values["role_kinds"] = [role.kind.value for role in self.roles]
        return values


class Gain(_Part):
    """How much better the winner is than what the user would use without a sweep, on the same samples."""

    over: str
    """That model's role."""
    label: str
    value: float | None
    margin: float | None


class StoredFigure(_Part):
    name: str
    value: float


class CheckpointRow(_Part):
    name: str
    run: int
    title: str
    """Of its run."""
    at: int
    stored: StoredFigure | None
    """Its trainer's validation figure."""
    weight: float
    """In the winner."""


class Record(_Part):
    format: str
    version: int
    metric: Column
    figures: dict[str, Column] = {}
    """The finalists' further columns."""
    winner: ScoredRow
    gain: Gain | None = None
    delivered: float | None = None
    """The score of the written winner, opened again."""
    final: list[ScoredRow]
    """The finalists and the baselines, with the winner first."""
    fresh: bool
    """Whether they were scored on data that the search never saw."""
    warning: str | None = None
    """What is said before all else, such as that the winner copies. It is also the first note."""
    notes: list[str]
    facts: dict[str, str] = {}
    """The model, the data, the command and so on, by their titles."""
    terms: dict[str, str] = {}
    """What the words in the labels mean, beside or in place of the usual ones."""
    best: str = "best"
    """The winner's file or folder."""
    beside: list[str] = []
    """Further files or folders that belong to the result."""
    command: str | None = None
    """One that draws the winner's samples."""
    budget: int
    spent: int
    passes: float | None = None
    """The cost of it all, where that counts in passes over validation data."""
    rounds: list[list[ScoredRow]]
    screen: list[ScoredRow] = []
    curve: list[ScoredRow] = []
    """Each costs more calls than the one before, and scores better. The last is the winner."""
    checkpoints: list[CheckpointRow] = []
    unit: str = "samples"
    """What `at` counts."""
    colour_similarity: dict[str, Any] | None = None

    def dump(self) -> dict[str, Any]:
        """The content of `sweep.json`."""
        return self.model_dump(exclude_unset=True)

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_json(path)
        check_format(stored, SWEEP_FORMAT, SWEEP_VERSION, path)
        try:
            return cls.model_validate(upgraded_sweep(stored))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise PosthocError(f"{path} is damaged at '{where}': {problem['msg']}. Sweep again.") from None
        except (KeyError, TypeError, AttributeError):
            raise PosthocError(f"{path} is damaged: its finalists cannot be read. Sweep again.") from None

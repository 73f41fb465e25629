"""What a kind of sweep gives the driver: its candidates, how they are searched, and how they are judged."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from posthoc.report.record import Column, Record, Role, RoleKind
from posthoc.report.sections import Sections
from posthoc.scoring.outcome import Outcome
from posthoc.search.store import RowStore


class CandidateLike(Hashable, Protocol):
    """Anything that a sweep could deliver. `str` gives its label."""

    @property
    def calls(self) -> int | None:
        """Network calls a sample, where candidates differ in cost."""

    def record(self) -> dict[str, Any]:
        """Plain values for its row in `sweep.json`."""


C = TypeVar("C", bound=CandidateLike)


@dataclass
class Verdict(Generic[C]):
    winner: C
    roles: dict[Role, C]
    outcomes: dict[C, Outcome]
    curve: list[C]
    """Each costs more than the one before and scores better. The last is the winner."""
    shipped: Role | None
    """The best of what the user would use without a sweep."""
    notes: list[str] = field(default_factory=list)

    def of_kind(self, *kinds: RoleKind) -> dict[Role, C]:
        return {role: one for role, one in self.roles.items() if role.kind in kinds}


@dataclass
class Shortlist(Generic[C]):
    """What a search hands on to be judged."""

    roles: dict[Role, C]
    """Its `CHOICE`, further finalists, and the baselines."""
    rounds: Mapping[int, Mapping[C, Outcome]] = field(default_factory=dict)
    """The search's own scores, by the samples that each had."""
    spent: int = 0
    budget: int = 0
    notes: Sequence[str] = ()
    barred: Set[C] = frozenset()
    """Baselines that cannot win, as when they cost more than is allowed."""
    keeps_choice: bool = False
    """For a judge with less data than the search had: it overrules the choice only beyond its noise."""
    rematch: Callable[[Verdict[C]], dict[Role, C]] = lambda _: {}
    """Further rivals, which depend on who leads."""


@dataclass
class Workplace:
    """What the driver lends a sweep while it holds the lock."""

    scratch: Path | None
    """An empty folder on the disk that the result goes to; None if nothing is written."""
    cache: Path | None
    out: Path | None = None
    """Where the result will be, for notes that name it. Only the driver writes there."""
    stores: list[RowStore] = field(default_factory=list)

    def store(self, identity: Any, is_known: bool = True) -> RowStore:
        """The scores that outlast a stop. `identity` and `is_known` are as for `RowStore`. Ask only once."""
        self.stores.append(RowStore(self.cache, identity, is_known))
        return self.stores[-1]


class Sweep(ABC, Generic[C]):
    """One kind of sweep, for `driver.drive`, which calls the methods in this order. Every rank calls them.

    Where it writes, locks, keeps scores and who wins are the driver's concern.
    """

    name: str
    """The report's title."""
    inputs: Sequence[Path] = ()
    """What it reads. The result may not overlap them, and posthoc deletes none of them meanwhile."""
    home: Path | None = None
    """The run that it sweeps, if any. The run is locked too and keeps the scores, and may take the result."""
    best = "best"
    """The name of the winner's file or folder."""
    metric: Column
    figures: Mapping[str, Column] = {}
    """What the `figures` of its outcomes are."""
    judged: int | None = None
    """The samples that `judge` gives each candidate."""
    fresh = True
    """Whether `judge` uses data that the search never saw."""
    rounding = 1e-4
    """The share of its score by which the written winner may differ."""

    @abstractmethod
    def prepare(self, work: Workplace) -> None:
        """Load what scoring needs. The attributes above, but for `inputs` and `home`, may be set here."""

    @abstractmethod
    def cost(self) -> str:
        """A sentence on what the sweep will take."""

    @abstractmethod
    def search(self) -> Shortlist[C]:
        """Run the strategy, from the start. Stored scores make a second time cheap."""

    @abstractmethod
    def judge(self, candidates: Sequence[C]) -> Iterable[Outcome]:
        """The outcomes that are reported, in order, all on the same samples."""

    @abstractmethod
    def write(self, winner: C, path: Path) -> None:
        """Make the file or folder that the user gets. What is put beside it is delivered too.

        A sweep that runs on several ranks lets only rank 0 write.
        """

    @abstractmethod
    def rescore(self, winner: C, path: Path) -> Outcome:
        """Open what `write` made, as its user would, and judge that. No stored score may be used."""

    def row(self, candidate: C) -> dict[str, Any]:
        """What `sweep.json` says of a candidate, beside its scores."""
        return candidate.record()

    def describe(self, verdict: Verdict[C], record: Record) -> None:
        """Add to the record: notes, terms, and the facts "Model" and "Data"."""

    def sections(self, verdict: Verdict[C], record: Record) -> Sections:
        """What the report shows beside the record."""
        return Sections()

    def recover(self, error: Exception) -> bool:
        """After an error: leave out inputs that vanished or changed. True if so, to search again."""
        return False

    def close(self) -> None:
        """Called last, also after an error."""

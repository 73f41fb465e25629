"""The sweep that judges LoRAs by their pictures."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed, progress
from posthoc.errors import PosthocError, warn
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.reference import shuffled
from posthoc.report.record import CHOICE, Record, Role, RoleKind
from posthoc.report.sections import Sections
from posthoc.scoring.outcome import Outcome
from posthoc.search.checkpoints.baselines import shipped_anyway
from posthoc.search.checkpoints.notes import describe_checkpoints
from posthoc.search.checkpoints.pool import Average
from posthoc.search.loras.evaluator import Evaluator
from posthoc.search.loras.finalists import Drawn, Finalist, Finalists, grid_of, save_picture
from posthoc.search.loras.measures import FIGURES, LIKENESS
from posthoc.search.loras.prompts import BLOCK, Shots
from posthoc.search.loras.sources import LoraSource
from posthoc.search.loras.strategy import STRENGTHS, Cell, LoraSearch, copies, held_to, promising
from posthoc.search.loras.subject import Subject
from posthoc.search.sweep import Shortlist, Sweep, Verdict, Workplace

_FEWEST_JUDGED, _PICTURES_A_JUDGED = 16, 15
"""By default a finalist gets 16 pictures, and the sweep 240."""
_FEWEST_PICTURES, _MOST_PICTURES = 48, 100_000
_RUNNERS_UP = ("runner-up", "third")
_SHOWN_ORIGINALS = 8
_BEST_LOSS = "best held-out loss"


def check_budget(budget: int | None) -> None:
    if budget is not None and not _FEWEST_PICTURES <= budget <= _MOST_PICTURES:
        raise PosthocError(
            f"the budget is {budget:,} pictures. Give {_FEWEST_PICTURES} to {_MOST_PICTURES:,}."
        )


class LoraSweep(Sweep[Average]):
    """The winner has the best likeness among those that follow prompts, vary, and do not copy."""

    metric = LIKENESS

    def __init__(
        self,
        source: LoraSource,
        subject: Subject,
        features: FeatureChoice,
        prompts: str | os.PathLike[str] | Sequence[str] | None,
        trigger: str | None,
        budget: int | None,
        time_limit: float | None,
    ) -> None:
        check_budget(budget)
        self.source, self.subject, self._features, self._budget = source, subject, features, budget
        self.name, self.inputs, self.home, self.best = source.name, source.inputs, source.home, source.best
        self._time_limit = time_limit
        self._trigger = trigger or subject.trigger(source.noted_trigger)
        self._given = None if prompts is None else subject.prompts(prompts, self._trigger)
        self._outcomes: dict[Average, Outcome] = {}

    def prepare(self, work: Workplace) -> None:
        source = self.source
        assert work.scratch
        source.open(work.scratch, are_stills=not self.subject.listed.spec.frames)
        prompts = self._prompts()
        wanted = max(_FEWEST_JUDGED, BLOCK * math.ceil(len(prompts) / 2))
        self.budget = self._budget or _PICTURES_A_JUDGED * wanted
        if self._time_limit:
            self.budget = max(min(self.budget, self._affordable(self._time_limit, prompts)), _FEWEST_PICTURES)
        self.judged = max(self.budget // _PICTURES_A_JUDGED // BLOCK, 1) * BLOCK
        self.fresh = source.takes_shots
        store = work.store([source.identity, prompts], source.is_known)
        self._evaluator = Evaluator(source, self.subject, self._features, prompts, store, self.judged)

    def _prompts(self) -> list[str]:
        if self.source.takes_prompts:
            return self._given or self.subject.prompts(None, self._trigger)
        if self._given and self.source.takes_shots:
            raise PosthocError("the base takes no text. Leave out --prompts.")
        if self._given:
            warn("the command has no {prompts} to be told them by, so --prompts is not used.")
        return []

    def _affordable(self, seconds: float, prompts: Sequence[str]) -> int:
        """The pictures that can be drawn in that time, at the speed of the first few."""
        began = monotonic()
        count = len(self.source.draw(self.source.line.single(0), Shots(prompts, 0)(range(BLOCK))))
        return distributed.gather_objects(int(seconds * count / (monotonic() - began)) - count)[0]

    def cost(self) -> str:
        if not self.source.takes_shots:
            return "The sweep runs the program about 15 times, each time with another LoRA."
        prompts = self._evaluator.prompts
        asked = f", from {len(prompts)} prompts such as '{prompts[0]}'" if prompts else ""
        return f"The sweep draws up to {self.budget:,} pictures{asked}."

    def _candidate(self, cell: Cell) -> Average:
        return replace(self.source.line.window(cell.first, cell.last), strength=cell.strength)

    def _by_held_out_loss(self) -> list[int]:
        """The checkpoints' places from the best down, by our own measurement or else by their trainer's."""
        line = self.source.line
        if self.source.held_out_identity() is None:
            return line.by_stored_figure
        places = range(line.last + 1)
        shown = progress.each(places, "checkpoints", len(places))
        losses = [self._evaluator.held_out_loss(line.single(place)) for place in shown]
        return sorted(places, key=losses.__getitem__)

    def _run_strategy(self, places: Sequence[int], budget: int) -> tuple[LoraSearch, list[Average]]:
        source, evaluator = self.source, self._evaluator
        base = None if source.base is None else evaluator.measure(source.base)
        with progress.bar("pictures", budget) as bar:

            def measure(cell: Cell, count: int) -> Outcome:
                bar.advance(count - strategy.drawn.get(cell, 0))
                return evaluator.measure(self._candidate(cell), count)

            averages = not source.pool.runs[0].structure.refusal
            strengths = STRENGTHS if source.has_strength else (1.0,)
            strategy = LoraSearch(measure, places, budget, base, averages, strengths)
            return strategy, list(dict.fromkeys(map(self._candidate, strategy.run())))

    def search(self) -> Shortlist[Average]:
        source, by_loss = self.source, self._by_held_out_loss()
        baselines = shipped_anyway(source.pool)
        if source.held_out_identity() is not None:
            baselines[Role(RoleKind.BASELINE, _BEST_LOSS)] = source.line.single(by_loss[0])
        if source.base is not None:
            baselines[Role(RoleKind.BASE, "base")] = source.base
        roles = [CHOICE, *(Role(RoleKind.FINALIST, title) for title in _RUNNERS_UP)]
        for_the_final = (len(roles) + len(baselines)) * self._evaluator.judged + BLOCK

        places = promising(source.line.last + 1, by_loss)
        strategy, ranked = self._run_strategy(places, max(self.budget - for_the_final, BLOCK))
        self._limits = strategy.limits
        rounds = {
            size: {self._candidate(cell): held_to(one, self._limits) for cell, one in outcomes.items()}
            for size, outcomes in sorted(strategy.rounds.items())
        }
        latest = {one: outcome for outcomes in rounds.values() for one, outcome in outcomes.items()}
        if not source.takes_shots:  # Every round had the same pictures.
            self.judged = len(self._evaluator.final_pictures(ranked[0]))
            rounds = {self.judged: latest}

        shortlist = dict(zip(roles, ranked, strict=False)) | baselines
        # The final pictures are too few to clear a candidate that was seen to copy.
        barred = [one for one in ranked[1:] if one in shortlist.values() and copies(latest[one])]
        notes = [f"{one} cannot win: in the search it copied your pictures." for one in barred]
        return Shortlist(
            shortlist, rounds, strategy.spent, self.budget, notes, set(barred), keeps_choice=True
        )

    def recover(self, error: Exception) -> bool:
        self._evaluator.finalists.clear()
        self._outcomes.clear()
        return self.source.pool.recover(error)

    def judge(self, candidates: Sequence[Average]) -> Iterator[Outcome]:
        for candidate in candidates:
            outcome = self._evaluator.measure(candidate)
            self._outcomes[candidate] = held_to(outcome, self._limits) if candidate.strength else outcome
            yield self._outcomes[candidate]
        measured = {name for outcome in self._outcomes.values() for name in outcome.figures}
        self.figures = {
            name: column.model_copy(update={"limit": self._limits.get(name)})
            for name, column in FIGURES.items()
            if name in measured
        }

    def write(self, winner: Average, path: Path) -> None:
        """Beside the winner go all the finalists, with their pictures."""
        self._finalists = Finalists.beside(path.parent)
        self.source.write(winner, path, self._trigger)
        drawn = self._evaluator.finalists
        ranked = sorted(drawn, key=lambda one: (one != winner, not one.strength, self._outcomes[one].rank))
        self._numbers = {one: number if one.strength else 0 for number, one in enumerate(ranked, 1)}
        for one, number in self._numbers.items():
            if number:
                self.source.write(one, self._finalists.model(number, self.best), self._trigger)
            distributed.on_rank0(partial(self._save_pictures, number, self._evaluator.final_pictures(one)))
        distributed.on_rank0(self._save_originals)

    def _save_pictures(self, number: int, pictures: Tensor) -> None:
        for place, picture in enumerate(pictures):
            save_picture(picture, self._finalists.picture(number, place))

    def _save_originals(self) -> None:
        nearest = torch.cat([seen.matches.index for seen in self._evaluator.finalists.values()])
        for index in {*nearest.tolist(), *self._shown_originals()}:
            (picture,) = self._evaluator.measures.originals.load([index])["image"]
            save_picture(picture, self._finalists.original(index))

    def _shown_originals(self) -> list[int]:
        return sorted(shuffled(len(self.subject.listed))[:_SHOWN_ORIGINALS])

    def rescore(self, winner: Average, path: Path) -> Outcome:
        return self._evaluator.measure_written(winner, path)

    def _finalist(self, one: Average) -> Finalist:
        seen, influence = self._evaluator.finalists[one], self._outcomes[one].score.influence
        shares = self.source.pool.shares(one)
        return Finalist(
            number=self._numbers[one],
            nearest=seen.matches.index.tolist(),
            copied=seen.matches.copied.tolist(),
            likeness=[] if influence is None else (-influence).tolist(),
            weights=[shares.get(snapshot.path, 0.0) for snapshot in self.source.pool.runs[0].snapshots],
        )

    def describe(self, verdict: Verdict[Average], record: Record) -> None:
        source, evaluator, judged = self.source, self._evaluator, self.judged or 0
        describe_checkpoints(source.pool, verdict, record, recomputes=False)
        by_label = {str(one): one for one in self._numbers}
        for row in record.final:
            if row.label in by_label:
                row.details["finalist"] = self._finalist(by_label[row.label]).model_dump()
        shots = evaluator.shots(range(judged))
        drawn = Drawn(
            name=self.name,
            prompts=[shot.prompt for shot in shots],
            seeds=[shot.seed if source.takes_shots else None for shot in shots],
            yours=self._shown_originals(),
        )
        if source.takes_shots:
            record.spent += len(record.final) * judged + BLOCK
        else:
            record.budget = record.spent = (len(record.rounds[0]) + source.has_base + 1) * judged
        record.details.update(pictures=drawn.model_dump(), trigger=self._trigger, prompts=evaluator.prompts)
        facts: dict[str, Any] = {
            **source.facts(),
            "Trained on": f"{self.subject.name}: {len(self.subject.listed):,} pictures",
            "Trigger words": self._trigger,
            "Measured in": f"{evaluator.measures.extractor.name} features",
            "Cost": f"{record.spent:,} pictures",
        }
        record.facts |= {title: fact for title, fact in facts.items() if fact}
        record.notes += self._notes(verdict)
        source.describe(record)

    def _notes(self, verdict: Verdict[Average]) -> list[str]:
        prompts, weakness = self._evaluator.prompts, self._evaluator.measures.extractor.weakness
        notes = [weakness] if weakness else []
        if any(one.strength not in (0, 1) for one in verdict.outcomes):
            notes.append("The strength is built into the file, so load it at 1.")
        if self._trigger and prompts:
            notes.append(f"Trigger words: {self._trigger}")
            if not any(self._trigger.split()[0].lower() in prompt.lower() for prompt in prompts):
                notes.append(
                    "No prompt has the trigger words, so the pictures may not show what was learned."
                )
        if prompts and "following" not in self.figures:
            notes.append(
                "Prompt following was not measured. It needs two prompts or more, and a base whose pictures "
                "clearly change with them."
            )
        return notes

    def sections(self, verdict: Verdict[Average], record: Record) -> Sections:
        return distributed.on_rank0(lambda: grid_of(record, self._finalists))

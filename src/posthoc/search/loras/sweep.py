"""The sweep that judges LoRAs by their pictures."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from posthoc import distributed, progress
from posthoc.errors import PosthocError, warn
from posthoc.methods.pixels import NotFinite
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.features.table import FeatureChoice
from posthoc.metrics.reference import shuffled
from posthoc.report.record import CHOICE, Kind, Record, Role
from posthoc.report.sections import Sections
from posthoc.scoring.outcome import Outcome
from posthoc.scoring.scorer import SEARCH_SEEDS
from posthoc.search.checkpoints.baselines import shipped_anyway
from posthoc.search.checkpoints.notes import describe_checkpoints
from posthoc.search.checkpoints.pool import Average
from posthoc.search.loras.finalists import Drawn, Finalist, Finalists, grid_of, save_picture
from posthoc.search.loras.measures import FIGURES, LIKENESS, Measures, Seen, squares
from posthoc.search.loras.prompts import BLOCK, Shot, Shots
from posthoc.search.loras.sources import DRAWS_OF_NOISE, Source
from posthoc.search.loras.strategy import STRENGTHS, Cell, LoraSearch, copies, held_to, promising
from posthoc.search.loras.subject import Subject
from posthoc.search.sweep import Shortlist, Sweep, Verdict, Workplace
from posthoc.weights.layout import NotFiniteTensor

_FEWEST_JUDGED, _PICTURES_A_JUDGED = 16, 15
"""By default a finalist gets 16 pictures, and the sweep 240."""
_FEWEST_PICTURES, _MOST_PICTURES = 48, 100_000
_RUNNERS_UP = ("runner-up", "third")
_SHOWN_ORIGINALS = 8
_ROUNDING_OF_PIXELS = 0.1
"""The mean difference, of 255, between two drawings of one picture on a GPU."""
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
        source: Source,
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
        self._measures: Measures | None = None
        self._seen: dict[Average, Seen] = {}
        self._outcomes: dict[Average, Outcome] = {}

    def prepare(self, work: Workplace) -> None:
        source = self.source
        assert work.scratch
        source.open(work.scratch, are_stills=not self.subject.listed.spec.frames)
        if self._given and not source.takes_prompts:
            raise PosthocError(
                "the base takes no text. Leave out --prompts."
                if source.takes_shots
                else "the command has no {prompts} to be told them by. Add that, or leave out --prompts."
            )
        self._prompts = (
            (self._given or self.subject.prompts(None, self._trigger)) if source.takes_prompts else []
        )
        wanted = max(_FEWEST_JUDGED, BLOCK * math.ceil(len(self._prompts) / 2))
        self.budget = self._budget or _PICTURES_A_JUDGED * wanted
        if self._time_limit:
            self.budget = max(min(self.budget, self._affordable(self._time_limit)), _FEWEST_PICTURES)
        self.judged = max(self.budget // _PICTURES_A_JUDGED // BLOCK, 1) * BLOCK
        self.fresh = source.takes_shots
        self._store = work.store([source.identity, self._prompts], source.is_known)

    def _affordable(self, seconds: float) -> int:
        """The pictures that can be drawn in that time, at the speed of the first few."""
        began, line = monotonic(), self.source.line
        count = len(self.source.draw(line.single(line.last), self._shots(range(BLOCK), True)))
        return distributed.gather_objects(int(seconds * count / (monotonic() - began)) - count)[0]

    def cost(self) -> str:
        if not self.source.takes_shots:
            return "The sweep runs the program about 20 times, each time with another LoRA."
        prompts = f", from {len(self._prompts)} prompts such as '{self._prompts[0]}'" if self._prompts else ""
        return f"The sweep draws up to {self.budget:,} pictures{prompts}."

    # Pictures

    def _shots(self, numbers: range, is_final: bool) -> list[Shot]:
        return Shots(self._prompts, 0 if is_final else SEARCH_SEEDS)(numbers)

    def _pictures(self, candidate: Average, count: int, is_final: bool) -> Tensor:
        """Drawn once. Only the finalists' are kept whole."""
        source, key = self.source, self.source.pool.key(candidate) if candidate.strength else "base"

        def draw(numbers: range) -> Tensor:
            drawn = source.draw(candidate, self._shots(numbers, is_final))
            if candidate.strength:
                source.pool.check_unchanged(candidate)
            if not source.takes_shots:
                return drawn[None]
            return drawn if is_final else squares(drawn)

        if source.takes_shots:
            return self._store.rows([is_final, key], count, draw)
        return self._store.rows(["own", key], 1, draw)[0]

    def _see(self, pictures: Tensor, is_final: bool) -> Seen:
        if self._measures is None:
            self._measures = Measures(self.subject, squares(pictures[:1]).shape[-1], self._features)
        return self._measures.see(pictures, self._shots(range(len(pictures)), is_final))

    def _outcome_of(self, seen: Seen) -> Outcome:
        assert self._measures
        if not seen.is_sound:
            return Outcome(Estimate(math.inf))
        return Outcome(-self._measures.likeness(seen), figures=self._measures.figures(seen, self._base_seen))

    def _measure(self, candidate: Average, count: int, is_final: bool) -> Outcome:
        try:
            seen = self._see(self._pictures(candidate, count, is_final), is_final)
        except PosthocError as error:
            if not isinstance(error, NotFinite) and not isinstance(error.__cause__, NotFiniteTensor):
                raise
            warn(f"{candidate} cannot win: {error}")
            return Outcome(Estimate(math.inf))
        if is_final:
            self._seen[candidate] = seen
        return self._outcome_of(seen)

    # The search

    def _candidate(self, cell: Cell) -> Average:
        return replace(self.source.line.window(cell.first, cell.last), strength=cell.strength)

    def _by_held_out_loss(self) -> list[int]:
        """The checkpoints' places from the best down, by our own measurement or else by their trainer's."""
        line, data = self.source.line, self.source.held_out_identity()
        if data is None:
            return line.by_stored_figure

        def loss(one: Average) -> float:
            key = [data, self.source.pool.key(one)]
            try:
                losses = self._store.rows(key, DRAWS_OF_NOISE, lambda _: self.source.held_out_losses(one))
            except PosthocError as error:
                if not isinstance(error.__cause__, NotFiniteTensor):
                    raise
                return math.inf
            return float(losses.mean().nan_to_num(math.inf))

        places = range(line.last + 1)
        losses = [loss(line.single(place)) for place in progress.each(places, "checkpoints", len(places))]
        return sorted(places, key=losses.__getitem__)

    def search(self) -> Shortlist[Average]:
        source, line, judged = self.source, self.source.line, self.judged or 0
        by_loss, last = self._by_held_out_loss(), line.single(line.last)
        baselines = shipped_anyway(source.pool)
        if source.held_out_identity() is not None:
            baselines[Role(Kind.BASELINE, _BEST_LOSS)] = line.single(by_loss[0])
        self._base_seen: Seen | None = None
        base = None
        if source.has_base:
            baselines[Role(Kind.BASE, "base")] = unadapted = replace(last, strength=0.0)
            self._base_seen = self._see(self._pictures(unadapted, judged, True), True)
            base = self._outcome_of(self._base_seen)

        final_pictures = (1 + len(_RUNNERS_UP) + len(baselines)) * judged + BLOCK
        with progress.bar("pictures", self.budget - final_pictures) as bar:

            def measure(cell: Cell, count: int) -> Outcome:
                bar.advance(count - strategy.drawn.get(cell, 0))
                return self._measure(self._candidate(cell), count, is_final=False)

            strategy = LoraSearch(
                measure,
                promising(line.last + 1, by_loss),
                self.budget - final_pictures,
                base,
                averages=not source.pool.runs[0].structure.refusal,
                strengths=STRENGTHS if source.has_strength else (1.0,),
            )
            ranked = list(dict.fromkeys(map(self._candidate, strategy.run())))
        self._limits = strategy.limits
        roles = [CHOICE, *(Role(Kind.FINALIST, title) for title in _RUNNERS_UP)]
        rounds = {
            size: {self._candidate(cell): held_to(one, self._limits) for cell, one in outcomes.items()}
            for size, outcomes in strategy.rounds.items()
        }
        if not source.takes_shots:  # Every round had the same pictures.
            self.judged = len(self._pictures(ranked[0], judged, True))
            rounds = {
                self.judged: {one: outcome for part in rounds.values() for one, outcome in part.items()}
            }
        shortlist = dict(zip(roles, ranked, strict=False)) | baselines
        # The final pictures are too few to clear a candidate that was seen to copy.
        latest = {one: outcome for _, part in sorted(rounds.items()) for one, outcome in part.items()}
        barred = {one for one, outcome in latest.items() if copies(outcome)} - {ranked[0]}
        return Shortlist(shortlist, rounds, strategy.spent, self.budget, barred=barred, keeps_choice=True)

    def recover(self, error: Exception) -> bool:
        self._seen.clear()
        self._outcomes.clear()
        return self.source.pool.recover(error)

    def judge(self, candidates: Sequence[Average]) -> Iterator[Outcome]:
        for candidate in candidates:
            outcome = self._measure(candidate, self.judged or 0, is_final=True)
            self._outcomes[candidate] = held_to(outcome, self._limits) if candidate.strength else outcome
            yield self._outcomes[candidate]
        measured = {name for outcome in self._outcomes.values() for name in outcome.figures}
        self.figures = {
            name: column.model_copy(update={"limit": self._limits.get(name)})
            for name, column in FIGURES.items()
            if name in measured
        }

    # The result

    def write(self, winner: Average, path: Path) -> None:
        """Beside the winner go all the finalists, with their pictures."""
        self._finalists = finalists = Finalists.beside(path.parent)
        drawn = [one for one in self._outcomes if one in self._seen and one.strength]
        ranked = sorted(drawn, key=lambda one: (one != winner, self._outcomes[one].rank))
        self._numbers = {one: number for number, one in enumerate(ranked, 1)}
        for one, place in [
            (winner, path),
            *((one, finalists.model(n, self.best)) for one, n in self._numbers.items()),
        ]:
            self.source.write(one, place, self._trigger)
        self._numbers |= {one: 0 for one in self._seen if not one.strength}
        pictures = {
            number: self._pictures(one, self.judged or 0, True) for one, number in self._numbers.items()
        }
        distributed.on_rank0(lambda: self._save_pictures(pictures))

    def _save_pictures(self, pictures: dict[int, Tensor]) -> None:
        assert self._measures
        for number, drawn in pictures.items():
            for place, picture in enumerate(drawn):
                save_picture(picture, self._finalists.picture(number, place))
        nearest = torch.cat([seen.matches.index for seen in self._seen.values()]).tolist()
        for index in {*nearest, *self._shown_originals()}:
            save_picture(self._measures.originals.load([index])["image"][0], self._finalists.original(index))

    def _shown_originals(self) -> list[int]:
        return sorted(shuffled(len(self.subject.listed))[:_SHOWN_ORIGINALS])

    def rescore(self, winner: Average, path: Path) -> Outcome:
        """Its first pictures are drawn again. If they are not the ones that were judged, so are the rest."""
        judged = self._pictures(winner, self.judged or 0, True)
        again = self.source.draw_written(path, self._shots(range(BLOCK), True))
        if (again.float() - judged[: len(again)]).abs().mean() <= _ROUNDING_OF_PIXELS:
            again = judged
        elif len(again) < len(judged):
            again = torch.cat(
                [again, self.source.draw_written(path, self._shots(range(BLOCK, len(judged)), True))]
            )
        return self._outcome_of(self._see(again, True))

    def _finalist(self, one: Average) -> Finalist:
        seen, influence = self._seen[one], self._outcomes[one].score.influence
        shares = self.source.pool.shares(one)
        return Finalist(
            number=self._numbers[one],
            nearest=seen.matches.index.tolist(),
            copied=seen.matches.copied.tolist(),
            likeness=[] if influence is None else (-influence).tolist(),
            weights=[shares.get(snapshot.path, 0.0) for snapshot in self.source.pool.runs[0].snapshots],
        )

    def describe(self, verdict: Verdict[Average], record: Record) -> None:
        source, judged = self.source, self.judged or 0
        assert self._measures
        describe_checkpoints(source.pool, verdict, record, recomputes=False)
        by_label = {str(one): one for one in self._numbers}
        for row in record.final:
            if row.label in by_label:
                row.details["finalist"] = self._finalist(by_label[row.label]).model_dump()
        shots = self._shots(range(judged), True)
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
        record.details.update(pictures=drawn.model_dump(), trigger=self._trigger, prompts=self._prompts)
        facts: dict[str, Any] = {
            **source.facts(),
            "Trained on": f"{self.subject.name}: {len(self.subject.listed):,} pictures",
            "Trigger words": self._trigger,
            "Measured in": f"{self._measures.extractor.name} features",
            "Cost": f"{record.spent:,} pictures",
        }
        record.facts |= {title: fact for title, fact in facts.items() if fact}
        record.notes += self._notes(verdict)
        source.describe(record)

    def _notes(self, verdict: Verdict[Average]) -> list[str]:
        assert self._measures
        notes = [self._measures.extractor.weakness] if self._measures.extractor.weakness else []
        if verdict.winner.strength != 1:
            notes.append(
                f"The winner has its strength of {verdict.winner.strength:g} built in. Load it at 1."
            )
        if self._trigger and self._prompts:
            notes.append(f"Trigger words: {self._trigger}")
            if not any(self._trigger.split()[0].lower() in prompt.lower() for prompt in self._prompts):
                notes.append(
                    "No prompt has the trigger words, so the pictures may not show what was learned."
                )
        if self._prompts and "following" not in self.figures:
            notes.append(
                "Prompt following was not measured. It needs two prompts or more, and a base whose pictures "
                "clearly change with them."
            )
        return notes

    def sections(self, verdict: Verdict[Average], record: Record) -> Sections:
        return distributed.on_rank0(lambda: grid_of(record, self._finalists))

"""The sweep's optimiser beside Optuna's, on one run: the same space, seeds, budget and closing race.

    pip install optuna
    python -m benchmarks.quality.optimisers RUN [--repeats 5] [key=value ...]

Each choice is scored on the sweep's final samples, which no search saw.
"""

import argparse
import statistics
import time

import optuna

from posthoc.cli.terminal import say_table
from posthoc.models.open import open_run
from posthoc.report.record import CHOICE
from posthoc.search.engine import Search
from posthoc.search.proposals import Proposer
from posthoc.search.runs.sweep import RunSweep
from posthoc.search.space import CALLS
from posthoc.search.sweep import Workplace
from posthoc.tasks.settings import Range


class ByOptuna(Proposer):
    """It starts from our opening, which holds what we know of good settings, and learns from every trial."""

    def __init__(self, space, sampler, seed):
        super().__init__(space, seed)
        self.study, self.told = optuna.create_study(sampler=sampler), 0
        self.axes = {axis.name: axis for axis in space.axes if axis.is_free}
        self.distributions = {name: self.distribution(axis) for name, axis in self.axes.items()}

    @staticmethod
    def distribution(axis):
        if isinstance(axis.values, Range) or axis.is_ordered:
            return optuna.distributions.FloatDistribution(*axis.reach)
        return optuna.distributions.CategoricalDistribution([axis.place(value) for value in axis.values])

    def place(self, name, value):
        lowest, highest = self.axes[name].reach
        return min(max(self.axes[name].place(value), lowest), highest)

    def propose(self, trials, costs):
        for trial in trials[self.told :]:
            places = {name: self.place(name, trial.values[name]) for name in self.axes}
            told = optuna.trial.create_trial(
                params=places, distributions=self.distributions, value=trial.score
            )
            self.study.add_trial(told)
        self.told = len(trials)
        return [self.asked(trials[0].values, cost) for cost in costs]

    def asked(self, fixed, cost):
        while True:
            if cost:
                self.study.enqueue_trial({CALLS: self.place(CALLS, cost)})
            places = self.study.ask(self.distributions).params
            yield fixed | {name: self.axes[name].value(place) for name, place in places.items()}


PROPOSERS = {
    "posthoc": Proposer,
    "Optuna, TPE": lambda space, seed: ByOptuna(
        space, optuna.samplers.TPESampler(seed=seed, multivariate=True, constant_liar=True), seed
    ),
    "Optuna, GP": lambda space, seed: ByOptuna(space, optuna.samplers.GPSampler(seed=seed), seed),
    "Optuna, random": lambda space, seed: ByOptuna(space, optuna.samplers.RandomSampler(seed), seed),
}


def main(run, overrides, repeats, names):
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sweep = RunSweep(open_run(run, overrides))
    sweep.prepare(Workplace(None, None))
    evaluator, plan = sweep.evaluator, sweep.plan()
    table = []
    for name in names:
        began, scores = time.process_time(), []
        for seed in range(repeats):
            search = Search(plan.space, evaluator.measure, plan.budget, PROPOSERS[name](plan.space, seed))
            scores.append(next(evaluator.final([search.run().roles[CHOICE]])).value)
        seconds = (time.process_time() - began) / repeats
        table.append(
            [name, f"{statistics.mean(scores):.3g}", " ".join(f"{x:.3g}" for x in scores), f"{seconds:.0f}"]
        )
        print(*table[-1], flush=True)
    say_table(["optimiser", "mean score", "each repeat", "CPU seconds"], table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=list(PROPOSERS))
    arguments = parser.parse_intermixed_args()
    main(arguments.run, arguments.overrides, arguments.repeats, arguments.only)

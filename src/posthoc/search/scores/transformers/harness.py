"""`--lm-eval`: tasks of EleutherAI's evaluation harness, run in this process on the one loaded model."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from posthoc.errors import PosthocError, first_line, require, suggestion
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.transformers.loading import LoadedModel
from posthoc.storage.stamps import stamp

_FEW_SHOT_SEED = 1234
"""The harness's own."""
_BATCH = 8


@contextmanager
def _harness(doing: str) -> Iterator[None]:
    """Keeps the harness's progress bars out of ours, and turns its errors into one message."""
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    except PosthocError:
        raise
    except Exception as error:  # A task may run any library's code.
        raise PosthocError(f"lm-eval cannot {doing}: {first_line(error)}") from error
    finally:
        logger.setLevel(level)


def _load_tasks(names: Sequence[str]) -> dict[str, Any]:
    """Each name is a task or group of the harness's, or the path of a task's YAML file."""
    manager_class = require("lm_eval.tasks", "lm-eval", "--lm-eval").TaskManager
    own = [name for name in names if not Path(name).is_file()]
    with _harness(f"load {', '.join(names)}"):
        manager = manager_class(include_defaults=bool(own))  # Listing its own tasks takes seconds.
        for name in own:
            if name not in manager.all_tasks:
                raise PosthocError(
                    f"'{name}' is no file and no lm-eval task.{suggestion(name, manager.all_tasks)}"
                )
        return manager.load(list(names))


def _averaged(task: Any) -> list[str]:
    """The task's metrics that are the mean of a value for each example."""
    return [
        name for name, combine in task.aggregation().items() if getattr(combine, "__name__", "") == "mean"
    ]


class HarnessScore(Score):
    """The examples of all tasks are pooled, as the harness pools those of a group."""

    def __init__(
        self, models: LoadedModel, tasks: str | Sequence[str], metric: str | None, context: int | None
    ) -> None:
        names = tasks.split(",") if isinstance(tasks, str) else tasks
        names = [str(name).strip() for name in names if str(name).strip()]
        if not names:
            raise PosthocError("--lm-eval needs tasks, such as arc_easy,hellaswag or my-task.yaml.")
        if not models.outline.can_generate():
            raise PosthocError(f"lm-eval scores language models, not a {type(models.outline).__name__}.")
        self._models, self._context = models, context
        self._tasks = _load_tasks(names)["tasks"]
        self._metrics = {name: self._metric_of(name, metric) for name in self._tasks}
        directions = {task.higher_is_better()[self._metrics[name]] for name, task in self._tasks.items()}
        is_averaged = all(self._metrics[name] in _averaged(task) for name, task in self._tasks.items())
        self.name = self.title = " and ".join(dict.fromkeys(self._metrics.values()))
        if len(directions) > 1:
            raise PosthocError(
                f"the tasks' metrics, {self.name}, point in different directions. Sweep them apart."
            )
        self.maximize = bool(directions.pop())
        self.meaning = f"lm-eval's {self.name}, over the examples of {', '.join(names)}."
        documents = [(name, n) for name, task in self._tasks.items() for n in range(len(task.eval_docs))]
        self._documents = [documents[number] for number in shuffled(len(documents))]
        if is_averaged and len(documents) >= FEWEST_EXAMPLES:
            self.examples = len(documents)
        self.data = f"lm-eval's {', '.join(names)}: {self.name} on {len(documents):,} examples"
        self.identity = [
            names,
            [stamp(Path(name)) for name in names],
            self._metrics,
            context,
            models.identity,
        ]

    def _metric_of(self, name: str, wanted: str | None) -> str:
        task = self._tasks[name]
        offered = list(task.aggregation())
        if wanted is None:
            return (_averaged(task) or offered)[0]
        if wanted not in offered:
            raise PosthocError(f"the task {name} has no metric '{wanted}'.{suggestion(wanted, offered)}")
        return wanted

    def _evaluate(self, trial: Trial, chosen: dict[str, list[int]] | None) -> dict[str, Any]:
        from lm_eval.evaluator import evaluate
        from lm_eval.models.huggingface import HFLM

        model = self._models.open(trial)
        tasks = {name: self._tasks[name] for name in chosen or self._tasks}
        with _harness(f"run {', '.join(tasks)}"):
            for task in tasks.values():
                task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
                task.set_fewshot_seed(_FEW_SHOT_SEED)
            kind = "seq2seq" if model.config.is_encoder_decoder else "causal"
            options = {"backend": kind, "batch_size": _BATCH, "max_length": self._context}
            language_model = HFLM(model, tokenizer=self._models.tokenizer, **options)
            return evaluate(language_model, {"tasks": tasks, "groups": {}}, samples=chosen, bootstrap_iters=0)

    def part(self, trial: Trial, examples: range) -> Tensor:
        documents = self._documents[examples.start : examples.stop]
        chosen = defaultdict(list)
        for name, number in sorted(documents):  # The harness numbers its results in this order.
            chosen[name].append(number)
        values: dict[tuple[str, int], float] = {}
        for name, samples in self._evaluate(trial, dict(chosen))["samples"].items():
            for sample in samples:  # Where a task filters its answers in several ways, the first counts.
                values.setdefault((name, sample["doc_id"]), float(sample[self._metrics[name]]))
        return torch.tensor([values[document] for document in documents], dtype=torch.float64)

    def whole(self, trial: Trial) -> Tensor:
        results, figures = self._evaluate(trial, None)["results"], []
        for name, metric in self._metrics.items():
            figures.append(
                next(value for key, value in results[name].items() if key.startswith(f"{metric},"))
            )
        return torch.tensor(figures, dtype=torch.float64).mean()[None]

    def complete(self, model: Path) -> None:
        self._models.add_tokenizer(model)

    def close(self) -> None:
        self._models.close()

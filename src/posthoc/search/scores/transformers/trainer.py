"""`trainer=`: the user's own transformers `Trainer`, with its model, collator, data and metric."""

import random
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from posthoc.errors import PosthocError, require, suggestion
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.transformers.placing import put_weights, split_name


def _check(trainer: Any) -> None:
    library = require("transformers", "transformers", "Scoring with a Trainer")
    if not isinstance(trainer, library.Trainer):
        raise PosthocError(f"trainer is {trainer!r:.60}, but it should be a transformers Trainer.")
    if trainer.eval_dataset is None and getattr(trainer, "evaluator", None) is None:
        raise PosthocError("the trainer has no eval_dataset. Set trainer.eval_dataset to held-out data.")
    if trainer.args.world_size > 1 or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        raise PosthocError(
            "the trainer is spread over several processes. Build it again in one, without FSDP or DeepSpeed; "
            'device_map="auto" spreads its model over the GPUs.'
        )


class TrainerScore(Score):
    """The loss goes by the trainer's own batches, since some losses compare the examples within one.

    Any other metric is one number from `trainer.evaluate`, since it may need all the data in its order.
    """

    def __init__(self, trainer: Any, metric: str | None, maximize: bool | None) -> None:
        _check(trainer)
        self._trainer = trainer
        self._model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        own = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        self.name = self.title = (metric or own).removeprefix("eval_")
        self.meaning = f"The trainer's own eval_{self.name}."
        if maximize is None and self.name.endswith("loss"):
            maximize = False
        if maximize is None and self.name == own:
            maximize = trainer.args.greater_is_better
        if maximize is None:
            raise PosthocError(f"say whether a higher {self.name} is better, with maximize=True or False.")
        self.maximize = maximize
        self._held: Hashable = None
        self._original: dict[str, Tensor] | None = None
        self._batches = self._own_batches()
        self.data = f"the {type(trainer).__name__}'s eval_{self.name}"
        if self._batches:
            self.data += f", on {sum(map(len, self._batches)):,} examples in {len(self._batches):,} batches"
        if len(self._batches) >= FEWEST_EXAMPLES:
            self.examples = len(self._batches)
        self.identity = [type(trainer).__name__, self.name, self._batches]

    def _own_batches(self) -> list[list[int]]:
        """The indices in each of its batches, in a fixed random order; none if it must run whole."""
        data = self._trainer.eval_dataset
        is_indexed = hasattr(data, "__len__") and not isinstance(
            data, dict | torch.utils.data.IterableDataset
        )
        if self.name != "loss" or not is_indexed:
            return []
        with self._borrowed():
            self._loader = self._trainer.get_eval_dataloader()
            batches = [[int(index) for index in batch] for batch in self._loader.batch_sampler]
        return [batches[number] for number in shuffled(len(batches))]

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        """The trainer, without its callbacks. Its log, its mode and the random numbers end as they were."""
        trainer = self._trainer
        callbacks, logged = trainer.callback_handler.callbacks, len(trainer.state.log_history)
        was_training = self._model.training
        states = random.getstate(), np.random.get_state()
        trainer.callback_handler.callbacks = []
        self._model.eval()
        try:
            with torch.random.fork_rng(
                range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            ):
                _seed(trainer.args.seed)
                yield
            trainer.log({})  # TRL gathers figures from each batch until the next log.
        finally:
            trainer.callback_handler.callbacks = callbacks
            del trainer.state.log_history[logged:]
            self._model.train(was_training)
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _put(self, trial: Trial) -> None:
        if trial.key == self._held:
            return
        stored, self._held = trial.tensors(), None
        if self._original is None:
            self._original = {name: tensor.to("cpu", copy=True) for name, tensor in self._changeable(stored)}
        put_weights(self._model, stored)
        self._held = trial.key

    def _changeable(self, stored: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The tensors that a candidate may overwrite. Under an adapter, that is not the frozen base."""
        configs = (getattr(module, "peft_config", None) or () for module in self._model.modules())
        adapters = {name for config in configs for name in config}
        # An adapter's file may also hold embeddings, biases and heads, whose names end as in memory.
        others = tuple(split_name(name)[1].removeprefix("base_model.model.") for name in stored)
        for name, tensor in self._model.state_dict().items():
            if not adapters or adapters & set(name.split(".")) or name.endswith(others):
                yield name, tensor

    def _batch_losses(self, trial: Trial, numbers: range) -> Tensor:
        self._put(trial)
        trainer, data, rows = self._trainer, self._loader.dataset, []
        with self._borrowed(), trainer.accelerator.autocast():
            for number in numbers:
                _seed(number)  # A collator that masks at random gives every candidate the same task.
                indices = self._batches[number]
                batch = self._loader.collate_fn([data[index] for index in indices])
                loss = trainer.prediction_step(trainer.model, batch, prediction_loss_only=True)[0]
                if loss is None:
                    raise PosthocError("the trainer gives no loss on its eval_dataset. Set its label_names.")
                rows.append((float(loss), len(indices)))
        return torch.tensor(rows, dtype=torch.float64)

    def part(self, trial: Trial, examples: range) -> Tensor:
        return self._batch_losses(trial, examples)

    def whole(self, trial: Trial) -> Tensor:
        if self._batches:
            return self._batch_losses(trial, range(len(self._batches)))
        self._put(trial)
        with self._borrowed():
            figures = {name.removeprefix("eval_"): value for name, value in self._trainer.evaluate().items()}
        if self.name not in figures:
            raise PosthocError(
                f"the trainer reports no '{self.name}'.{suggestion(self.name, figures)} Set metric=."
            )
        return torch.tensor([[float(figures[self.name]), 1]], dtype=torch.float64)

    def estimate(self, rows: Tensor) -> tuple[Estimate, dict[str, Estimate]]:
        values, sizes = rows.T.double().numpy()
        return Estimate.ratio_of(values * sizes, sizes), {}

    def close(self) -> None:
        """Give the model back the weights that it came with."""
        state = self._model.state_dict()
        for name, tensor in (self._original or {}).items():
            state[name].copy_(tensor)
        self._original = self._held = None


def _seed(number: int) -> None:
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)

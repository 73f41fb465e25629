"""`--text`: the loss of a language model, or a text classifier's measures, on a file of held-out examples."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from posthoc.errors import PosthocError, warn
from posthoc.metrics.estimate import Estimate
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.transformers.classes import ClassScore, outputs_for
from posthoc.search.scores.transformers.examples import causal_examples, labelled_examples, paired_examples
from posthoc.search.scores.transformers.loading import OWN_TRAINER, LoadedModel
from posthoc.search.scores.transformers.tables import Row, read_rows
from posthoc.search.scores.transformers.tokens import ALL_TOKENS, IGNORED, CausalEncoder, Tokens
from posthoc.storage.hashing import weights_hash

_LOGITS_AT_ONCE = {"cpu": 2**25, "cuda": 2**28}
_TOKENS_AT_ONCE = {"cpu": 2**11, "cuda": 2**14}
_LOSSES_AT_ONCE = 2**22
"""Logits are widened to float32 this many at a time."""
_UNLIMITED = 10**9
_POSITIONS = ("max_position_embeddings", "max_seq_len", "seq_length")


def open_text_score(
    like: Path, path: Path, base: str | None, context: int | None, metric: str | None, device: torch.device
) -> Score:
    """The score that suits the kind of model in the checkpoint `like`."""
    rows = read_rows(path)
    models = LoadedModel(like, base, device, "AutoModelForCausalLM")
    outline = models.outline
    kind = type(outline).__name__
    if kind.endswith("ForSequenceClassification"):
        return TextClassifierScore(models, rows, path, context, metric)
    if not outline.can_generate() or outline.main_input_name != "input_ids":
        raise PosthocError(
            f"--text scores language models and text classifiers, and {like} holds a {kind}. {OWN_TRAINER}"
        )
    if metric not in (None, "loss"):
        raise PosthocError(f"--text scores a language model by its loss, not by '{metric}'. {OWN_TRAINER}")
    if outline.config.is_encoder_decoder:
        return PairScore(models, rows, path, context)
    return CausalScore(models, rows, path, context)


def _context(models: LoadedModel, wanted: int | None, is_encoder: bool = False) -> int:
    """The most tokens of an example that the model is given."""
    config = models.config.get_text_config()
    most = next((getattr(config, name) for name in _POSITIONS if getattr(config, name, None)), _UNLIMITED)
    if is_encoder and hasattr(models.outline.base_model, "embeddings"):
        # RoBERTa and its kin keep their first positions for padding.
        reserved = getattr(models.outline.base_model.embeddings, "padding_idx", None)
        most -= 0 if reserved is None else reserved + 1
    most -= models.virtual_tokens
    if wanted is None:
        return min(most, models.tokenizer.model_max_length) if is_encoder else most
    if not 2 <= wanted <= most:
        raise PosthocError(f"the context is {wanted:,}; this model reads from 2 to {most:,} tokens.")
    return wanted


def _padded(rows: list[np.ndarray], filler: int, device: torch.device) -> Tensor:
    return pad_sequence([torch.from_numpy(row).long() for row in rows], True, filler).to(device)


class _TokenScore(Score):
    """Holds tokenised examples in a fixed random order, and runs the model on batches of like length."""

    is_known = True

    def _hold(self, models: LoadedModel, examples: list[Tokens], path: Path, described: str) -> None:
        if len(examples) < FEWEST_EXAMPLES:
            raise PosthocError(
                f"{path} has {len(examples)} examples to score, and a sweep needs at least {FEWEST_EXAMPLES}."
            )
        largest = max(int(example.inputs.max()) for example in examples)
        if models.vocabulary and largest >= models.vocabulary:
            raise PosthocError(
                f"the tokenizer has more tokens than the {models.vocabulary:,} of {models.like}."
            )
        self._models, self.examples = models, len(examples)
        self._examples = [examples[number] for number in shuffled(len(examples))]
        self.data = f"{path}: {described}"
        content = {
            "inputs": np.concatenate([example.inputs for example in examples]),
            "labels": np.concatenate([example.labels for example in examples]),
            "lengths": np.array([(len(example.inputs), len(example.labels)) for example in examples]),
        }
        tensors = {name: torch.from_numpy(array) for name, array in content.items()}
        self.identity = [weights_hash(tensors), self.name, models.identity]

    def _tokens_at_once(self, device: torch.device) -> int:
        kind = "cuda" if device.type == "cuda" else "cpu"
        return min(_TOKENS_AT_ONCE[kind], _LOGITS_AT_ONCE[kind] // (self._models.vocabulary or 1))

    def _batches(self, examples: range, most_tokens: int) -> Iterator[list[int]]:
        lengths = {n: max(len(self._examples[n].inputs), len(self._examples[n].labels)) for n in examples}
        left = sorted(examples, key=lambda number: -lengths[number])
        while left:
            count = max(1, most_tokens // lengths[left[0]])
            yield left[:count]
            left = left[count:]

    def _inputs(self, batch: list[Tokens], device: torch.device) -> dict[str, Tensor]:
        """Padded on the right, so that no token's position changes."""
        filler = getattr(self._models.config.get_text_config(), "pad_token_id", None)
        if filler is None or filler < 0:
            filler = self._models.tokenizer.pad_token_id or 0
        return {
            "input_ids": _padded([example.inputs for example in batch], filler, device),
            "attention_mask": _padded([np.ones_like(example.inputs) for example in batch], 0, device),
        }

    def _rows(self, model: Any, batch: list[Tokens]) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def part(self, trial: Trial, examples: range) -> Tensor:
        model = self._models.open(trial)
        rows: dict[int, Tensor] = {}
        for numbers in self._batches(examples, self._tokens_at_once(model.device)):
            batch = [self._examples[number] for number in numbers]
            try:
                rows |= dict(zip(numbers, self._rows(model, batch), strict=True))
            except torch.OutOfMemoryError as error:
                raise PosthocError(
                    f"the GPU has no room to score {len(batch[0].inputs):,} tokens. Lower --context."
                ) from error
        return torch.stack([rows[number] for number in examples])

    def complete(self, model: Path) -> None:
        self._models.add_tokenizer(model)

    def close(self) -> None:
        self._models.close()


class _LossScore(_TokenScore):
    """Its rows hold an example's summed loss and its number of tokens, so that each token weighs the same."""

    name, title = "loss", "loss a token"
    meaning = "The mean cross-entropy of the tokens that count, in nats. Perplexity is e to this power."

    def estimate(self, rows: Tensor) -> tuple[Estimate, dict[str, Estimate]]:
        losses, counts = rows.T.double().numpy()
        return Estimate.ratio_of(losses, counts), {}

    @staticmethod
    def _losses(logits: Tensor, labels: Tensor) -> Tensor:
        labels, rows = labels.to(logits.device), []
        step = max(1, _LOSSES_AT_ONCE // logits.shape[-1])
        for predicted, right in zip(logits, labels, strict=True):
            parts = zip(predicted.split(step), right.split(step), strict=True)
            losses = [F.cross_entropy(part.float(), tokens, reduction="sum") for part, tokens in parts]
            rows.append(torch.stack([torch.stack(losses).sum(), (right != IGNORED).sum()]))
        return torch.stack(rows).cpu()


def _each_encoded(encode: Callable[[Any], Any], examples: list[Any], path: Path) -> Iterator[Any]:
    for number, example in enumerate(examples, 1):
        try:
            yield encode(example)
        except PosthocError as error:
            raise PosthocError(f"example {number} of {path}: {error}") from error


def _cut_note(cut: int, context: int) -> str:
    return f"; {cut:,} are cut at {context:,} tokens" if cut else ""


class CausalScore(_LossScore):
    def __init__(self, models: LoadedModel, rows: list[Row] | str, path: Path, context: int | None) -> None:
        encoder, most = CausalEncoder(models.tokenizer), _context(models, context)
        self._takes = inspect.signature(models.outline.forward).parameters
        if isinstance(rows, str):
            pieces = encoder.pieces(rows, most, context is not None, path)
            self._hold(models, pieces, path, f"{len(pieces):,} pieces of {len(pieces[0].inputs):,} tokens")
            return
        examples, counted, cut, empty = [], Counter[str](), 0, 0
        for tokens, what in _each_encoded(encoder.encode, causal_examples(rows, path), path):
            # A long document goes on in further pieces. A reply means nothing without its prompt.
            if what == ALL_TOKENS:
                parts = encoder.split(tokens.inputs, most)
            else:
                parts = [Tokens(tokens.inputs[:most], tokens.labels[:most])]
            parts = [part for part in parts if (part.labels[1:] != IGNORED).any()]
            examples += parts
            counted[what] += 1
            cut += len(tokens.inputs) > most
            empty += not parts and len(tokens.inputs) > 0
        if empty:
            warn(f"{empty:,} examples of {path} are left out: they have no reply within {most:,} tokens.")
        scored = sum(int((example.labels[1:] != IGNORED).sum()) for example in examples)
        total = sum(len(example.inputs) for example in examples)
        described = (
            f"{' or '.join(counted)} of {counted.total() - empty:,} examples, {scored:,} of {total:,} tokens"
        )
        self._hold(models, examples, path, described + _cut_note(cut, most))

    def _rows(self, model: Any, batch: list[Tokens]) -> Tensor:
        inputs: dict[str, Any] = self._inputs(batch, model.device)
        labels = _padded([example.labels for example in batch], IGNORED, torch.device("cpu"))[:, 1:]
        first_counted = int((labels != IGNORED).any(0).int().argmax())
        kept = labels.shape[1] + 1 - first_counted
        options = {"logits_to_keep": kept, "use_cache": False}
        inputs |= {key: value for key, value in options.items() if key in self._takes}
        # Given a slice of the states, torch copies the whole output layer once for each example.
        head = model.get_output_embeddings() or torch.nn.Identity()
        with head.register_forward_pre_hook(lambda _, given: tuple(x.contiguous() for x in given)):
            logits = model(**inputs).logits
        # Counted from the end, since a learned prompt puts logits of its own first.
        return self._losses(logits[:, -kept:-1], labels[:, first_counted:])


class PairScore(_LossScore):
    def __init__(self, models: LoadedModel, rows: list[Row] | str, path: Path, context: int | None) -> None:
        if isinstance(rows, str):
            raise PosthocError(
                f"{path} is prose, and the sequence-to-sequence model in {models.like} needs pairs. "
                'Give lines like {"source": "...", "target": "..."}.'
            )
        most = _context(models, context)
        limit = {"truncation": True, "max_length": most, "verbose": False}
        examples = []
        for pair in paired_examples(rows, path):
            encoded = models.tokenizer(pair.prompt, text_target=pair.completion, **limit)
            if encoded["input_ids"] and encoded["labels"]:
                examples.append(
                    Tokens(*(np.array(encoded[key], np.int32) for key in ("input_ids", "labels")))
                )
        cut = sum(max(len(example.inputs), len(example.labels)) == most for example in examples)
        scored = sum(len(example.labels) for example in examples)
        described = f"the targets of {len(examples):,} pairs, {scored:,} tokens"
        self._hold(models, examples, path, described + _cut_note(cut, most))

    def _rows(self, model: Any, batch: list[Tokens]) -> Tensor:
        labels = _padded([example.labels for example in batch], IGNORED, model.device)
        logits = model(**self._inputs(batch, model.device), labels=labels, use_cache=False).logits
        return self._losses(logits, labels)


class TextClassifierScore(ClassScore, _TokenScore):
    def __init__(
        self, models: LoadedModel, rows: list[Row] | str, path: Path, context: int | None, metric: str | None
    ) -> None:
        config = models.config
        if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
            raise PosthocError(
                f"the model in {models.like} does not choose one class of several. {OWN_TRAINER}"
            )
        if isinstance(rows, str):
            raise PosthocError(f"{path} is prose, and a classifier needs a table with text and label.")
        super().__init__(metric, config)
        labelled, most = labelled_examples(rows, path), _context(models, context, is_encoder=True)
        known = set(config.id2label.values())
        names = [_class_name(example.label, known) for example in labelled]
        classes = sorted(set(names))
        outputs = dict(zip(classes, outputs_for(classes, config, path), strict=True))
        examples = []
        for example, name in zip(labelled, names, strict=True):
            encoded = models.tokenizer(*example.texts, truncation=True, max_length=most, verbose=False)
            inputs, types = encoded["input_ids"], encoded.get("token_type_ids")
            if inputs:
                types = None if types is None else np.array(types, np.int32)
                examples.append(Tokens(np.array(inputs, np.int32), np.array([outputs[name]]), types))
        cut = sum(len(example.inputs) == most for example in examples)
        self._takes = inspect.signature(models.outline.forward).parameters
        described = f"{len(examples):,} labelled texts in {len(classes)} classes"
        self._hold(models, examples, path, described + _cut_note(cut, most))

    def _tokens_at_once(self, device: torch.device) -> int:
        """A decoder finds a text's end by the padding, so without that token it takes texts singly."""
        if self._models.config.get_text_config().pad_token_id is None:
            return 1
        return _TOKENS_AT_ONCE["cuda" if device.type == "cuda" else "cpu"]

    def _rows(self, model: Any, batch: list[Tokens]) -> Tensor:
        inputs = self._inputs(batch, model.device)
        types = [example.types for example in batch if example.types is not None]
        if types and "token_type_ids" in self._takes:
            inputs["token_type_ids"] = _padded(types, 0, model.device)
        return self.rows(model(**inputs).logits, torch.tensor([example.labels[0] for example in batch]))


def _class_name(label: int | str, known: set[str]) -> str:
    """The name that the file gives a numbered class, if the model knows it. Else the label as it stands."""
    name = getattr(label, "name", None)
    if name in known:
        return str(name)
    return label.strip() if isinstance(label, str) else str(int(label))

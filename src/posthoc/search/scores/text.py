"""A causal language model's loss on held-out text."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import FEWEST_EXAMPLES, Score, Trial
from posthoc.search.scores.pretrained import Pretrained
from posthoc.storage.hashing import weights_hash
from posthoc.storage.text import parse_json, read_text

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model")
_USUAL_CONTEXT, _SHORTEST_CONTEXT = 256, 8
_WANTED_PIECES = 96
"""A short text is cut into shorter pieces, since the intervals come from the differences between them."""
_LOGITS_AT_ONCE, _TOKENS_AT_ONCE = 2**24, 4096
_MOST_BYTES = 2**26


def _documents(path: Path) -> list[str]:
    """A text file is one. A .jsonl file has one under "text" in each line."""
    text = read_text(path, _MOST_BYTES)
    if path.suffix.lower() != ".jsonl":
        return [text]
    documents: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        row = parse_json(line, f"line {number} of {path}") if line.strip() else {"text": ""}
        if not (isinstance(row, dict) and isinstance(row.get("text"), str)):
            raise PosthocError(f'line {number} of {path} should read like {{"text": "..."}}.')
        documents += filter(None, [row["text"]])
    return documents


class TextScore(Score):
    name, title = "loss", "loss a token"
    meaning = (
        "The mean cross-entropy of the next token on held-out text, in nats. Perplexity is e to this power."
    )
    is_known = True

    def __init__(
        self, like: Path, text: Path, base: str | None, context: int | None, device: torch.device
    ) -> None:
        documents = _documents(text)
        self._models, self._device = Pretrained(like, "AutoModelForCausalLM", base, device), device
        config = self._models.config
        kind = "".join(config.architectures or ())
        if kind and not kind.endswith(("CausalLM", "HeadModel", "Generation")):
            raise PosthocError(
                f"--text scores causal language models, and {like} holds a {kind}. Use --score."
            )
        self._tokenizer = self._models.companion("AutoTokenizer", "tokenizer", *_TOKENIZER_FILES)
        separator = self._tokenizer.eos_token_id
        end = [separator] if separator is not None and len(documents) > 1 else []
        rows = [self._tokenizer(document, verbose=False)["input_ids"] for document in documents]
        tokens = torch.tensor([token for row in rows for token in (*row, *end)], dtype=torch.long)
        length = self._length(len(tokens), context)
        self.examples = len(tokens) // length
        if self.examples < FEWEST_EXAMPLES:
            raise PosthocError(
                f"{text} has {len(tokens):,} tokens, and a sweep needs {FEWEST_EXAMPLES} pieces of {length}. "
                "Give more text."
            )
        self._vocabulary = config.get_text_config().vocab_size
        if tokens.max() >= self._vocabulary:
            raise PosthocError(f"the tokenizer has more tokens than the {self._vocabulary:,} of {like}.")
        self._pieces = tokens[: self.examples * length].view(-1, length)[shuffled(self.examples)]
        self.data = f"{text}: {self.examples:,} pieces of {length} tokens"
        self.identity = [weights_hash({"pieces": self._pieces}), length, self._models.identity]

    def _length(self, tokens: int, wanted: int | None) -> int:
        most = getattr(self._models.config.get_text_config(), "max_position_embeddings", None)
        if wanted is None:
            for_enough_pieces = max(tokens // _WANTED_PIECES, _SHORTEST_CONTEXT)
            return min(most or _USUAL_CONTEXT, _USUAL_CONTEXT, for_enough_pieces)
        if not 2 <= wanted <= (most or wanted):
            raise PosthocError(f"the context is {wanted}; this model reads from 2 to {most} tokens.")
        return wanted

    @torch.no_grad()
    def part(self, trial: Trial, examples: range) -> Tensor:
        model, length, losses = self._models.open(trial), self._pieces.shape[1], []
        batch = max(1, min(_LOGITS_AT_ONCE // self._vocabulary, _TOKENS_AT_ONCE) // length)
        for tokens in self._pieces[examples.start : examples.stop].to(self._device).split(batch):
            # A learned prompt puts logits of its own first.
            logits = model(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits[:, -length:-1]
            each = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
            losses.append(each.view(len(tokens), -1).mean(1))
        return torch.cat(losses).cpu()

    def complete(self, model: Path) -> None:
        if not any((model / file).is_file() for file in _TOKENIZER_FILES):
            self._tokenizer.save_pretrained(model)

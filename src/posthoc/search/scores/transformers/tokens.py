"""Examples as the tokens that training gave the model, with those marked that count."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from posthoc.errors import PosthocError, first_line
from posthoc.search.scores.base import FEWEST_EXAMPLES
from posthoc.search.scores.transformers.examples import Chat, Completion, Example, Instruction, Message, Text

IGNORED = -100
"""The label of a token that does not count, as in transformers."""
ALL_TOKENS = "all tokens"
_LONGEST_PIECE, _SHORTEST_PIECE = 8192, 8
_CHARACTERS_AT_ONCE = 2**16
_ALPACA = (
    "Below is an instruction that describes a task{0}. Write a response that appropriately completes the "
    "request.\n\n### Instruction:\n{1}\n\n{2}### Response:\n"
)
"""The prompt that the format is named after, which a model without a chat template was trained on."""
Span = tuple[int, int]


@dataclass
class Tokens:
    inputs: np.ndarray
    labels: np.ndarray
    """For a causal model, the inputs again with IGNORED in places. Else the target's tokens, or the class."""
    types: np.ndarray | None = None
    """Which of two texts each token belongs to, for the models that ask."""


def _shared(first: Any, second: Any) -> int:
    """The length of the start that two sequences have in common."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (they are no paths)


def _counted(ids: list[int], spans: list[Span]) -> Tokens:
    inputs = np.array(ids, np.int32)
    labels = np.full_like(inputs, IGNORED)
    for start, end in spans:
        labels[start:end] = inputs[start:end]
    return Tokens(inputs, labels)


class CausalEncoder:
    """Gives a causal model's tokens for each form of example."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _ids(self, text: str, special: bool = False) -> list[int]:
        return self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]

    @cached_property
    def _start(self) -> list[int]:
        """What the tokenizer puts before every text, such as BOS."""
        plain, marked = self._ids("a"), self._ids("a", special=True)
        return marked[: marked.index(plain[0])] if plain and plain[0] in marked else []

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self._start)] == self._start else self._start + ids

    def _ended(self, ids: list[int]) -> list[int]:
        end = self._tokenizer.eos_token_id
        return ids if end is None or ids[-1:] == [end] else [*ids, end]

    def encode(self, example: Example) -> tuple[Tokens, str]:
        """The tokens, and in words which of them count."""
        if isinstance(example, Instruction):
            example = self._as_trained(example)
        if isinstance(example, Chat):
            return self._chat(example), "the replies"
        if isinstance(example, Completion):
            prompt = self._started(self._ids(example.prompt))
            ids = self._ended(self._started(self._ids(example.prompt + example.completion)))
            return _counted(ids, [(_shared(prompt, ids), len(ids))]), "the completions"
        assert isinstance(example, Text)
        if replies := self._replies_in(example.text):
            return self._marked(example.text, replies, self._start), "the replies"
        ids = self._ended(self._started(self._ids(example.text))) if example.text else []
        return _counted(ids, [(0, len(ids))]), ALL_TOKENS

    def _as_trained(self, example: Instruction) -> Chat | Completion:
        if self._tokenizer.chat_template:
            turns = [
                {"role": "user", "content": example.request},
                {"role": "assistant", "content": example.output},
            ]
            return Chat(example.earlier + turns, len(example.earlier))
        if not example.is_alpaca:
            raise PosthocError(
                "the model has no chat template, so it is unknown how training joined the two texts. "
                "Give them as prompt and completion, with whatever stood around them."
            )
        paired = ", paired with an input that provides further context" if example.input else ""
        given = f"### Input:\n{example.input}\n\n" if example.input else ""
        return Completion(_ALPACA.format(paired, example.instruction, given), example.output)

    def _render(self, messages: list[Message], **options: Any) -> Any:
        try:
            return self._tokenizer.apply_chat_template(messages, **{"tokenize": False} | options)
        except Exception as error:  # A template raises whatever its author chose.
            raise PosthocError(f"the model's chat template refuses it: {first_line(error)}") from error

    def _chat(self, chat: Chat) -> Tokens:
        if not self._tokenizer.chat_template:
            raise PosthocError(
                "it is a chat, and the tokenizer has no chat template. Save the tokenizer that training used "
                "into the run's folder, or give the examples as prompt and completion."
            )
        text = self._render(chat.messages, **chat.options)
        replies, position = [], 0
        for number, message in enumerate(chat.messages):
            if message["role"] != "assistant" or number == 0:
                continue
            start, position = self._reply_span(chat, number, text, position)
            if number >= chat.first_scored and message.get("weight") != 0:
                replies.append((start, position))
        tokens = self._marked(text, replies, [])
        if self._marks_replies(chat) and not any(message.get("weight") == 0 for message in chat.messages):
            marking = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
            mask = np.array(self._render(chat.messages, **chat.options | marking)["assistant_masks"], bool)
            if chat.first_scored:
                mask[: np.argmax(tokens.labels != IGNORED)] = False
            tokens.labels = np.where(mask, tokens.inputs, IGNORED)
        return tokens

    def _marks_replies(self, chat: Chat) -> bool:
        template = self._tokenizer.get_chat_template(tools=chat.options.get("tools"))
        return "endgeneration" in template and self._tokenizer.is_fast

    def _reply_span(self, chat: Chat, number: int, text: str, after: int) -> Span:
        """Where in the whole conversation's `text` the model itself would have written message `number`."""
        prompt = self._render(chat.messages[:number], add_generation_prompt=True, **chat.options)
        answered = self._render(chat.messages[: number + 1], **chat.options)
        if text.startswith(answered) and answered.startswith(prompt):
            return len(prompt), len(answered)
        # Some templates write earlier turns anew, as when they drop old reasoning. Then the text must differ
        # from one with another reply just where the reply is.
        content = chat.messages[number]["content"]
        stand_in = "\u2603" if "\u2603" not in content else "\u2604"
        other = [*chat.messages]
        other[number] = {"role": "assistant", "content": stand_in}
        changed = self._render(other, **chat.options)
        start = max(_shared(text, changed), after)
        if text.startswith(prompt):
            start = min(start, len(prompt))
        end = len(text) - _shared(text[start:][::-1], changed[::-1])
        return start, end + _shared(text[end:], self._turn_marks[1])

    @cached_property
    def _turn_marks(self) -> tuple[str, str]:
        """What the template writes between a question and its reply, and after a reply."""
        if not self._tokenizer.chat_template:
            return "", ""
        roles = ("user", "assistant") * 2
        turns = [{"role": role, "content": f"TURN{number}"} for number, role in enumerate(roles)]
        try:
            text, last = self._render(turns), self._render(turns[:2])
        except PosthocError:
            return "", ""
        opening = text.partition("TURN0")[2].partition("TURN1")[0]
        between = text.partition("TURN1")[2].partition("TURN2")[0]
        closing = between[: _shared(between, last.partition("TURN1")[2])]
        return opening, closing

    def _replies_in(self, text: str) -> list[Span]:
        """Of a chat that was stored with its template already applied."""
        opening, closing = self._turn_marks
        if not opening.strip() or not closing.strip():
            return []
        replies: list[Span] = []
        position = text.find(opening)
        while position >= 0:
            start = position + len(opening)
            end = text.find(closing.strip(), start)
            if end < 0:
                return [*replies, (start, len(text))]
            end += _shared(text[end:], closing.lstrip())
            replies.append((start, end))
            position = text.find(opening, end)
        return replies

    def _marked(self, text: str, spans: list[Span], start: list[int]) -> Tokens:
        """The tokens that overlap these spans of characters count. `start` leads, unless the text has it."""
        ids = self._ids(text)
        lead = [] if ids[: len(start)] == start else start
        places = [[len(lead) + _shared(self._ids(text[:edge]), ids) for edge in span] for span in spans]
        return _counted(lead + ids, [(first, last) for first, last in places])

    def split(self, ids: np.ndarray, most: int) -> list[Tokens]:
        """One text in pieces of `most` tokens, each begun as the tokenizer begins a text."""
        start = np.array(self._start, np.int32)
        step = max(most - len(start), 1)
        pieces = [np.concatenate([start, ids[at : at + step]]) for at in range(len(start), len(ids), step)]
        return [Tokens(piece, piece) for piece in pieces if len(piece) > 1]

    def pieces(self, text: str, context: int, is_chosen: bool, path: Path) -> list[Tokens]:
        """Running text at the model's `context`. Unless the user chose that, a short text gets less."""
        parts = [np.array(self._ids(part), np.int32) for part in _parts(text)]
        ids = np.concatenate([np.array(self._start, np.int32), *parts])
        if not is_chosen:
            enough = max(len(ids) // FEWEST_EXAMPLES, _SHORTEST_PIECE)
            context = min(context, _LONGEST_PIECE, enough)
        pieces = self.split(ids, context)
        if len(pieces) < FEWEST_EXAMPLES:
            raise PosthocError(
                f"{path} has {len(ids):,} tokens, and a sweep needs {FEWEST_EXAMPLES} pieces of {context:,}. "
                "Give more text."
            )
        return pieces


def _parts(text: str) -> Iterator[str]:
    """Stretches that end between words. A tokenizer needs far more memory than the text that it is given."""
    start = 0
    while start < len(text):
        end = start + _CHARACTERS_AT_ONCE
        if end < len(text):
            space = text.rfind(" ", start + 1, end)
            end = space if space > 0 else end
        yield text[start:end]
        start = end

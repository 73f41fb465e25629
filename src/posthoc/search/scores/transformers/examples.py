"""What the rows of a held-out file mean: texts, chats, pairs or labelled texts, told by their columns."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from posthoc.errors import PosthocError
from posthoc.search.scores.transformers.loading import OWN_TRAINER
from posthoc.search.scores.transformers.tables import Row
from posthoc.storage.text import parse_json

T = TypeVar("T")
Message = dict[str, Any]

_CHATS = ("messages", "conversations", "conversation", "chat", "dialog", "dialogue")
_TEXTS = ("text", "content", "sentence", "document")
_ALPACA = (("instruction", "output"), ("instruction", "response"))
_PAIRS = (
    *(("source", "target"), ("src", "tgt"), ("source_text", "target_text"), ("input_text", "target_text")),
    *(("input", "output"), ("input", "target"), ("inputs", "targets"), ("question", "answer")),
    *(("prompt", "response"), ("query", "response"), ("article", "highlights"), ("article", "summary")),
    *(("document", "summary"), ("dialogue", "summary"), ("text", "summary"), ("text", "target")),
)
_LABELS = ("label", "labels", "class", "category", "target", "sentiment")
_CLASSIFIED = (
    *(("text", "text_pair"), ("sentence1", "sentence2"), ("premise", "hypothesis"), ("text1", "text2")),
    *(("question1", "question2"), ("question", "sentence"), ("text_a", "text_b")),
    *((name,) for name in (*_TEXTS, "review", "tweet", "comment", "input")),
)
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}
_ROLES |= {"function_call": "assistant", "chatgpt": "assistant"}


@dataclass
class Text:
    text: str


@dataclass
class Chat:
    messages: list[Message]
    first_scored: int = 0
    """Replies before this message belong to the prompt."""
    options: dict[str, Any] = field(default_factory=dict)
    """For the template, such as its tools."""


@dataclass
class Completion:
    """A prompt exactly as the model was given it, and what follows."""

    prompt: str
    completion: str


@dataclass
class Instruction:
    """A request and its answer, which training wrapped in a template."""

    instruction: str
    input: str
    output: str
    earlier: list[Message] = field(default_factory=list)
    is_alpaca: bool = False

    @property
    def request(self) -> str:
        return "\n".join(filter(None, [self.instruction, self.input]))


@dataclass
class Labelled:
    texts: list[str]
    label: int | str


Example = Text | Chat | Completion | Instruction


def _first_present(choices: Iterable[Sequence[str]], rows: list[Row]) -> Sequence[str] | None:
    columns = {name for row in rows for name in row}
    return next((names for names in choices if columns.issuperset(names)), None)


def _each(read: Callable[[Row], T], rows: list[Row], path: Path) -> list[T]:
    examples = []
    for number, row in enumerate(rows, 1):
        if all(cell == "" for cell in row.values()):
            continue
        try:
            examples.append(read(row))
        except PosthocError as error:
            raise PosthocError(f"example {number} of {path}: {error}") from None
    return examples


def _not_understood(rows: list[Row], path: Path, wanted: str) -> PosthocError:
    columns = ", ".join(sorted({name for row in rows for name in row})[:12]) or "none"
    return PosthocError(f"{path} has the columns {columns}, and {wanted}. {OWN_TRAINER}")


def _text(row: Row, column: str) -> str:
    cell = row.get(column)
    if cell is None:
        raise PosthocError(f"it has no '{column}'.")
    if isinstance(cell, dict | list | bytes):
        raise PosthocError(f"its '{column}' should be text, not {cell!r:.60}.")
    return str(cell)


def _nested(cell: Any, column: str) -> Any:
    """A CSV file holds a list as its JSON."""
    return parse_json(cell, f"its '{column}'") if isinstance(cell, str) else cell


def _message(turn: Any) -> Message:
    """From OpenAI's form or ShareGPT's."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise PosthocError(
            f'a message should read like {{"role": "user", "content": "..."}}, not {turn!r:.60}.'
        )
    content = turn.get("content", turn.get("value", ""))
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise PosthocError(f"a message holds more than text. {OWN_TRAINER}")
        content = "".join(part["text"] for part in content)
    others = {key: value for key, value in turn.items() if key not in ("from", "value")}
    return others | {"role": _ROLES.get(role.lower(), role.lower()), "content": str(content)}


def _messages(row: Row, column: str) -> list[Message]:
    turns = _nested(row.get(column), column)
    if not isinstance(turns, list):
        raise PosthocError(f"its '{column}' should be a list of messages.")
    return [_message(turn) for turn in turns]


def _system(row: Row) -> list[Message]:
    return [{"role": "system", "content": _text(row, "system")}] if row.get("system") else []


def _chat(row: Row, column: str, continued_in: str | None = None) -> Chat:
    if row.get("image") or row.get("images") or row.get("audio"):
        raise PosthocError(f"it holds more than text. {OWN_TRAINER}")
    messages = _messages(row, column)
    if not any(message["role"] == "system" for message in messages):
        messages = _system(row) + messages
    options = dict(_nested(row.get("chat_template_kwargs") or {}, "chat_template_kwargs"))
    if tools := _nested(row.get("tools") or [], "tools"):
        options["tools"] = tools
    if continued_in:
        return Chat(messages + _messages(row, continued_in), len(messages), options)
    return Chat(messages, 0, options)


def _completion(row: Row) -> Chat | Completion:
    if isinstance(row.get("prompt"), list):
        return _chat(row, "prompt", continued_in="completion")
    return Completion(_text(row, "prompt"), _text(row, "completion"))


def _alpaca(row: Row, answer: str) -> Completion | Instruction:
    output, written_out = _text(row, answer), row.get("text")
    if output and isinstance(written_out, str) and written_out.endswith(output) and written_out != output:
        return Completion(written_out.removesuffix(output), output)
    earlier = _system(row)
    for exchange in _nested(row.get("history") or [], "history"):
        if not (isinstance(exchange, list) and len(exchange) == 2):
            raise PosthocError("its 'history' should be a list of [question, answer] pairs.")
        earlier += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
    given = str(row.get("input") or row.get("context") or "")
    return Instruction(_text(row, "instruction"), given, output, earlier, is_alpaca=True)


def _holds_messages(rows: list[Row], column: str) -> bool:
    cells = (row.get(column) for row in rows)
    return any(isinstance(cell, list) or str(cell).startswith("[{") for cell in cells)


def _pair_reader(rows: list[Row]) -> Callable[[Row], Example] | None:
    if _first_present([("prompt", "completion")], rows):
        return _completion
    if alpaca := _first_present(_ALPACA, rows):
        return lambda row: _alpaca(row, alpaca[1])
    if pair := _first_present(_PAIRS, rows):
        return lambda row: Instruction(_text(row, pair[0]), "", _text(row, pair[1]), _system(row))
    return None


def causal_examples(rows: list[Row], path: Path) -> list[Example]:
    """For a model that continues text."""
    read: Callable[[Row], Example] | None = _pair_reader(rows)
    chats = next((column for column in _CHATS if _holds_messages(rows, column)), None)
    texts = _first_present([(name,) for name in _TEXTS], rows)
    is_only_a_pair = not _first_present([("prompt", "completion"), *_ALPACA], rows)
    if _first_present([("chosen", "rejected")], rows):
        raise PosthocError(f"{path} holds preferences, whose loss needs a reference model. {OWN_TRAINER}")
    if _first_present([("role", "content")], rows):
        raise PosthocError(
            f'{path} has a message in each row. Give each chat a row, as {{"messages": [...]}}.'
        )
    if chats:
        return _each(lambda row: _chat(row, chats), rows, path)
    # Beside the columns that it was made from, `text` is what training saw.
    if texts and (read is None or (is_only_a_pair and texts[0] == "text")):
        return _each(lambda row: Text(_text(row, texts[0])), rows, path)
    if read:
        return _each(read, rows, path)
    wanted = "a language model needs text, messages, prompt and completion, or instruction and output"
    raise _not_understood(rows, path, wanted)


def paired_examples(rows: list[Row], path: Path) -> list[Completion]:
    """For a model that reads one text and writes another."""
    read = _pair_reader(rows)
    if read is None:
        raise _not_understood(rows, path, "a sequence-to-sequence model needs source and target")

    def as_pair(row: Row) -> Completion:
        example = read(row)
        if isinstance(example, Instruction):
            return Completion(example.request, example.output)
        if not isinstance(example, Completion):
            raise PosthocError("it is a chat, and a sequence-to-sequence model needs source and target.")
        return example

    return _each(as_pair, rows, path)


def labelled_examples(rows: list[Row], path: Path) -> list[Labelled]:
    """For a classifier of one text or of two."""
    label = _first_present([(name,) for name in _LABELS], rows)
    texts = _first_present(_CLASSIFIED, rows)
    if not label or not texts:
        raise _not_understood(rows, path, "a classifier needs text and label, and for pairs text_pair")

    def read(row: Row) -> Labelled:
        cell = row.get(label[0])
        if isinstance(cell, float) and cell.is_integer():
            cell = int(cell)
        if not isinstance(cell, int | str) or cell == "":
            raise PosthocError(f"its '{label[0]}' should be one class's name or number, not {cell!r:.60}.")
        return Labelled([_text(row, column) for column in texts], cell)

    return _each(read, rows, path)

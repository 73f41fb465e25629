"""What the candidates are asked to draw: the trigger words, the prompts, and each picture's seed."""

import itertools
import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from posthoc.data.prompts import read_prompts
from posthoc.errors import PosthocError, warn
from posthoc.limits import MAX_METADATA_BYTES
from posthoc.storage.text import read_text

BLOCK = 4
"""Pictures come in blocks of two prompts by two seeds, which show both variety and prompt following."""
MOST_PROMPTS = 32
_PLACEHOLDER = "[trigger]"
_SETTINGS = {
    "snow": "in deep snow",
    "beach": "on a sunny beach",
    "neon": "on a city street at night, with neon signs",
    "jungle": "in a green jungle",
    "library": "in an old library",
    "desert": "in the desert at sunset",
    "moon": "on the moon",
    "lavender": "in a field of lavender",
    "kitchen": "in a bright kitchen",
    "underwater": "underwater, among corals",
    "autumn": "among red autumn leaves",
    "stage": "on a stage, in a spotlight",
}
"""Each by the word that shows a caption to have it."""
_USUAL_PROMPTS, _OPENING_WORDS = 8, 6
_FILLERS = frozenset(
    {"a", "an", "the", "of", "in", "on", "at", "with", "and", "is", "this", "to", "by", "shows"}
    | {"photo", "photograph", "picture", "image", "video", "close-up", "closeup"}
)
_SHARE_OF_CAPTIONS = 0.8
_KOHYA_OPTIONS = re.compile(r"\s--[a-z]\w*\s.*")
"""In kohya's, musubi's and ai-toolkit's sample prompts, the size, seed and so on follow the prompt."""


class Shot(NamedTuple):
    """One picture to draw."""

    prompt: str | None
    seed: int


@dataclass(frozen=True)
class Shots:
    """The same endless series for every candidate."""

    prompts: Sequence[str]
    first_seed: int

    def __call__(self, numbers: range) -> list[Shot]:
        return [self._shot(number) for number in numbers]

    def _shot(self, number: int) -> Shot:
        if len(self.prompts) < 2:
            return Shot(self.prompts[0] if self.prompts else None, self.first_seed + number)
        block, place = divmod(number, BLOCK)
        prompt = self.prompts[(2 * block + place % 2) % len(self.prompts)]
        return Shot(prompt, self.first_seed + 2 * block + place // 2)


def _phrases(caption: str) -> list[list[str]]:
    return [phrase.split() for phrase in re.split(r"[,;:\n，、。]|\.(?:\s|$)", caption)]  # noqa: RUF001


def trigger_of(captions: Sequence[str]) -> str | None:
    """The first run of words that nearly all captions share, without "a photo of" and the like."""
    spelled = [f" {' , '.join(' '.join(words) for words in _phrases(one.lower()))} " for one in captions]

    def is_shared(words: list[str]) -> bool:
        run = f" {' '.join(words).lower()} "
        return sum(run in caption for caption in spelled) >= _SHARE_OF_CAPTIONS * len(captions)

    for words in (words for caption in captions[:5] for words in _phrases(caption)):
        for start, word in enumerate(words):
            if word.lower() in _FILLERS or not is_shared([word]):
                continue
            end = start + 1
            while end < len(words) and is_shared(words[start : end + 1]):
                end += 1
            while words[end - 1].lower() in _FILLERS:
                end -= 1
            return " ".join(words[start:end])
    return None


def new_settings(trigger: str | None, captions: Sequence[str]) -> list[str]:
    """The trigger words in places that no caption names, as far as there are such.

    A style often has no trigger, and the first words of captions then take its place.
    """
    seen = " ".join(captions).lower()
    words = sorted(_SETTINGS, key=lambda word: word in seen)
    openings = [" ".join(_phrases(caption)[0][:_OPENING_WORDS]) for caption in captions[:_USUAL_PROMPTS]]
    subjects = itertools.cycle([trigger] if trigger else openings)
    return [f"{next(subjects)} {_SETTINGS[word]}" for word in words[:_USUAL_PROMPTS]]


def _in_file(path: str | os.PathLike[str]) -> list[str]:
    if not os.fspath(path).lower().endswith(".toml"):
        return read_prompts(path)
    try:
        shared = tomllib.loads(read_text(path, MAX_METADATA_BYTES))["prompt"]
        return [(shared | subset)["prompt"].strip() for subset in shared["subset"]]
    except (tomllib.TOMLDecodeError, KeyError, TypeError, AttributeError) as error:
        raise PosthocError(
            f"{path} should be TOML as kohya reads it, with a prompt under each [[prompt.subset]]: {error}"
        ) from error


def given_prompts(given: str | os.PathLike[str] | Sequence[str], trigger: str | None) -> list[str]:
    """From a list or a file, which may be a trainer's own file of sample prompts."""
    lines = _in_file(given) if isinstance(given, str | os.PathLike) else list(given)
    prompts = list(dict.fromkeys(_KOHYA_OPTIONS.sub("", line) for line in lines if not line.startswith("#")))
    if not prompts:
        raise PosthocError("--prompts holds no prompt. Write one on each line.")
    if len(prompts) > MOST_PROMPTS:
        warn(f"of the {len(prompts):,} prompts, the first {MOST_PROMPTS} are drawn.")
    if trigger is None and any(_PLACEHOLDER in prompt for prompt in prompts):
        raise PosthocError(f"the prompts have {_PLACEHOLDER}, and no trigger word was found. Give --trigger.")
    return [prompt.replace(_PLACEHOLDER, trigger or "") for prompt in prompts[:MOST_PROMPTS]]

"""A frozen transformers model that turns prompts into a fixed number of feature vectors."""

import html
import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, Self

import torch
from torch import Tensor

from posthoc.data.encoded import encode_captions
from posthoc.data.types import Dataset
from posthoc.devices import to_device
from posthoc.errors import PosthocError, require, warn
from posthoc.storage.hashing import digest, weights_fingerprint
from posthoc.storage.remote import localise
from posthoc.weights.pretrained import MODEL_FILES, load_network, load_part

DEFAULT_ENCODER, DEFAULT_LENGTH = "google/flan-t5-base", 64
_REMEMBERED = 256


def _load(name: str) -> tuple[Any, Any]:
    transformers = require("transformers", "transformers", "A text encoder")
    folder, what = localise(name, only=MODEL_FILES), f"the text encoder {name}"
    if not (folder / "config.json").is_file():
        raise PosthocError(f"{name} is not a transformers model folder: it has no config.json.")
    config = load_part(transformers, "AutoConfig", folder, what)
    config = config.text_config if config.model_type == "clip" else config
    with torch.random.fork_rng(devices=[]):
        model = load_network(
            transformers, "AutoModelForTextEncoding", folder, what, unused="pooler", config=config
        )
    # BERT's pooler is never used, and is random where a checkpoint lacks it.
    if hasattr(model, "pooler"):
        model.pooler = None
    return model, load_part(transformers, "AutoTokenizer", folder, what)


def _as_openclip_reads(text: str) -> str:
    """With straight quotes and no mojibake or HTML entities, even twice-escaped ones."""
    ftfy = require("ftfy", "transformers", "Cleaning text as OpenCLIP does")
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())


class TextEncoder:
    """T5, BERT, CLIP's text tower and their kin. Features are float16, whether cached or fresh.

    `like_openclip` cleans and cuts text as that library does, for models that were trained with it.
    """

    def __init__(
        self,
        name: str,
        length: int,
        truncate: bool = False,
        *,
        like_openclip: bool = False,
        parts: tuple[Any, Any] | None = None,
    ) -> None:
        self.name, self.length, self.truncate = name, length, truncate or like_openclip
        self._cleans, self._in_pipeline = like_openclip, parts is not None
        self.model, self._tokenizer = parts or _load(name)
        self.model.requires_grad_(False)
        self.width: int = self.model.config.hidden_size
        most = getattr(self.model.config, "max_position_embeddings", length)
        if length > most:
            raise PosthocError(f"text_length is {length}, and {name} reads at most {most} tokens.")
        self._one = lru_cache(_REMEMBERED)(lambda prompt, device: self.encode([prompt])[0])

    @classmethod
    def of_pipeline(cls, model: Any, tokenizer: Any, length: int | None = None) -> Self:
        """As diffusers' pipelines use theirs: padded by the tokenizer, cut, and in the model's own dtype."""
        length = length or int(min(tokenizer.model_max_length, model.config.max_position_embeddings))
        return cls("the pipeline's text encoder", length, truncate=True, parts=(model, tokenizer))

    def to(self, device: torch.device) -> Self:
        if self.model.device != device:
            self.model.to(device)
        return self

    @cached_property
    def fingerprint(self) -> str:
        words = sorted(self._tokenizer.get_vocab().items())
        if self._in_pipeline:
            tokenizer = digest(words, self._padded([""])[0])
            return weights_fingerprint(
                self.model, "text", tokenizer, getattr(self.model.config, "hidden_act", self.length)
            )
        return weights_fingerprint(self.model, "text", self.length, words)

    def _numbers(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.encode(errors="replace").decode() for text in texts]
        if self._cleans:
            texts = list(map(_as_openclip_reads, texts))
        rows: list[list[int]] = self._tokenizer(texts, verbose=False)["input_ids"]
        longest = max(range(len(rows)), key=lambda number: len(rows[number]))
        if len(rows[longest]) <= self.length:
            return rows
        if not self.truncate:
            text = texts[longest]
            raise PosthocError(
                f"the text '{text[:60]}{'...' * (len(text) > 60)}' is too long: it has "
                f"{len(rows[longest]):,} tokens, and the model reads {self.length}. Shorten it, or train "
                "with a larger model.text_length or with model.truncate_text=true (--text-length and "
                "--truncate-text for `posthoc data encode`)."
            )
        warn(f"text of more than {self.length} tokens is too long for the model, and its end is cut off.")
        return list(self._tokenizer(texts, truncation=True, max_length=self.length)["input_ids"])

    def _padded(self, texts: Sequence[str]) -> tuple[list[list[int]], list[int]]:
        """Rows of one length, and how many tokens of each are text."""
        rows = self._numbers(texts)
        padding = 0 if self._is_clip and not self._in_pipeline else self._tokenizer.pad_token_id or 0
        return [row + [padding] * (self.length - len(row)) for row in rows], list(map(len, rows))

    @property
    def _is_clip(self) -> bool:
        return bool(self.model.config.model_type == "clip_text_model")

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        """(N, length, width)."""
        (rows, lengths), device = self._padded(texts), self.model.device
        # OpenCLIP pads with token 0 and keeps the features there, and published models expect them.
        hides_padding = not self._is_clip or (
            self._in_pipeline and getattr(self.model.config, "use_attention_mask", False)
        )
        numbers = to_device(torch.tensor(rows), device)
        is_text = to_device(torch.arange(self.length) < torch.tensor(lengths)[:, None], device)
        with torch.autocast(device.type, enabled=False):
            mask = is_text.long() if hides_padding else None
            features = self.model(input_ids=numbers, attention_mask=mask).last_hidden_state
        if self._in_pipeline:
            return features
        return (features * is_text[..., None] if hides_padding else features).half()

    @torch.no_grad()
    def outputs(self, texts: Sequence[str]) -> Any:
        """All that the model returns, with padding left visible, as SDXL, SD3 and Flux read theirs."""
        numbers = to_device(torch.tensor(self._padded(texts)[0]), self.model.device)
        with torch.autocast(numbers.device.type, enabled=False):
            return self.model(input_ids=numbers, output_hidden_states=self._is_clip)

    def remembered(self, prompts: Sequence[str]) -> Tensor:
        """Like `encode`, for prompts that recur. Each is encoded alone, so its batch cannot change a bit."""
        with torch.autocast(self.model.device.type, enabled=False):  # In bfloat16 it cannot stack float16.
            return torch.stack([self._one(prompt, self.model.device) for prompt in prompts])

    def cache_key(self) -> str:
        """Of all that shapes the features: also merges, casing and activations, which `fingerprint` lacks."""
        settings = self.model.config.to_dict()
        settings = {
            key: value for key, value in settings.items() if not key.startswith(("_", "transformers"))
        }
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        rules = json.loads(backend.to_str()) if backend else {}
        # These two are those of the last call.
        rules |= {"truncation": None, "padding": None}
        details = json.dumps([settings, rules], sort_keys=True, default=str)
        return digest(self.fingerprint, self.truncate, self._cleans, details)

    def cached(self, dataset: Dataset, batch: int = 64) -> Dataset:
        """`dataset` with the `text` of its captions, from the cache, unless it brings its own features."""
        if dataset.spec.kind == "tokens" and (given := dataset.load([0]).get("text")) is not None:
            if given.shape[1:] != (self.length, self.width):
                raise PosthocError(
                    f"the data holds text features of {given.shape[1]} x {given.shape[2]}, and {self.name} "
                    f"gives {self.length} x {self.width}. Set model.text_encoder and model.text_length to "
                    "those that made them: prompts are encoded with these."
                )
            return dataset
        return encode_captions(
            dataset, self.cache_key(), lambda captions: {"text": self.encode(captions)}, batch
        )

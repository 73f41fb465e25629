"""A frozen transformers model that turns prompts into a fixed number of feature vectors."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from posthoc.data.encoded import encode_captions, weights_fingerprint
from posthoc.data.types import Dataset
from posthoc.errors import PosthocError, require, warn
from posthoc.storage.remote import localise

DEFAULT_ENCODER, DEFAULT_LENGTH = "google/flan-t5-base", 64
_FILES = ("*.json", "*.txt", "*.model", "model*.safetensors", "pytorch_model*.bin")
_REMEMBERED = 256


def _load(name: str) -> tuple[Any, Any]:
    transformers = require("transformers", "transformers", "A text encoder")
    folder = localise(name, only=_FILES)
    if not (folder / "config.json").is_file():
        raise PosthocError(f"{name} is not a transformers model folder: it has no config.json.")
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.disable_progress_bar()
    # The library lists every weight of a decoder or an image tower that is left out.
    logging.set_verbosity_error()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model, report = transformers.AutoModelForTextEncoding.from_pretrained(
            folder,
            config=config.text_config if config.model_type == "clip" else config,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=False,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise PosthocError(
            f"cannot load {name} as a text encoder: {str(error).strip().splitlines()[0]}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise PosthocError(f"the text encoder {name} lacks {len(missing)} tensors, such as '{missing[0]}'.")
    # BERT's pooler is never used, and is random where a checkpoint lacks it.
    if hasattr(model, "pooler"):
        model.pooler = None
    return model.eval().requires_grad_(False), tokenizer


class TextEncoder:
    """T5, BERT, CLIP's text tower and their kin. Features are float16, whether cached or fresh."""

    def __init__(self, name: str, length: int, truncate: bool = False) -> None:
        self.name, self.length, self.truncate = name, length, truncate
        with torch.random.fork_rng(devices=[]):
            self.model, self._tokenizer = _load(name)
        self.width: int = self.model.config.hidden_size
        if length > (most := getattr(self.model.config, "max_position_embeddings", length)):
            raise PosthocError(f"text_length is {length}, and {name} reads at most {most} tokens.")
        self._one = lru_cache(_REMEMBERED)(lambda prompt: self.encode([prompt])[0])

    @cached_property
    def fingerprint(self) -> str:
        return weights_fingerprint(
            self.model, "text", self.length, sorted(self._tokenizer.get_vocab().items())
        )

    def _numbers(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.encode(errors="replace").decode() for text in texts]
        rows: list[list[int]] = self._tokenizer(texts, verbose=False)["input_ids"]
        longest = max(range(len(rows)), key=lambda number: len(rows[number]))
        if len(rows[longest]) <= self.length:
            return rows
        if not self.truncate:
            text = texts[longest]
            raise PosthocError(
                f"the text '{text[:60]}{'...' * (len(text) > 60)}' is too long: it has "
                f"{len(rows[longest]):,} tokens, and the model reads {self.length}. Shorten it, or train "
                "with a larger model.text_length or with model.truncate_text=true."
            )
        warn(f"text of more than {self.length} tokens is too long for the model, and its end is cut off.")
        return list(self._tokenizer(texts, truncation=True, max_length=self.length)["input_ids"])

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        """(N, length, width)."""
        rows, device = self._numbers(texts), self.model.device
        # OpenCLIP pads with token 0 and keeps the features there, and published models expect them.
        is_clip = self.model.config.model_type == "clip_text_model"
        padding = 0 if is_clip else self._tokenizer.pad_token_id or 0
        numbers = torch.tensor([row + [padding] * (self.length - len(row)) for row in rows], device=device)
        used = torch.tensor([self.length if is_clip else len(row) for row in rows], device=device)
        read = torch.arange(self.length, device=device) < used[:, None]
        with torch.autocast(device.type, enabled=False):
            features = self.model(input_ids=numbers, attention_mask=read.long()).last_hidden_state
        return (features * read[..., None]).half()

    def remembered(self, prompts: Sequence[str]) -> Tensor:
        """Like `encode`, for prompts that recur. Each is encoded alone, so its batch cannot change a bit."""
        return torch.stack([self._one(prompt).to(self.model.device) for prompt in prompts])

    def cached(self, dataset: Dataset, batch: int = 64) -> Dataset:
        """`dataset` with the `text` of its captions, from the cache."""
        key = f"{self.fingerprint} {self.truncate}"
        return encode_captions(dataset, key, lambda captions: {"text": self.encode(captions)}, batch)

"""Small runs that transformers' `Trainer` writes, for `benchmarks.quality.checkpoints`.

The search was tuned on `TUNING` alone, and the results report on `HELD_BACK`.
The text is Python's standard library and manual. The images are Fashion-MNIST's (Zalando SE, MIT licence).
"""

import random
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data

BLOCK, LETTERS = 32, 96


@cache
def blocks(kind):
    """Pieces of code or of prose, as printable ASCII, in a fixed random order."""
    if kind == "code":
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
        text = " ".join(path.read_text("utf-8") for path in files)
    else:
        text = " ".join(dict.fromkeys(line for topic in topics.values() for line in topic.splitlines()))
    letters = torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore"))) - 32
    pieces = letters[: len(letters) // BLOCK * BLOCK].view(-1, BLOCK).clamp(0, LETTERS - 1)
    pieces = pieces[random.Random(0).sample(range(len(pieces)), len(pieces))]
    return pieces, pieces


@cache
def fashion():
    config = DataConfig(path="fashion-mnist", resolution=14, channels=1)
    batch = open_data(config).reference.load(range(20_000))
    return batch["image"] / 127.5 - 1, batch["label"]


class Network(nn.Module):
    """`losses` gives a value for each example. The `Trainer` calls `forward`."""

    def __init__(self, body, loss):
        super().__init__()
        self.body, self.loss = body, loss

    def losses(self, inputs, labels):
        return self.loss(self.body, inputs, labels)

    def forward(self, inputs, labels):
        return {"loss": self.losses(inputs, labels).mean()}


def class_losses(body, images, labels):
    return F.cross_entropy(body(images), labels, reduction="none")


def pixel_losses(body, images, _):
    return (body(images[:, :, :7]) - images[:, :, 7:].flatten(1)).square().mean(1)


def window_losses(body, letters, _):
    logits = body(letters.unfold(1, 4, 1)[:, :-1])
    return (
        F.cross_entropy(logits.flatten(0, 1), letters[:, 4:].flatten(), reduction="none")
        .view(len(letters), -1)
        .mean(1)
    )


def llama_losses(body, letters, _):
    logits = body(input_ids=letters, use_cache=False).logits[:, :-1]
    return (
        F.cross_entropy(logits.flatten(0, 1), letters[:, 1:].flatten(), reduction="none")
        .view(len(letters), -1)
        .mean(1)
    )


def perceptron(width=64):
    return Network(
        nn.Sequential(nn.Flatten(), nn.Linear(196, width), nn.ReLU(), nn.Linear(width, 10)), class_losses
    )


def letter_model():
    layers = [nn.Embedding(LETTERS, 12), nn.Flatten(2), nn.Linear(48, 96), nn.ReLU(), nn.Linear(96, LETTERS)]
    return Network(nn.Sequential(*layers), window_losses)


def inpainter():
    return Network(nn.Sequential(nn.Flatten(), nn.Linear(98, 96), nn.GELU(), nn.Linear(96, 98)), pixel_losses)


def cnn(norm=nn.BatchNorm2d):
    sizes = ((1, 8), (8, 16))
    layers = [layer for a, b in sizes for layer in (nn.Conv2d(a, b, 3, 2, 1), norm(b), nn.ReLU())]
    return Network(nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 10)), class_losses)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return Network(LlamaForCausalLM(LlamaConfig(vocab_size=LETTERS, **sizes)), llama_losses)


def pretrained(build, adapted=False):
    """After 500 steps on code. With `adapted`, only a LoRA is trained further."""
    model, (letters, _) = build(), blocks("code")
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for step, batch in enumerate(letters[-8000:].split(16)):
        optimizer.param_groups[0]["lr"] = 0.01 * min(1, (500 - step) / 200)
        optimizer.zero_grad()
        model(batch, batch)["loss"].backward()
        optimizer.step()
    if adapted:
        import peft

        model.body = peft.get_peft_model(model.body, peft.LoraConfig(r=4, target_modules="all-linear"))
    return model


@dataclass
class Run:
    build: Callable[[], Network]
    data: Callable[[], tuple]
    sizes: tuple[int, int, int]
    """The examples for training, validation and the test."""
    steps: int
    rate: float
    schedule: str = "constant"
    checkpoints: int = 20
    batch: int = 16
    logs_figures: bool = True
    """Whether the `Trainer` stores its validation losses, which the sweep may use."""
    seed: int = 0

    @cached_property
    def splits(self):
        train, valid, test = self.sizes
        ends = {
            "valid": (0, valid),
            "test": (valid, valid + test),
            "train": (valid + test, valid + test + train),
        }
        order = torch.randperm(len(self.data()[0]), generator=torch.Generator().manual_seed(self.seed))
        return {name: [part[order[start:end]] for part in self.data()] for name, (start, end) in ends.items()}

    def open(self, folder):
        """Train it into `folder`, unless that was done."""
        torch.manual_seed(self.seed)
        self.folder, self.model = folder, self.build()
        if not (folder / f"checkpoint-{self.steps}").exists():
            shutil.rmtree(folder, ignore_errors=True)
            self._train()
        every = self.steps // self.checkpoints
        steps = range(every, self.steps + 1, every)
        self.states = [load_file(folder / f"checkpoint-{step}" / "model.safetensors") for step in steps]
        self.has_statistics = any("running_mean" in name for name in self.states[0])

    def _train(self):
        from transformers import PrinterCallback, Trainer, TrainingArguments

        def collate(rows):
            return dict(zip(("inputs", "labels"), map(torch.stack, zip(*rows, strict=True)), strict=True))

        every = self.steps // self.checkpoints
        arguments = TrainingArguments(
            self.folder,
            max_steps=self.steps,
            learning_rate=self.rate,
            lr_scheduler_type=self.schedule,
            per_device_train_batch_size=self.batch,
            per_device_eval_batch_size=self.sizes[1],
            save_steps=every,
            eval_steps=every,
            eval_strategy="steps" if self.logs_figures else "no",
            seed=self.seed,
            save_only_model=True,
            remove_unused_columns=False,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        train, valid = (torch.utils.data.TensorDataset(*self.splits[name]) for name in ("train", "valid"))
        trainer = Trainer(self.model, arguments, collate, train, valid)
        trainer.remove_callback(PrinterCallback)
        trainer.train()

    @torch.no_grad()
    def recompute(self, weights):
        self.model.load_state_dict(weights)
        torch.optim.swa_utils.update_bn(self.splits["train"][0][:1000].split(500), self.model.body)
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    @torch.no_grad()
    def losses(self, weights, split, indices=slice(None)):
        self.model.load_state_dict(weights)
        parts = (part[indices].split(256) for part in self.splits[split])
        return torch.cat([self.model.eval().losses(*batch) for batch in zip(*parts, strict=True)])


CODE, PROSE = partial(blocks, "code"), partial(blocks, "prose")
TUNED = partial(pretrained, letter_model)
TUNING = {
    "letters": Run(letter_model, CODE, (20_000, 300, 1200), 600, 0.02),
    "letters-slow": Run(letter_model, CODE, (20_000, 300, 1200), 400, 0.004, logs_figures=False, seed=1),
    "letters-cosine": Run(letter_model, CODE, (20_000, 150, 1200), 400, 0.02, "cosine", 10, seed=2),
    "tuned-early": Run(TUNED, PROSE, (60, 200, 1200), 100, 0.004, seed=3),
    "tuned-middle": Run(TUNED, PROSE, (300, 300, 1200), 300, 0.01, logs_figures=False, seed=4),
    "tuned-linear": Run(TUNED, PROSE, (200, 60, 1200), 160, 0.01, "linear", 8, seed=5),
    "tuned-late": Run(TUNED, PROSE, (800, 100, 1200), 240, 0.01, checkpoints=12, seed=6),
    "clothes": Run(perceptron, fashion, (8000, 1200, 6000), 600, 0.005, batch=32, seed=7),
    "clothes-few": Run(perceptron, fashion, (600, 1200, 6000), 600, 0.005, batch=32, seed=8),
    "clothes-unlogged": Run(perceptron, fashion, (1500, 600, 6000), 800, 0.01, logs_figures=False, seed=9),
    "clothes-linear": Run(perceptron, fashion, (1500, 900, 6000), 600, 0.01, "linear", 30, 32, seed=10),
    "clothes-norm": Run(cnn, fashion, (3000, 900, 4000), 500, 0.02, batch=32, seed=11),
}
TUNING |= {f"{name}-2": replace(run, seed=run.seed + 100) for name, run in TUNING.items()}
HELD_BACK = {
    "llama": Run(llama, CODE, (20_000, 240, 1000), 600, 0.01, seed=20),
    "llama-decay": Run(llama, CODE, (20_000, 240, 1000), 400, 0.01, "linear", seed=21),
    "llama-tuned": Run(partial(pretrained, llama), PROSE, (100, 240, 1000), 200, 0.005, seed=22),
    "llama-lora": Run(partial(pretrained, llama, True), PROSE, (80, 150, 1000), 200, 0.02, seed=23),
    "llama-short": Run(partial(pretrained, llama), PROSE, (200, 96, 1000), 160, 0.01, checkpoints=8, seed=24),
    "cnn": Run(cnn, fashion, (6000, 1200, 6000), 800, 0.01, batch=32, seed=25),
    "cnn-few": Run(partial(cnn, nn.Identity), fashion, (500, 1200, 6000), 600, 0.01, batch=32, seed=26),
    "wide-unlogged": Run(
        partial(perceptron, 256), fashion, (1000, 1200, 6000), 600, 0.003, logs_figures=False, seed=27
    ),
    "inpainter": Run(inpainter, fashion, (8000, 400, 4000), 800, 0.005, checkpoints=40, seed=28),
    "inpainter-few": Run(inpainter, fashion, (200, 400, 4000), 800, 0.005, "cosine", 16, seed=29),
}

"""Five small runs of 20 checkpoints, written by the real libraries, for `checkpoints.py`.

Each class trains its run, says how posthoc is to score it, and has a loss of its own for the rivals.
The text is Python's standard library and manual. The images are Fashion-MNIST's (Zalando SE, MIT licence).
"""

import random
import sysconfig
from functools import cache, cached_property
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from posthoc import media
from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data

CHECKPOINTS = 20


def token_losses(model, blocks):
    losses = [
        F.cross_entropy(model(input_ids=part).logits[:, :-1].mT, part[:, 1:], reduction="none").mean(1)
        for part in blocks.split(32)
    ]
    return torch.cat(losses)


class LanguageRun:
    """The `Trainer` of transformers. Subclasses give `texts`, `tokenizer`, `model` and `arguments`."""

    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"

    @cached_property
    def blocks(self):
        def cut(text):
            tokens = torch.tensor(self.tokenizer(text, verbose=False)["input_ids"])
            return tokens[: len(tokens) // self.length * self.length].view(-1, self.length)

        return {split: cut(text) for split, text in self.texts.items()}

    def train(self):
        from transformers import Trainer, TrainingArguments, default_data_collator

        def rows(split):
            return [{"input_ids": block, "labels": block} for block in self.blocks[split]]

        every = self.arguments["max_steps"] // CHECKPOINTS
        arguments = TrainingArguments(
            self.run,
            **self.arguments,
            save_steps=every,
            eval_steps=every,
            eval_strategy="steps",
            per_device_eval_batch_size=32,
            label_names=["labels"],
            save_only_model=True,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        data = {"train_dataset": rows("train"), "eval_dataset": rows("valid")}
        Trainer(self.model, arguments, default_data_collator, processing_class=self.tokenizer, **data).train()
        (self.folder / "valid.txt").write_text(self.texts["valid"])

    def checkpoints(self):
        return sorted(self.run.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))

    def sweep_options(self):
        return {"text": self.folder / "valid.txt", "context": self.length}

    def losses(self, weights, split):
        self.load(weights)
        return token_losses(self.model.eval(), self.blocks[split])


class Constant(LanguageRun):
    """A tied 2-layer Llama from scratch."""

    length, schedule = 64, "constant_with_warmup"

    @property
    def arguments(self):
        rate = {"learning_rate": 6e-3, "lr_scheduler_type": self.schedule, "warmup_steps": 30}
        return {"max_steps": 1200, "per_device_train_batch_size": 8, **rate}

    @cached_property
    def texts(self):
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
        text = " ".join(" ".join(path.read_text("utf-8").split()) for path in files)
        pieces = [text[start : start + 500] for start in range(0, len(text), 500)]
        random.Random(0).shuffle(pieces)
        parts = {"valid": pieces[:60], "test": pieces[60:300], "train": pieces[300:]}
        return {split: "".join(part) for split, part in parts.items()}

    @cached_property
    def tokenizer(self):
        from tokenizers import ByteLevelBPETokenizer, Tokenizer
        from transformers import PreTrainedTokenizerFast

        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator([self.texts["train"][:200_000]], 512, show_progress=False)
        return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()))

    @cached_property
    def model(self):
        from transformers import LlamaConfig, LlamaForCausalLM

        torch.manual_seed(0)
        sizes = {
            "hidden_size": 48,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        config = LlamaConfig(
            vocab_size=512, **sizes, max_position_embeddings=self.length, tie_word_embeddings=True
        )
        return LlamaForCausalLM(config)

    def read(self, path):
        return load_file(path / "model.safetensors")

    def load(self, weights):
        self.model.load_state_dict(weights | {"lm_head.weight": weights["model.embed_tokens.weight"]})


class Decay(Constant):
    """The same, with a rate that falls linearly to 0."""

    schedule = "linear"


class Overfit(LanguageRun):
    """distilgpt2 with LoRA, on a few dozen short sequences."""

    length = 16

    @property
    def arguments(self):
        rate = {"learning_rate": 2e-3, "lr_scheduler_type": "constant"}
        return {"max_steps": 60, "per_device_train_batch_size": 4, **rate}

    @cached_property
    def texts(self):
        words = " ".join(
            dict.fromkeys(line for text in topics.values() for line in text.splitlines())
        ).split()
        pieces = [" ".join(words[start : start + 20]) for start in range(0, len(words), 20)]
        random.Random(0).shuffle(pieces)
        parts = {"train": pieces[:20], "valid": pieces[20:40], "test": pieces[40:100]}
        return {split: " ".join(part) for split, part in parts.items()}

    @cached_property
    def tokenizer(self):
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    @cached_property
    def model(self):
        import peft
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, fan_in_fan_out=True)
        return peft.get_peft_model(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), lora)

    def read(self, path):
        return load_file(path / "adapter_model.safetensors")

    def load(self, weights):
        import peft

        assert not peft.set_peft_model_state_dict(self.model, weights).unexpected_keys


@cache
def fashion(size, count):
    config = DataConfig(path="fashion-mnist", resolution=size, channels=1)
    batch = open_data(config).reference.load(range(count))
    return batch["image"], batch["label"]


class Classifier:
    """A Lightning CNN with BatchNorm. Every average, the rivals' too, gets its statistics recomputed."""

    def __init__(self, folder):
        self.folder, self.run = folder, folder / "run"
        images, labels = fashion(14, 13_200)
        sizes = {"train": 6000, "valid": 1200, "test": 6000}
        parts = zip(
            (images / 127.5 - 1).split([*sizes.values()]), labels.split([*sizes.values()]), strict=True
        )
        self.data = dict(zip(sizes, parts, strict=True))

    @cached_property
    def model(self):
        import lightning

        class Network(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                layers = [
                    layer
                    for inputs, outputs in ((1, 16), (16, 32))
                    for layer in (nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
                ]
                self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))

            def training_step(self, batch):
                return F.cross_entropy(self.layers(batch[0]), batch[1])

            def validation_step(self, batch):
                self.log("val_loss", self.training_step(batch))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9, weight_decay=1e-3)

        torch.manual_seed(0)
        return Network()

    def train(self):
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from torch.utils.data import DataLoader, TensorDataset

        saving = ModelCheckpoint(self.run, monitor="val_loss", save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(max_epochs=CHECKPOINTS, accelerator="cpu", callbacks=[saving], **quiet).fit(
            self.model,
            DataLoader(TensorDataset(*self.data["train"]), 64, shuffle=True),
            DataLoader(TensorDataset(*self.data["valid"]), 400),
        )

    def checkpoints(self):
        return sorted(self.run.glob("*.ckpt"), key=lambda path: int(path.stem.split("=")[-1]))

    def sweep_options(self):
        def loss(weights, indices):
            return self.losses(weights, "valid")[indices]

        examples = len(self.data["valid"][0])
        return {"score": loss, "maximize": False, "examples": examples, "recompute": self.recompute}

    def read(self, path):
        return torch.load(path, weights_only=False)["state_dict"]

    def recompute(self, weights):
        self.model.load_state_dict(weights)
        torch.optim.swa_utils.update_bn(self.data["train"][0][:2000].split(500), self.model.layers)
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def losses(self, weights, split):
        self.model.load_state_dict(weights)
        images, labels = self.data[split]
        return F.cross_entropy(self.model.eval().layers(images), labels, reduction="none")


class Diffusion:
    """A peft LoRA that teaches 16 boots to a small diffusers U-Net, which has seen only the other classes."""

    BOOTS, SIZE, DRAWS = 9, 12, 8

    def __init__(self, folder):
        from diffusers import DDPMScheduler

        self.folder, self.run, self.scheduler = folder, folder / "run", DDPMScheduler()
        images, labels = fashion(self.SIZE, 4000)
        boots = images[labels == self.BOOTS]
        self.images = {"base": images[labels != self.BOOTS], "train": boots[:16]}
        self.images |= {"valid": boots[16:64], "test": boots[64:320]}

    def errors(self, unet, images, generator=None):
        clean = images / 127.5 - 1
        noise = torch.randn(clean.shape, generator=generator)
        steps = torch.randint(1000, (len(clean),), generator=generator)
        return (
            (unet(self.scheduler.add_noise(clean, noise, steps), steps).sample - noise)
            .square()
            .mean((1, 2, 3))
        )

    def fit(self, unet, images, steps, rate):
        optimizer = torch.optim.Adam([p for p in unet.parameters() if p.requires_grad], rate)
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            self.errors(unet, images[torch.randint(len(images), (16,))]).mean().backward()
            optimizer.step()
            yield step

    @cached_property
    def model(self):
        import peft
        from diffusers import UNet2DModel

        lora = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["conv1", "conv2"])
        return peft.get_peft_model(UNet2DModel.from_pretrained(self.folder / "base" / "unet"), lora)

    def train(self):
        from diffusers import DDPMPipeline, UNet2DModel

        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        sizes = {"block_out_channels": (16, 16), "layers_per_block": 1, "norm_num_groups": 4}
        unet = UNet2DModel(self.SIZE, 1, 1, add_attention=False, **blocks, **sizes)
        list(self.fit(unet, self.images["base"], 400, 3e-3))
        DDPMPipeline(unet, self.scheduler).save_pretrained(self.folder / "base")
        for step in self.fit(self.model, self.images["train"], 20 * CHECKPOINTS, 1e-2):
            if step % 20 == 0:
                self.model.save_pretrained(self.run / f"checkpoint-{step}")
        for number, image in enumerate(self.images["valid"]):
            media.save_image(image, self.folder / "valid" / f"{number:02d}.png")

    checkpoints, read, load = LanguageRun.checkpoints, Overfit.read, Overfit.load

    def sweep_options(self):
        return {"data": self.folder / "valid", "base": self.folder / "base"}

    def losses(self, weights, split):
        self.load(weights)
        generator = torch.Generator().manual_seed(len(split))
        draws = [self.errors(self.model.eval(), self.images[split], generator) for _ in range(self.DRAWS)]
        return torch.stack(draws).mean(0)


RUNS = {kind.__name__.lower(): kind for kind in (Constant, Decay, Overfit, Classifier, Diffusion)}

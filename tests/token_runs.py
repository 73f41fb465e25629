"""Settings and inputs of tiny tokenizer, masked and style runs on the digits."""

import torch
from sklearn.datasets import load_digits

from posthoc import media

LOOP = [
    *("train.batch=8", "train.samples=48", "schedule.warmup=0", "schedule.kind=constant", "score.every=0"),
    *(
        "checkpoint.every=24",
        "snapshot.every=24",
        "preview.every=0",
        "preview.count=2",
        "sweep.enabled=false",
    ),
]
SWEEP = [
    *("sweep.enabled=true", "sweep.budget=320", "sweep.final_images=16", "sweep.reference_images=64"),
    *("sweep.stds=[0.05,0.1]", "sweep.times=[1]", "sweep.pictures=0"),
]
TOKENIZER = ["digits-tokenizer", *LOOP, "model.channels=[4,4]", "model.groups=2", "model.codes=16"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "in", "negative", *"0123456789"]


def digits(count):
    return torch.tensor(load_digits().images[:count, None] * 255 / 16).round().byte()


def save_bert(folder, seed=0):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(seed)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(WORDS), **sizes)).save_pretrained(folder)
    BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder)
    return folder


def save_references(folder):
    for number, image in enumerate(255 - digits(3)):
        media.save_image(image, folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"a {number}")

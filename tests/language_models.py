"""Tiny transformers models, their tokenizer and their data."""

import json
import random
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from posthoc.ema.finding.opening import open_checkpoint
from posthoc.metrics.reference import shuffled
from posthoc.search.scores.base import Trial
from posthoc.weights.entries import read_entries

SPECIAL = ["<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 256 + len(SPECIAL)
TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKED_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>\n{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\n{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = ["red", "blue", "café", "cat", "dog", "sun", "None", "007"]


def tokenizer(template=None, bos=False):
    """One token for each byte."""
    names = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **marks)


def llama(kind=transformers.LlamaForCausalLM, **changes):
    return kind(transformers.LlamaConfig(**TOKENS | SIZES | {"initializer_range": 0.3} | changes))


def experts():
    few = {"moe_intermediate_size": 4, "num_experts": 11, "num_experts_per_tok": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**TOKENS, **SIZES, **few, initializer_range=0.3)
    return transformers.Qwen3MoeForCausalLM(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(**TOKENS, **sizes, decoder_start_token_id=2)
    return transformers.T5ForConditionalGeneration(config)


def bert(kind=transformers.BertForSequenceClassification, **changes):
    return kind(transformers.BertConfig(**TOKENS, **SIZES, **changes))


def pairs(count, seed=0):
    """A few words, and the same in reverse."""
    generator = random.Random(seed)
    drawn = [generator.choices(WORDS, k=generator.randint(1, 3)) for _ in range(count)]
    return [(" ".join(words), " ".join(reversed(words))) for words in drawn]


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def confirming(examples):
    """The third that a sweep keeps back, and reports on."""
    return [examples[number] for number in shuffled(len(examples))[len(examples) * 2 // 3 :]]


@torch.no_grad()
def wander(model, folder, *companions, steps=3, **saving):
    """A run whose trainable weights move at random."""
    for step in range(1, steps + 1):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder / f"checkpoint-{step}", **saving)
        for companion in companions:
            companion.save_pretrained(folder / f"checkpoint-{step}")
    return folder


def trial_of(checkpoint):
    return Trial(checkpoint, dict, stored=partial(read_entries, open_checkpoint(checkpoint).entries))


def score_on_all(score, checkpoint):
    trial = trial_of(checkpoint)
    rows = score.part(trial, range(score.examples)) if score.examples else score.whole(trial)
    return score.estimate(rows.reshape(len(rows), -1))[0].value


@torch.no_grad()
def loss_after(model, tokens, pieces):
    """The library's own loss a token. Each example is a list of texts, of which every second one counts."""
    total = count = 0
    for parts in pieces:
        ids = [tokens(part, add_special_tokens=False)["input_ids"] for part in parts]
        inputs = torch.tensor([[token for part in ids for token in part]])
        labels = torch.tensor([[token if n % 2 else -100 for n, part in enumerate(ids) for token in part]])
        counted = int((labels[:, 1:] >= 0).sum())
        total += counted * model.eval()(input_ids=inputs, labels=labels).loss.item()
        count += counted
    return total / count

"""`--text` gives a model the tokens that training gave it. The truth is the library's own loss."""

import csv
import gzip
import json
from pathlib import Path

import datasets
import language_models as tiny
import numpy as np
import pytest
import torch
import transformers
from sklearn.metrics import f1_score as reference_f1

import posthoc
from posthoc.search.scores.transformers.classes import f1_score
from posthoc.search.scores.transformers.examples import Chat, Text
from posthoc.search.scores.transformers.tables import read_rows
from posthoc.search.scores.transformers.text import open_text_score
from posthoc.search.scores.transformers.tokens import CausalEncoder

PAIRS = tiny.pairs(14)
ROWS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
ASKED = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def opened(checkpoint, path, context=None, metric=None):
    return open_text_score(checkpoint, path, None, context, metric, torch.device("cpu"))


def scored(checkpoint, rows, **options):
    path = tiny.write_lines(checkpoint.parent / "valid.jsonl", rows)
    return tiny.score_on_all(opened(checkpoint, path, **options), checkpoint)


def test_every_container_gives_the_same_rows(tmp_path):
    rows = [*ROWS, {"prompt": 'a "b", c;\nd', "completion": "2020-01-01"}]
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    texts = dict.fromkeys(("a.jsonl", "b.json", "c.NDJSON", "d.txt", "no[suffix]"), lines)
    texts |= {"list.json": json.dumps(rows, indent=2), "inside.json": json.dumps({"v": 1, "data": rows})}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, "utf-8")
    (tmp_path / "notepad.jsonl").write_text(lines + "\n\n", "utf-16", newline="\r\n")
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    for name, separator in (("excel.csv", ","), ("german.csv", ";"), ("tabs.tsv", "\t")):
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=separator).writerows(
                [["Prompt", "Completion"], *map(dict.values, rows)]
            )
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "table.parquet")
    (tmp_path / "table.parquet").rename(tmp_path / "table[1].parquet")
    datasets.DatasetDict(train=table.select([0]), test=table).save_to_disk(tmp_path / "splits")
    assert [path.name for path in tmp_path.iterdir() if read_rows(path) != rows] == []


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_cells_that_look_like_numbers_or_dates_stay_text(tmp_path, suffix):
    rows = [{"source": "2020-01-01", "target": "007"}, {"source": "2021-02-03 04:05", "target": "1.50"}]
    path = tiny.write_lines(tmp_path / f"rows.{suffix}", rows)
    if suffix == "csv":
        path.write_text("source,target\n" + "\n".join(",".join(row.values()) for row in rows))
    assert read_rows(path) == rows


def test_a_comma_without_quotes_shifts_no_column_and_half_an_emoji_is_replaced(tmp_path):
    (path := tmp_path / "rows.csv").write_text("source,target\nwell, yes,oui\nno,non\n")
    with pytest.raises(posthoc.PosthocError, match="more cells than its header"):
        read_rows(path)
    path.write_text("sep=;\nsource;target\nwell, yes;oui\n")
    assert read_rows(path) == [{"source": "well, yes", "target": "oui"}]
    assert read_rows(tiny.write_lines(tmp_path / "rows.jsonl", [{"text": "a\ud83d"}] * 2))[0] == {
        "text": "a?"
    }


def test_every_form_of_chat_counts_only_the_replies(tmp_path):
    model, tokenizer = tiny.llama(), tiny.tokenizer(tiny.CHATML)
    checkpoint = saved(tmp_path / "model", model, tokenizer)
    right = tiny.loss_after(model, tokenizer, [[ASKED.format(q), f"{a}<|im_end|>\n"] for q, a in PAIRS])
    forms = [
        lambda q, a: {"messages": tiny.chat(q, a)},
        lambda q, a: {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]},
        lambda q, a: {"prompt": tiny.chat(q, a)[:1], "completion": tiny.chat(q, a)[1:]},
        lambda q, a: {"instruction": q, "input": "", "output": a},
        lambda q, a: {"question": q, "answer": a},
        lambda q, a: {"text": tokenizer.apply_chat_template(tiny.chat(q, a), tokenize=False)},
    ]
    found = [scored(checkpoint, [form(*pair) for pair in PAIRS]) for form in forms]
    assert found == pytest.approx([right] * len(forms), rel=1e-5)


THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "[think]{% endif %}{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = "<s>{% for m in messages %}{{ '[I] %s [/I]' % m.content if m.role == 'user' else m.content + '</s>' }}"


@pytest.mark.parametrize(
    ("template", "replies"),
    [
        (tiny.CHATML, "user<|im_end|>\nb<|im_end|>\n"),
        (tiny.MARKED_CHATML, "user<|im_end|>\nb<|im_end|>\n"),
        (THINKING, "user<|im_end|>\n[think]b<|im_end|>\n"),
        (INST + "{% endfor %}", "user</s>b</s>"),
    ],
)
def test_the_replies_of_a_long_chat_are_found_under_any_template(template, replies):
    tokenizer, messages = tiny.tokenizer(template, bos=True), tiny.chat("b", "user", "user", "b")
    encoder = CausalEncoder(tokenizer)
    for example in (Chat(messages), Text(tokenizer.apply_chat_template(messages, tokenize=False))):
        labels = encoder.encode(example)[0].labels
        assert tokenizer.decode(labels[labels >= 0].tolist()) == replies
    inputs = encoder.encode(Chat(messages))[0].inputs
    assert inputs.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_texts_and_completions_begin_and_end_as_in_training(tmp_path):
    model, tokenizer = tiny.llama(tie_word_embeddings=True), tiny.tokenizer(bos=True)
    checkpoint = saved(tmp_path / "model", model, tokenizer)
    right = tiny.loss_after(model, tokenizer, [[f"<s>{q}", f"{a}</s>"] for q, a in PAIRS])
    assert scored(checkpoint, ROWS) == pytest.approx(right, rel=1e-5)
    right = tiny.loss_after(model, tokenizer, [["<s>", f"{q}</s>"] for q, _ in PAIRS])
    assert scored(checkpoint, [{"id": 1, "text": q} for q, _ in PAIRS]) == pytest.approx(right, rel=1e-5)


def test_prose_is_cut_at_the_models_own_context_and_each_piece_has_bos(tmp_path):
    model, tokenizer = tiny.llama(max_position_embeddings=300), tiny.tokenizer(bos=True)
    checkpoint, text = saved(tmp_path / "model", model, tokenizer), "the cat sat on a mat. " * 180
    (path := tmp_path / "valid.txt").write_text(text)
    right = tiny.loss_after(
        model, tokenizer, [["<s>", text[at : at + 299]] for at in range(0, len(text), 299)]
    )
    assert tiny.score_on_all(opened(checkpoint, path), checkpoint) == pytest.approx(right, rel=1e-5)


def test_a_long_text_reaches_the_tokenizer_in_small_parts(monkeypatch):
    tokenizer, text, seen = tiny.tokenizer(), "a few words " * 12_000, []
    call = type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda t, x, **k: seen.append(len(x)) or call(t, x, **k))
    pieces = CausalEncoder(tokenizer).pieces(text, 1000, False, Path("valid.txt"))
    assert tokenizer.decode(np.concatenate([piece.inputs for piece in pieces]).tolist()) == text
    assert max(seen) < len(text) / 2


def test_pairs_are_scored_with_a_tokenizer_that_has_no_vocabulary_file(tmp_path):
    model, tokenizer = tiny.t5().eval(), transformers.ByT5Tokenizer(extra_ids=0)
    checkpoint = saved(tmp_path / "model", model, tokenizer)
    batch = tokenizer(
        [q for q, _ in PAIRS], text_target=[a for _, a in PAIRS], padding=True, return_tensors="pt"
    )
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    rows = [{"source": q, "target": a} for q, a in PAIRS]
    assert scored(checkpoint, rows) == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    with pytest.raises(posthoc.PosthocError, match="needs source and target"):
        scored(checkpoint, [{"text": "a"}] * 12)


def test_a_classifier_takes_its_classes_by_name_or_number(tmp_path):
    names, tokenizer = ["warm", "cold", "mild"], tiny.tokenizer()
    model = tiny.bert(id2label=dict(enumerate(names)), initializer_range=1.0).eval()
    checkpoint, texts, labels = (
        saved(tmp_path / "model", model, tokenizer),
        [q for q, _ in PAIRS],
        [0, 1, 2, 1] * 4,
    )
    labels = labels[: len(texts)]
    output = model(**tokenizer(texts, padding=True, return_tensors="pt"), labels=torch.tensor(labels))
    chosen = output.logits.argmax(1).numpy()
    right = {"loss": output.loss.item(), "accuracy": np.mean(chosen == labels)}
    right["f1"] = reference_f1(labels, chosen, average="macro")
    for (metric, value), spelled in zip(right.items(), (int, names.__getitem__, str), strict=True):
        rows = [
            {"sentence": text, "label": spelled(label)} for text, label in zip(texts, labels, strict=True)
        ]
        assert scored(checkpoint, rows, metric=metric) == pytest.approx(value, rel=1e-5)
    with pytest.raises(posthoc.PosthocError, match="no class '-1'"):
        scored(checkpoint, [{"text": "a", "label": -1}] * 12)


@pytest.mark.parametrize("classes", [2, 4])
def test_the_interval_of_f1_is_its_spread_between_samples(classes):
    generator, estimates = np.random.default_rng(0), []
    for _ in range(300):
        right = generator.integers(classes, size=200)
        chosen = np.where(generator.random(200) < 0.6, right, generator.integers(classes, size=200))
        estimates.append(f1_score(right, chosen, classes))
    average = "binary" if classes == 2 else "macro"
    assert estimates[-1].value == pytest.approx(reference_f1(right, chosen, average=average))
    spread = np.std([estimate.value for estimate in estimates])
    assert np.mean([estimate.margin for estimate in estimates]) == pytest.approx(1.96 * spread, rel=0.15)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ('{"text": "a"}\n\n{"text": "b"\n', "line 3 of"),
        ('{"foo": "a"}\n' * 12, "has the columns foo"),
        ('{"text": "a"}\n{"txet": "a"}\n', "example 2 of .* has no 'text'"),
        ('{"messages": [{"role": "user", "content": "a"}]}\n' * 12, "no chat template"),
        ('{"prompt": "a", "chosen": "b", "rejected": "c"}\n' * 12, "trainer=trainer"),
        ('{"text": "a b"}\n' * 3, "needs at least 12"),
        ('{"role": "user", "content": "a"}\n' * 12, "a message in each row"),
        ("\n", "is empty"),
    ],
)
def test_data_that_is_not_understood_is_refused(tmp_path, content, phrase):
    (path := tmp_path / "valid.jsonl").write_text(content)
    with pytest.raises(posthoc.PosthocError, match=phrase):
        opened(saved(tmp_path / "model", tiny.llama(), tiny.tokenizer()), path)


def test_a_device_and_a_model_of_speech_are_refused(tmp_path, cli):
    sizes = {
        "d_model": 4,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 4,
        "decoder_ffn_dim": 4,
    }
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "decoder_start_token_id": 0}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**tiny.TOKENS, **sizes, **heads)
    )
    run, valid = tiny.wander(model, tmp_path / "run", steps=2), tiny.write_lines(tmp_path / "v.jsonl", ROWS)
    cli("sweep", run, "--out", tmp_path / "out", "--text", valid).refused("Whisper", "trainer=trainer")
    if Path("/dev/zero").exists():
        cli("sweep", run, "--out", tmp_path / "out", "--text", "/dev/zero").refused("is a device")

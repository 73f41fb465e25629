"""Runs that the real trainers wrote: our loss is their `eval_loss`, and the winner is at least their best."""

import json

import datasets
import language_models as tiny
import numpy as np
import peft
import pytest
import torch
import transformers

import posthoc
from posthoc.search.scores.transformers.harness import HarnessScore
from posthoc.search.scores.transformers.loading import LoadedModel
from posthoc.search.scores.transformers.text import open_text_score
from posthoc.search.scores.transformers.trainer import TrainerScore

SPLITS = {"train": tiny.pairs(400, 1), "valid": tiny.pairs(96, 2), "test": tiny.pairs(300, 3)}
CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("no_plots")


def settings(folder, **changes):
    """A constant rate, high enough for averaging to matter."""
    steps = {"max_steps": 48, "save_steps": 8, "eval_steps": 8, "eval_strategy": "steps"}
    rate = {"learning_rate": 0.03, "lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
    plain = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_only_model": True, "bf16": False}
    return {"output_dir": str(folder / "run"), **steps, **rate, **plain} | changes


def tables(row):
    return {
        split: datasets.Dataset.from_list([row(*pair) for pair in pairs]) for split, pairs in SPLITS.items()
    }


def logged(trainer, name="eval_loss"):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def assert_sweep_holds(trainer, score, load, tested, folder, /, **way):
    """`load` opens a folder with the library's own loader, and `tested` is its loss on unseen data."""
    losses, run = logged(trainer), folder / "run"
    for step in (8, 48):
        assert tiny.score_on_all(score, run / f"checkpoint-{step}") == pytest.approx(losses[step], rel=1e-4)
    score.close()
    posthoc.sweep_checkpoints(run, folder / "out", **way)
    trainers_best = run / f"checkpoint-{min(losses, key=losses.get)}"
    assert tested(load(folder / "out" / "best")) <= tested(load(trainers_best))


def loss_by(trainer, data):
    """The trainer's own loss, for another model of its kind."""

    def tested(model):
        assert not trainer.model.load_state_dict(model.state_dict(), strict=False).unexpected_keys
        return trainer.evaluate(data)["eval_loss"]

    return tested


def chat_trainer(folder, adapted, model):
    trl = pytest.importorskip("trl", minversion="1")  # Beside the oldest `datasets`, pip takes an older one.

    model.save_pretrained(folder / "base")
    data = tables(lambda q, a: {"messages": tiny.chat(q, a, a, q)})
    options = settings(folder, assistant_only_loss=True, gradient_checkpointing=False)
    trainer = trl.SFTTrainer(
        type(model).from_pretrained(folder / "base"),
        trl.SFTConfig(**options, per_device_eval_batch_size=96, router_aux_loss_coef=0.0),
        train_dataset=data["train"],
        eval_dataset=data["valid"],
        processing_class=tiny.tokenizer(tiny.MARKED_CHATML),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if adapted else None,
    )
    trainer.train()
    return trainer, data


def replies_loss(model):
    ask, end = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n".format, "<|im_end|>\n"
    chats = [[ask(q), a + end, ask(a), q + end] for q, a in SPLITS["test"]]
    return tiny.loss_after(model, tiny.tokenizer(), chats)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LoRA", "experts"])
def test_chats_by_text_and_by_trls_trainer(tmp_path, kind):
    trainer, data = chat_trainer(tmp_path, kind == "LoRA", tiny.llama() if kind == "LoRA" else tiny.experts())
    data["valid"].to_parquet(valid := tmp_path / "valid.parquet")
    for file in tmp_path.glob("run/*/chat_template.jinja"):  # Most published templates mark no replies.
        file.write_text(tiny.CHATML)
    score = open_text_score(tmp_path / "run" / "checkpoint-48", valid, None, None, None, CPU)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert_sweep_holds(trainer, score, load, replies_loss, tmp_path, text=valid)
    assert_sweep_holds(
        trainer, TrainerScore(trainer, None, None), load, replies_loss, tmp_path, trainer=trainer
    )


@pytest.mark.slow
def test_preferences_by_trls_trainer(tmp_path):
    trl = pytest.importorskip("trl", minversion="1")  # Beside the oldest `datasets`, pip takes an older one.

    tiny.llama().save_pretrained(tmp_path / "base")
    data = tables(lambda q, a: {"prompt": q, "chosen": f" {a}", "rejected": f" {q}"})

    def trainer_of(model, split, **options):
        config = trl.DPOConfig(**settings(tmp_path, gradient_checkpointing=False))
        sets = {"train_dataset": data["train"], "eval_dataset": data[split]}
        return trl.DPOTrainer(model, args=config, processing_class=tiny.tokenizer(), **sets, **options)

    def tested(path):
        peft.set_peft_model_state_dict(judge.model, peft.load_peft_weights(str(path)))
        return judge.evaluate()["eval_loss"]

    def fresh(split):
        base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return trainer_of(base, split, peft_config=peft.LoraConfig(task_type="CAUSAL_LM"))

    trainer, judge = fresh("valid"), fresh("test")
    trainer.train()
    assert_sweep_holds(
        trainer, TrainerScore(trainer, None, None), lambda path: path, tested, tmp_path, trainer=trainer
    )


@pytest.mark.slow
def test_t5_by_text(tmp_path):
    tokenizer = tiny.tokenizer()
    data = tables(lambda q, a: dict(tokenizer(q, text_target=a)))
    arguments = transformers.Seq2SeqTrainingArguments(**settings(tmp_path, per_device_eval_batch_size=300))
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    trainer = transformers.Seq2SeqTrainer(
        tiny.t5(), arguments, collator, data["train"], data["valid"], tokenizer
    )
    trainer.train()
    valid = tiny.write_lines(
        tmp_path / "valid.json", [{"source": q, "target": a} for q, a in SPLITS["valid"]]
    )
    score = open_text_score(tmp_path / "run" / "checkpoint-48", valid, None, None, None, CPU)
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    assert_sweep_holds(trainer, score, load, loss_by(trainer, data["test"]), tmp_path, text=valid)


def classifier_trainer(folder, model, **changes):
    def accuracy(found):
        return {"accuracy": np.mean(found.predictions.argmax(1) == found.label_ids)}

    tokenizer = tiny.tokenizer()
    data = tables(lambda q, _: {**tokenizer(q), "label": int("c" in q)})
    arguments = transformers.TrainingArguments(**settings(folder, **changes))
    sets = {"train_dataset": data["train"], "eval_dataset": data["valid"]}
    trainer = transformers.Trainer(
        model, arguments, processing_class=tokenizer, compute_metrics=accuracy, **sets
    )
    trainer.train()
    return trainer, data


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
def test_a_classifier_by_text(tmp_path, adapted):
    tiny.bert(transformers.BertModel, initializer_range=0.2).save_pretrained(tmp_path / "base")
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
        load = peft.AutoPeftModelForSequenceClassification.from_pretrained
    trainer, data = classifier_trainer(tmp_path, model)
    (valid := tmp_path / "valid.csv").write_text(
        "text,label\n" + "".join(f"{q},{int('c' in q)}\n" for q, _ in SPLITS["valid"]), "utf-8"
    )
    score = open_text_score(tmp_path / "run" / "checkpoint-48", valid, None, None, None, CPU)
    assert_sweep_holds(trainer, score, load, loss_by(trainer, data["test"]), tmp_path, text=valid)


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_a_trainer_scores_by_its_own_metric_and_is_left_as_it_was(tmp_path, metric):
    short = {"max_steps": 6, "save_steps": 2, "eval_steps": 2, "metric_for_best_model": metric}
    trainer, _ = classifier_trainer(tmp_path, tiny.bert(initializer_range=0.5), **short)
    trainer.add_callback(stopping := transformers.EarlyStoppingCallback())
    weights = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    history, generator = list(trainer.state.log_history), torch.get_rng_state()
    score = TrainerScore(trainer, None, None)
    found = tiny.score_on_all(score, tmp_path / "run" / "checkpoint-2")
    score.close()
    assert found == pytest.approx(logged(trainer, f"eval_{metric}")[2])
    assert torch.equal(generator, torch.get_rng_state())
    record = posthoc.sweep_checkpoints(tmp_path / "run", tmp_path / "out", trainer=trainer, passes=5)
    assert record["metric"]["lower_is_better"] == (metric == "loss")
    torch.testing.assert_close(dict(trainer.model.state_dict()), weights, rtol=0, atol=0)
    assert trainer.state.log_history == history and stopping.early_stopping_patience_counter == 0
    assert stopping in trainer.callback_handler.callbacks


@pytest.mark.slow
def test_an_embedder_by_its_trainer_and_by_a_function(tmp_path):
    import sentence_transformers as sentences
    from sentence_transformers.sentence_transformer import losses, modules

    tiny.bert(transformers.BertModel).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    parts = [modules.Transformer(str(tmp_path / "base")), modules.Pooling(16), modules.Dense(16, 8)]
    model, data = (
        sentences.SentenceTransformer(modules=parts),
        tables(lambda q, a: {"anchor": q, "positive": a}),
    )
    arguments = sentences.SentenceTransformerTrainingArguments(**settings(tmp_path))
    loss = losses.MultipleNegativesRankingLoss(model)
    trainer = sentences.SentenceTransformerTrainer(model, arguments, data["train"], data["valid"], loss)
    trainer.train()
    losses_logged = logged(trainer)

    def valid_loss(given):
        model.load_state_dict(given if isinstance(given, dict) else given.state_dict())
        return trainer.evaluate(metric_key_prefix="mine")["mine_loss"]

    tested, score = loss_by(trainer, data["test"]), TrainerScore(trainer, None, None)
    load = lambda path: sentences.SentenceTransformer(str(path))  # noqa: E731
    assert_sweep_holds(trainer, score, load, tested, tmp_path, trainer=trainer)
    for takes in ("weights", "model"):
        own = {"score": valid_loss, "takes": takes, "maximize": False, "passes": 5}
        record = posthoc.sweep_checkpoints(tmp_path / "run", tmp_path / takes, **own)
        last = next(row["score"] for row in record["final"] if "last checkpoint" in row["roles"])
        assert last == pytest.approx(losses_logged[48])


@pytest.mark.slow
def test_whisper_by_its_trainer(tmp_path):
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
    }
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_start_token_id": 0}
    sound = {"num_mel_bins": 8, "max_source_positions": 3, "begin_suppress_tokens": None}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(**tiny.TOKENS, **sizes, **heads, **sound)
    )

    def spoken(words, _):
        """Each word is a tone of its own, for two frames."""
        numbers = [tiny.WORDS.index(word) for word in (words.split() * 3)[:3]]
        return {
            "input_features": np.eye(8)[np.repeat(numbers, 2)].T.tolist(),
            "labels": [n + 5 for n in numbers],
        }

    data = tables(spoken)
    arguments = transformers.Seq2SeqTrainingArguments(**settings(tmp_path))
    trainer = transformers.Seq2SeqTrainer(model, arguments, None, data["train"], data["valid"])
    trainer.train()
    load, tested = transformers.AutoModelForSpeechSeq2Seq.from_pretrained, loss_by(trainer, data["test"])
    assert_sweep_holds(trainer, TrainerScore(trainer, None, None), load, tested, tmp_path, trainer=trainer)


@pytest.mark.slow
def test_lm_eval_gives_the_harnesss_own_figure_and_an_interval(tmp_path, cli):
    import lm_eval
    from lm_eval.tasks import TaskManager

    run = tiny.wander(tiny.llama(), tmp_path / "run", tiny.tokenizer())
    rows = [{"q": q, "choices": ["red", "cat", "sun"], "right": len(q) % 3} for q, _ in SPLITS["valid"]]
    files = {"data_files": {"test": str(tiny.write_lines(tmp_path / "rows.jsonl", rows))}}
    task = {"task": "words", "dataset_path": "json", "dataset_kwargs": files | {"cache_dir": str(tmp_path)}}
    task |= {
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "q",
        "doc_to_target": "right",
    }
    task |= {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]}
    (path := tmp_path / "words.yaml").write_text(json.dumps(task))

    def harness(model):
        options = {"device": "cpu", "task_manager": TaskManager(include_defaults=False), "bootstrap_iters": 0}
        return lm_eval.simple_evaluate("hf", {"pretrained": str(model)}, [str(path)], **options)

    score = HarnessScore(LoadedModel(run / "checkpoint-3", None, CPU), str(path), None, None)
    right = harness(run / "checkpoint-1")["results"]["words"]["acc,none"]
    assert tiny.score_on_all(score, run / "checkpoint-1") == pytest.approx(right)
    record = json.loads(cli("sweep", run, "--out", tmp_path / "out", "--lm-eval", path, "--json").ok().out)
    samples = harness(tmp_path / "out" / "best")["samples"]["words"]
    assert record["winner"]["score"] == pytest.approx(
        np.mean(tiny.confirming([one["acc"] for one in samples]))
    )
    assert record["fresh"] and record["winner"]["margin"] > 0

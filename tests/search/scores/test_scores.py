"""The built-in scores, on files that the real libraries wrote and open again."""

import json
import re
import shutil

import numpy as np
import peft
import pipelines
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import posthoc
from posthoc.families.pipelines.diffusers import RECORD, RECORD_FORMAT, RECORD_VERSION
from posthoc.integrations.transformers import PosthocCallback
from posthoc.metrics.reference import shuffled

WORDS, LENGTH = [f"w{number}" for number in range(12)], 8
TOKENS = torch.arange(48 * LENGTH).view(-1, LENGTH) * 5 % 11


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, WORDS[-1]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)


def train(model, folder, *callbacks, **more):
    options = {"max_steps": 12, "save_steps": 3, "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        folder, **options | more, save_only_model=True, use_cpu=True, report_to=[], disable_tqdm=True
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks)).train()
    return folder


@pytest.fixture
def text(tmp_path):
    (path := tmp_path / "valid.txt").write_text(" ".join(WORDS[token] for token in TOKENS.flatten()))
    return path


@torch.no_grad()
def confirming_loss(model):
    tokens = TOKENS[shuffled(len(TOKENS))[32:]]
    return model.eval()(input_ids=tokens, labels=tokens).loss.item()


def test_a_tied_language_model_ends_as_a_model_with_a_report_in_steps(cli, text, tmp_path):
    run, out = train(llama(), tmp_path / "run"), tmp_path / "out"
    tokenizer().save_pretrained(run)
    record = json.loads(cli("sweep", run, "--out", out, "--text", text, "--context", 8, "--json").ok().out)
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "best")
    assert confirming_loss(model) == pytest.approx(record["winner"]["score"], abs=1e-5)
    assert transformers.AutoTokenizer.from_pretrained(out / "best")("w3 w1")["input_ids"] == [3, 1]
    page = (out / "report.html").read_text()
    assert "Each checkpoint&#39;s weight" in page and "checkpoint-12" in page and "step 12" in page

    def loss(weights):
        model.load_state_dict(weights)
        return confirming_loss(model)

    assert loss((result := posthoc.sweep(run, loss, maximize=False, stds=[0.1])).weights) == result.score


@pytest.mark.parametrize("tracked", [False, True])
def test_an_adapter_ends_as_an_adapter(text, tmp_path, tracked, no_plots):
    llama().save_pretrained(base := tmp_path / "base")
    tokenizer().save_pretrained(base)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["v_proj"], modules_to_save=["norm"])
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora)
    callbacks = [PosthocCallback(snapshot_steps=3)] if tracked else []
    run = train(model, tmp_path / "run", *callbacks)
    if tracked:
        for path in run.glob("checkpoint-*/adapter_model.safetensors"):  # Only the snapshots can win.
            save_file({name: tensor * 0 for name, tensor in load_file(path).items()}, path)
    record = posthoc.sweep_checkpoints(run, tmp_path / "out", text=text, context=LENGTH, passes=8)
    best = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "best")
    assert confirming_loss(best) == pytest.approx(record["winner"]["score"], abs=1e-5)
    assert record["unit"] == ("samples" if tracked else "steps")
    assert any(row["strength"] != 1 for row in record["rounds"][0])
    if not tracked:
        last = confirming_loss(model)

        def loss(weights):
            model.load_state_dict(weights, strict=False)
            return confirming_loss(model)

        result = posthoc.sweep(run, loss, maximize=False)
        assert row_of(result.record, "plain")["score"] == pytest.approx(last)
        peft.set_peft_model_state_dict(best, result.weights)
        assert confirming_loss(best) == pytest.approx(result.score)


def test_snapshots_take_the_form_of_a_model_that_was_saved_beside_them(text, tmp_path, no_plots):
    model, run = llama(), tmp_path / "run"
    train(model, run, PosthocCallback(snapshot_steps=6), save_strategy="no")
    (model := llama()).save_pretrained(run)  # It lends its form, and is too poor to win.
    tokenizer().save_pretrained(run)
    record = posthoc.sweep_checkpoints(run / "snapshots", run / "swept", text=text, context=LENGTH, passes=5)
    best = transformers.AutoModelForCausalLM.from_pretrained(run / "swept" / "best")
    assert confirming_loss(best) == pytest.approx(record["winner"]["score"], abs=1e-5)
    assert not torch.equal(best.lm_head.weight, model.lm_head.weight)
    assert not any(path.is_dir() or path.is_symlink() for path in (run / "swept" / "best").iterdir())


def test_layers_that_transformers_renames_load(tmp_path):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    for step in (1, 2):
        model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes))
        model.save_pretrained(tmp_path / f"checkpoint-{step}")
    last = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def distance(weights):
        model.load_state_dict(weights)
        return sum((tensor - last[name]).abs().sum() for name, tensor in model.state_dict().items())

    assert posthoc.sweep(tmp_path, distance, maximize=False).score == 0


def test_a_classifier_goes_by_its_class_names_and_gets_new_statistics(tmp_path, no_plots):
    levels, generator = {"dark": 60, "bright": 190}, np.random.default_rng(0)
    for name, level in levels.items():
        (tmp_path / "images" / name).mkdir(parents=True)
        for number in range(12):
            pixels = (level + generator.integers(-40, 40, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "images" / name / f"{number}.png")
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(id2label=dict(enumerate(levels)), **sizes)
    )
    (tmp_path / "run").mkdir()
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (tmp_path / "run" / "preprocessor_config.json").write_text(json.dumps(processor))
    labels, optimizer = torch.arange(16) % 2, torch.optim.Adam(model.parameters(), 0.05)
    norm = model.resnet.embedder.embedder.normalization
    for step in range(1, 16):
        optimizer.zero_grad()
        model(labels.view(-1, 1, 1, 1) - 0.5 + 0.2 * torch.randn(16, 3, 8, 8), labels=labels).loss.backward()
        optimizer.step()
        if step % 5 == 0:
            norm.running_mean.fill_(50)
            model.save_pretrained(tmp_path / "run" / f"checkpoint-{step}")
    with pytest.raises(posthoc.PosthocError, match="Leave out --examples"):
        posthoc.sweep_checkpoints(tmp_path / "run", tmp_path / "out", data=tmp_path / "images", examples=12)
    record = posthoc.sweep_checkpoints(tmp_path / "run", tmp_path / "out", data=tmp_path / "images")
    assert record["winner"]["recomputed"] and record["winner"]["accuracy"] == 1
    classify = transformers.pipeline("image-classification", str(tmp_path / "out" / "best"))
    assert [classify(Image.new("RGB", (8, 8), (level,) * 3))[0]["label"] for level in levels.values()] == [
        *levels
    ]


def row_of(record, role):
    return next(row for row in record["final"] if role in row["roles"])


def test_a_diffusion_lora_scores_the_same_in_every_form(runs, tmp_path, no_plots):
    base, images = pipelines.saved(runs, "text")
    base = shutil.copytree(base, tmp_path / "base")
    few_steps = {"format": RECORD_FORMAT, "version": RECORD_VERSION, "sample": {"steps": 1}}
    (base / RECORD).write_text(json.dumps(few_steps))
    pipeline, scores = pipelines.text_pipeline(), []
    lora = peft.LoraConfig(r=2, lora_alpha=8, target_modules=["to_v"], init_lora_weights=False)
    adapted = peft.get_peft_model(pipeline.unet, lora)
    adapted.save_pretrained(tmp_path / "peft" / "checkpoint-5")
    stored = load_file(tmp_path / "peft" / "checkpoint-5" / "adapter_model.safetensors")
    factors = {name.removeprefix("base_model.model."): tensor for name, tensor in stored.items()}
    noted = {"unet_lora_adapter_metadata": lora.to_dict()}
    pipeline.save_lora_weights(tmp_path / "diffusers" / "checkpoint-5", factors, **noted)
    kohya = {}
    for name, tensor in factors.items():
        layer, side = re.fullmatch(r"(.*)\.lora_(.)\.weight", name).groups()
        layer = f"lora_unet_{layer.replace('.', '_')}"
        kohya |= {
            f"{layer}.lora_{'down' if side == 'A' else 'up'}.weight": tensor,
            f"{layer}.alpha": torch.tensor(8.0),
        }
    (tmp_path / "kohya").mkdir()
    save_file(kohya, tmp_path / "kohya" / "cat-step00000005.safetensors")
    adapted.merge_and_unload().save_pretrained(tmp_path / "whole" / "checkpoint-5" / "unet")
    for form in ("peft", "diffusers", "kohya", "whole"):
        record = posthoc.sweep_checkpoints(
            tmp_path / form, tmp_path / f"{form}-out", data=images, base=base, passes=5, examples=12
        )
        scores.append([row_of(record, role)["score"] for role in ("last checkpoint", "base")])
    np.testing.assert_allclose(scores, [scores[0]] * 4, rtol=1e-5)
    assert abs(scores[0][0] / scores[0][1] - 1) > 1e-3
    pipelines.text_pipeline().load_lora_weights(tmp_path / "kohya-out" / "best.safetensors")
    page = (tmp_path / "kohya-out" / "report.html").read_text()
    assert "on the same seeds" in page and "a cat" in page and "12 draws of noise" in page
    with pytest.raises(posthoc.PosthocError, match="from 12 to"):
        posthoc.sweep_checkpoints(tmp_path / "peft", tmp_path / "out", data=images, base=base, examples=0)

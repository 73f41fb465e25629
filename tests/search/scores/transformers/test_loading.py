"""Each candidate goes whole into the model that its own loader builds."""

import json

import language_models as tiny
import peft
import pytest
import torch
import transformers
from hub import files_of
from PIL import Image
from safetensors.torch import load_file, save_file

import posthoc
from posthoc.search.checkpoints.pool import Pool
from posthoc.search.scores.transformers.loading import LoadedModel
from posthoc.search.scores.transformers.placing import put_weights

PAIRS = tiny.pairs(18)
INPUTS = torch.tensor([[5, 9, 200, 33, 7]])
pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def valid(tmp_path):
    return tiny.write_lines(tmp_path / "valid.jsonl", [{"prompt": q, "completion": a} for q, a in PAIRS])


def confirming_loss(model):
    return tiny.loss_after(model, tiny.tokenizer(), [[q, f"{a}</s>"] for q, a in tiny.confirming(PAIRS)])


def based(model, folder, **loading):
    """The model, as loaded from where it and its tokenizer were saved."""
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder, **loading)


def lora(model, **options):
    usual = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["v_proj", "down_proj"]}
    return peft.get_peft_model(model, peft.LoraConfig(**usual | options))


def assert_takes_each_checkpoint(run, load):
    """The first checkpoint, put into the model of the last, computes what it does when loaded itself."""
    models = LoadedModel(run / "checkpoint-3", None, torch.device("cpu"), "AutoModelForCausalLM")
    ours = models.open(tiny.trial_of(run / "checkpoint-1"))(input_ids=INPUTS).logits
    first, last = (load(run / f"checkpoint-{step}")(input_ids=INPUTS).logits for step in (1, 3))
    torch.testing.assert_close(ours, first, atol=1e-3, rtol=0)
    assert not torch.allclose(first, last, atol=1e-2)


def test_one_model_is_loaded_in_its_precision_and_only_the_winner_is_written(valid, tmp_path, monkeypatch):
    run = tiny.wander(tiny.llama().bfloat16(), tmp_path / "run", tiny.tokenizer(), max_shard_size="10KB")
    loaded, written = [], []
    load, write = LoadedModel._load, Pool.write
    monkeypatch.setattr(LoadedModel, "_load", lambda *a: loaded.append(load(*a)) or loaded[-1])
    monkeypatch.setattr(Pool, "write", lambda *a, **k: written.append(write(*a, **k)))
    record = posthoc.sweep_checkpoints(run, tmp_path / "out", text=valid)
    assert [model.dtype for model in loaded] == [torch.bfloat16] * 2  # The second is the written winner.
    assert len(written) == 1
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "best")
    assert confirming_loss(best) == pytest.approx(record["winner"]["score"], rel=2e-3)


@pytest.mark.parametrize("takes", ["weights", "model"])
def test_a_function_gets_all_experts(tmp_path, takes):
    model = tiny.experts()
    run = tiny.wander(model, tmp_path / "run")
    last = confirming_loss(model)

    def loss(given):
        if takes == "weights":
            model.load_state_dict(given)
        return confirming_loss(model if takes == "weights" else given)

    record = posthoc.sweep_checkpoints(
        run, tmp_path / "out", score=loss, takes=takes, maximize=False, passes=5
    )
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "best")
    assert confirming_loss(best) == pytest.approx(record["winner"]["score"])
    assert next(
        row["score"] for row in record["final"] if "last checkpoint" in row["roles"]
    ) == pytest.approx(last)


def test_a_function_gets_todays_names_for_those_that_the_loader_renames(tmp_path):
    model = tiny.bert(transformers.BertModel)
    run = tiny.wander(model, tmp_path / "run")
    for file in run.glob("*/model.safetensors"):
        tensors = load_file(file)
        old = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): name
            for name in tensors
        }
        save_file({name: tensors[today].clone() for name, today in old.items()}, file, {"format": "pt"})

    def size(weights):
        model.load_state_dict(weights)
        return model.embeddings.LayerNorm.weight.norm().item()

    record = posthoc.sweep_checkpoints(run, tmp_path / "out", score=size, maximize=False, passes=5)
    best = transformers.BertModel.from_pretrained(tmp_path / "out" / "best")
    assert best.embeddings.LayerNorm.weight.norm().item() == pytest.approx(record["winner"]["score"])


def test_tracked_experts_end_as_a_model(valid, tmp_path):
    model, run = tiny.experts(), tmp_path / "run"
    averager = posthoc.Averager(model)
    for _ in range(2):
        for _ in range(5):
            for parameter in model.parameters():
                parameter.data.mul_(0.9)
            averager.update(1)
        averager.save(run / "snapshots")
    based(tiny.experts(), run)  # It lends its form. Its larger weights lose.
    record = posthoc.sweep_checkpoints(run / "snapshots", tmp_path / "out", text=valid)
    best = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "best")
    assert confirming_loss(best) == pytest.approx(record["winner"]["score"])
    ours, theirs = (one.model.layers[0].mlp.experts.gate_up_proj.flatten() for one in (best, model))
    assert torch.cosine_similarity(ours, theirs, 0) > 0.999


def test_a_function_gets_an_adapters_trained_tokens(tmp_path):
    model = lora(based(tiny.llama(), tmp_path / "base"), trainable_token_indices=[5, 9])
    run = tiny.wander(model, tmp_path / "run")
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}

    def loss(weights):
        assert trained.isdisjoint(model.load_state_dict(weights, strict=False).missing_keys)
        return model(input_ids=INPUTS, labels=INPUTS).loss.item()

    posthoc.sweep(run, loss, maximize=False, budget=4)
    assert_takes_each_checkpoint(run, peft.AutoPeftModelForCausalLM.from_pretrained)


def test_a_tensor_too_many_or_too_few_is_an_error(tmp_path):
    whole = tiny.llama()
    for model, file in ((whole, "model"), (lora(tiny.llama()), "adapter_model")):
        model.save_pretrained(tmp_path / file)
        stored = load_file(tmp_path / file / f"{file}.safetensors")
        put_weights(model, stored)
        name, tensor = stored.popitem()
        with pytest.raises(posthoc.PosthocError, match="the checkpoints lack"):
            put_weights(model, stored)
        with pytest.raises(posthoc.PosthocError, match="has no place for"):
            put_weights(model, stored | {name: tensor, name.replace("model.", "model.other.", 1): tensor})


@pytest.mark.parametrize("kind", ["added tokens", "adapted embedding", "prompt", "DoRA"])
def test_adapters_open_as_peft_opens_them(tmp_path, kind):
    model, tokenizer = (
        based(tiny.llama(tie_word_embeddings=kind == "DoRA"), tmp_path / "base"),
        tiny.tokenizer(),
    )
    if kind in ("added tokens", "adapted embedding"):
        tokenizer.add_tokens(["<turn>"])
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    if kind == "prompt":
        model = peft.get_peft_model(
            model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        )
    elif kind == "adapted embedding":
        model = lora(model, target_modules=["embed_tokens", "v_proj"])
    else:
        model = lora(model, use_dora=kind == "DoRA", modules_to_save=["lm_head"] if kind != "DoRA" else None)
    run = tiny.wander(model, tmp_path / "run", tokenizer)
    assert_takes_each_checkpoint(run, peft.AutoPeftModelForCausalLM.from_pretrained)


def test_an_adapter_of_a_model_with_a_vision_tower_is_applied(tmp_path):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 1.0,
        "mrope_section": [2, 1, 1],
    }
    text = {
        "head_dim": 8,
        "num_key_value_heads": 2,
        "layer_types": ["full_attention"],
        "use_cache": False,  # An older cache needs a layer of linear attention.
        "rope_parameters": rope,
    }
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
    kind = transformers.Qwen3_5ForConditionalGeneration
    config = transformers.Qwen3_5Config(text_config=tiny.TOKENS | tiny.SIZES | text, vision_config=vision)
    run = tiny.wander(lora(based(kind(config), tmp_path / "base")), tmp_path / "run")
    assert_takes_each_checkpoint(
        run, lambda path: peft.PeftModel.from_pretrained(kind.from_pretrained(tmp_path / "base"), path)
    )


@pytest.mark.slow
def test_an_adapter_on_a_base_of_4_bits(valid, tmp_path):
    bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    full = tiny.llama(hidden_size=64, intermediate_size=64)
    packed = based(full, tmp_path / "full", quantization_config=bits, device_map="cpu")
    run = tiny.wander(lora(based(packed, tmp_path / "base", device_map="cpu")), tmp_path / "run")
    record = posthoc.sweep_checkpoints(run, tmp_path / "out", text=valid)
    best = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out" / "best", device_map="cpu")
    assert confirming_loss(best) == pytest.approx(record["winner"]["score"], rel=5e-3)


def test_the_winner_gets_the_chat_template_of_a_hub_base_without_an_owner(hub, tmp_path):
    model = based(tiny.llama(), tmp_path / "base")
    tiny.tokenizer(tiny.CHATML).save_pretrained(tmp_path / "base")
    hub.publish(files_of(tmp_path / "base"), "tiny")
    model.name_or_path = "tiny"
    run = tiny.wander(lora(model), tmp_path / "run", save_embedding_layers=False)
    valid = tiny.write_lines(tmp_path / "valid.jsonl", [{"messages": tiny.chat(*pair)} for pair in PAIRS])
    posthoc.sweep_checkpoints(run, tmp_path / "out", text=valid)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out" / "best").chat_template == tiny.CHATML


def test_the_order_of_classes_that_an_adapter_does_not_name_is_never_guessed(tmp_path):
    colours = ["red", "green", "blue"]
    for colour in colours:
        (tmp_path / "images" / colour).mkdir(parents=True)
        for number in range(4):
            Image.new("RGB", (8, 8), colour).save(tmp_path / "images" / colour / f"{number}.png")
    config = transformers.ViTConfig(image_size=8, patch_size=4, **tiny.SIZES)
    transformers.ViTModel(config).save_pretrained(base := tmp_path / "base")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
    (base / "preprocessor_config.json").write_text(json.dumps(processor))
    model = transformers.ViTForImageClassification.from_pretrained(base, id2label=dict(enumerate(colours)))
    adapted = lora(model, task_type=None, target_modules="all-linear", modules_to_save=["classifier"])
    run = tiny.wander(adapted, tmp_path / "run")
    with pytest.raises(posthoc.PosthocError, match="store no class names"):
        posthoc.sweep_checkpoints(run, tmp_path / "out", data=tmp_path / "images")
    model.config.save_pretrained(run)
    record = posthoc.sweep_checkpoints(run, tmp_path / "out", data=tmp_path / "images")
    labels = torch.tensor([colours.index(name) for name in tiny.confirming(sorted(colours * 4))])
    pictures = [Image.new("RGB", (8, 8), colours[label]) for label in labels]
    pixels = transformers.AutoImageProcessor.from_pretrained(base)(pictures, return_tensors="pt")
    last = next(row["score"] for row in record["final"] if "last checkpoint" in row["roles"])
    assert last == pytest.approx(adapted.eval()(**pixels, labels=labels).loss.item(), rel=1e-5)

import pytest

from posthoc.errors import PosthocError
from posthoc.storage.atomic import write_json
from posthoc.storage.remote import stored_base
from posthoc.weights.guard import check_folder

HARMFUL = [
    ("config.json", {"attn_implementation": "me/kernel"}, "code from the Hub"),
    ("config.json", {"text_config": {"_attn_implementation": {"": "paged|me/kernel"}}}, "code from the Hub"),
    ("config.json", {"backbone": "me/model"}, "another model"),
    ("config.json", {"architecture": "hf-hub:me/model"}, "another model"),
    ("config.json", {"n_layer": 200_000}, "limit is 2,048"),
    ("config.json", {"transformers_weights": "../private.safetensors"}, "outside"),
    ("model.safetensors.index.json", {"weight_map": {"w": "C:\\private.safetensors"}}, "outside"),
    ("adapter_config.json", {"auto_mapping": {"parent_library": "mine"}}, "import"),
    ("adapter_config.json", {"r": 10**9}, "limit for a rank"),
    ("adapter_config.json", {"megatron_core": "mine"}, "import"),
    ("adapter_config.json", {"tokenizer_kwargs": {"trust_remote_code": True}}, "own code"),
    ("modules.json", [{"path": "", "type": "mine.Pooling"}], "import"),
    ("model_index.json", {"_class_name": ["mine", "Pipeline"]}, "runs no code"),
    ("model_index.json", {"unet": ["mine", "Net"]}, "runs no code"),
]


@pytest.mark.parametrize(("name", "settings", "harm"), HARMFUL)
def test_a_folder_that_asks_for_more_than_its_content_is_refused(tmp_path, name, settings, harm):
    write_json(tmp_path / name, settings)
    with pytest.raises(PosthocError, match=harm):
        check_folder(tmp_path)


@pytest.mark.parametrize(
    "sizes", [{"n_embd": 50_000}, {"text_config": {"hidden_size": 16, "vocab_size": 10**9}}]
)
def test_stated_sizes_are_compared_with_the_weights(tmp_path, sizes):
    write_json(tmp_path / "config.json", sizes)
    (tmp_path / "model.safetensors").write_bytes(bytes(70_000))
    with pytest.raises(PosthocError, match="70,000 bytes"):
        check_folder(tmp_path)


def test_a_pipelines_parts_are_checked_too(tmp_path):
    parts = {"text_encoder": ["transformers", "CLIPTextModel"], "safety_checker": ["stable_diffusion", "X"]}
    write_json(tmp_path / "model_index.json", parts | {"feature_extractor": [None, None]})
    plain = {"_name_or_path": "me/model", "attn_implementation": "sdpa", "auto_map": {"AutoModel": "a.B"}}
    write_json(tmp_path / "text_encoder/config.json", plain)
    write_json(tmp_path / "text_encoder/tokenizer_config.json", {"trust_remote_code": True})
    write_json(tmp_path / "training_config.json", {"attn_implementation": "me/kernel"})
    check_folder(tmp_path)
    write_json(tmp_path / "text_encoder/config.json", plain | {"attn_implementation": "me/kernel"})
    with pytest.raises(PosthocError, match="text_encoder"):
        check_folder(tmp_path)


def test_a_stored_base_may_be_a_hub_model_and_no_url(hub):
    hub.plain["/base"] = b"weights"
    with pytest.raises(PosthocError, match=r"adapter_config.json names .* --base"):
        stored_base(f"{hub.url}/base", "adapter_config.json")
    assert hub.asked == []
    for name in ("me/model", "gpt2"):
        hub.publish({"config.json": name.encode()}, name)
        assert (stored_base(name, "adapter_config.json") / "config.json").read_text() == name


def test_a_gated_repository_says_what_to_do(hub):
    hub.publish({"config.json": b"{}"})
    hub.gated = True
    with pytest.raises(PosthocError, match=r"me/model is gated. Accept its licence .*hf auth login"):
        stored_base("me/model", "adapter_config.json")

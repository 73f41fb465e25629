import pytest
import torch
import transformers

from posthoc.errors import PosthocError, PosthocWarning
from posthoc.methods.text_encoder import TextEncoder


def test_t5_gives_the_librarys_features_and_minds_the_length():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("google-t5/t5-small cannot be fetched")
    text = TextEncoder("google-t5/t5-small", 8)
    features = text.encode(["a small red boat", "a bag"])
    numbers = tokenizer("a bag", return_tensors="pt").input_ids
    expected = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")(numbers).last_hidden_state[0]
    torch.testing.assert_close(features[1, : len(expected)].float(), expected, atol=1e-3, rtol=1e-3)
    assert features.shape == (2, 8, 512)
    assert not features[1, len(expected) :].any()

    with pytest.raises(PosthocError, match="too long: it has 21 tokens, and the model reads 8"):
        text.encode(["bag " * 20])
    text.truncate = True
    with pytest.warns(PosthocWarning, match="cut off"):
        assert torch.equal(text.encode(["bag " * 20]), text.encode(["bag " * 7]))


def test_like_openclip_text_is_cleaned_and_cut(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = ["!", "a</w>", '"</w>', "&</w>", "<|startoftext|>", "<|endoftext|>"]
    config = transformers.CLIPTextConfig(**sizes, vocab_size=6, bos_token_id=4, eos_token_id=5)
    (model := transformers.CLIPTextModel(config).eval()).save_pretrained(tmp_path)
    transformers.CLIPTokenizer(vocab={w: n for n, w in enumerate(words)}, merges=[]).save_pretrained(tmp_path)
    with pytest.warns(PosthocWarning, match="cut off"):
        features = TextEncoder(str(tmp_path), 7, like_openclip=True).encode(["“a” &amp;amp;", "a " * 9])
    expected = model(torch.tensor([[4, 2, 1, 2, 3, 5, 0], [4, 1, 1, 1, 1, 1, 5]])).last_hidden_state
    torch.testing.assert_close(features.float(), expected, atol=2e-3, rtol=1e-3)


def test_a_clip_model_gives_its_text_tower_padded_with_token_0(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    words = {"!": 0, "a</w>": 1, "<|startoftext|>": 2, "<|endoftext|>": 3}
    text = {**sizes, "vocab_size": 4, "bos_token_id": 2, "eos_token_id": 3}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=sizes)).eval()
    clip.save_pretrained(tmp_path)
    transformers.CLIPTokenizer(vocab=words, merges=[]).save_pretrained(tmp_path)
    expected = clip.text_model(torch.tensor([[2, 1, 3, 0, 0]])).last_hidden_state
    features = TextEncoder(str(tmp_path), 5).encode(["a"])
    torch.testing.assert_close(features.float(), expected, atol=2e-3, rtol=1e-3)
    with pytest.raises(PosthocError, match="reads at most 77"):
        TextEncoder(str(tmp_path), 78)

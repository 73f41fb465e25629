import pytest
from pipelines import pictures

from posthoc import PosthocError
from posthoc.search.loras.prompts import Shots, given_prompts, new_settings, trigger_of
from posthoc.search.loras.subject import Subject


@pytest.mark.parametrize(
    ("captions", "trigger"),
    [
        (["a photo of sks dog"] * 3, "sks dog"),
        (["ohwx, 1girl, solo, red hat", "ohwx, 1girl, solo, park"], "ohwx"),
        (
            ["A photo of TOK woman in a hat.", "TOK woman in a park", "Close-up of tok woman, smiling"],
            "TOK woman",
        ),
        (["a barn, in the style of v4n", "two cats, in the style of v4n"], "style of v4n"),
        (["猫娘，站立", "猫娘，坐着"], "猫娘"),  # noqa: RUF001
        (["a barn", "a cat"], None),
    ],
)
def test_the_trigger_is_what_the_captions_share(captions, trigger):
    assert trigger_of(captions) == trigger


def test_default_prompts_have_settings_that_training_never_saw():
    prompts = new_settings("sks dog", ["sks dog in the Snow", "sks dog at the beach"])
    assert len(set(prompts)) == 8 and all(prompt.startswith("sks dog ") for prompt in prompts)
    assert not any("snow" in prompt or "beach" in prompt for prompt in prompts)
    assert new_settings(None, ["a barn, red", "two cats"])[:2] == [
        "a barn in deep snow",
        "two cats on a sunny beach",
    ]


def test_a_trainers_file_of_sample_prompts_is_read(tmp_path):
    text = "# prompt 1\r\n[trigger] in a café --n blurry, dull --w 768 --d 1\r\n\r\nrex -- a sketch\r\n"
    (file := tmp_path / "prompts.txt").write_text(text, encoding="utf-16", newline="")
    assert given_prompts(file, "rex") == ["rex in a café", "rex -- a sketch"]
    with pytest.raises(PosthocError, match="--trigger"):
        given_prompts(file, None)


def test_every_trainers_options_are_skipped_and_kohyas_toml_is_read(tmp_path):
    assert given_prompts(["rex --i a.png --w 8", "a dog --seed 3"], None) == ["rex", "a dog"]
    file = tmp_path / "prompts.toml"
    file.write_text(
        '[prompt]\nwidth = 8\n[[prompt.subset]]\nprompt = "rex"\n[[prompt.subset]]\nprompt = "a dog"'
    )
    assert given_prompts(file, None) == ["rex", "a dog"]
    file.write_text("[general]\nresolution = 512")
    with pytest.raises(PosthocError, match=r"under each \[\[prompt.subset"):
        given_prompts(file, None)


def test_without_captions_kohyas_folder_or_the_trainers_note_gives_the_trigger(tmp_path):
    pictures(tmp_path / "10_ohwx man", count=2)
    assert Subject.open(tmp_path).trigger(None) == "ohwx man"
    plain = Subject.open(pictures(tmp_path / "plain", count=2))
    assert plain.trigger("p3r5on") == "p3r5on"
    with pytest.raises(PosthocError, match="no trigger word is known"):
        plain.prompts(None, None)


@pytest.mark.parametrize("count", [2, 3, 8])
def test_each_picture_has_a_partner_by_seed_and_one_by_prompt(count):
    shots = Shots(list("abcdefgh"[:count]), 5)(range(16))
    assert len(set(shots)) == 16 and len({shot.prompt for shot in shots}) == count
    for number, shot in enumerate(shots):
        assert shots[number ^ 1].seed == shot.seed and shots[number ^ 2].prompt == shot.prompt

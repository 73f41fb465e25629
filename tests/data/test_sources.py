import shutil

import numpy as np
import pytest
from datafiles import encoded, everything, flat, levels, opened, write
from PIL import Image

from posthoc.data.config import DataConfig
from posthoc.data.files import decoding
from posthoc.errors import PosthocError, PosthocWarning


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"path": None}, "'data.path' is not set"),
        ({"path": "digit"}, "does not exist. Did you mean 'digits'"),
        ({"path": "empty"}, "has no images or clips: it is empty"),
        ({"path": "pets/notes.md"}, "not a kind of data"),
        ({"resolution": 0}, "not a size"),
        ({"background": "whit"}, "not a colour"),
        ({"holdout": 2}, "leaves none"),
        ({"captions": "a {klass}"}, "it may hold {class}"),
        ({"captions": "a {caption}"}, "have none"),
        ({"transforms": [{"outlin": {}}]}, "outline"),
        ({"sets": {"a": {"path": "pets", "weight": 2}, "b": {"path": "pets"}}}, "b has no weight"),
        ({"sets": {"a": {"path": "pets"}, "b": {"path": "pets/big_cat"}}}, "differ in classes"),
    ],
)
def test_mistakes_get_one_clear_message(tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(write(tmp_path, {"pets/big_cat/a.png": 1, "pets/dog/a.png": 2, "pets/notes.md": ""}))
    (tmp_path / "empty").mkdir()
    with pytest.raises(PosthocError, match=cause):
        opened(**{"path": "pets", **options})


@pytest.mark.parametrize("path", ["./digits", "link.png"])
def test_a_saved_config_finds_its_data_from_another_folder(tmp_path, monkeypatch, path):
    monkeypatch.chdir(write(tmp_path, {"digits/a.png": 7, "blob": 7}))
    (tmp_path / "link.png").symlink_to("blob")
    saved = DataConfig(path=path).model_dump(mode="json")
    assert DataConfig(path="digits").path == "digits"
    monkeypatch.chdir(tmp_path.parent)
    assert levels(everything(**saved)) == [7]


def test_small_uniform_images_keep_their_shape_unless_told(tmp_path):
    write(tmp_path, {"grey/a.png": encoded(Image.new("L", (8, 8), 9)), "large/a.png": flat(1, (300, 200))})
    assert everything(tmp_path / "grey")["image"].shape == (1, 1, 8, 8)
    assert everything(tmp_path / "grey", channels=3, resolution="4x6")["image"].shape == (1, 3, 4, 6)
    assert everything(tmp_path / "large", resolution="native")["image"].shape == (1, 3, 200, 300)
    with pytest.warns(PosthocWarning, match="64x64"):
        assert opened(tmp_path / "large").spec.width == 64


def test_captions_from_a_template(tmp_path):
    write(tmp_path, {"big_cat/a.png": 1, "big_cat/a.txt": "{class}", "dog/a.png": 2, "dog/a.txt": "asleep"})
    assert everything(tmp_path, captions="a {class}, {caption}")["caption"] == [
        "a big cat, {class}",
        "a dog, asleep",
    ]
    assert everything(tmp_path, captions="ink")["caption"] == ["ink", "ink"]
    assert set(everything(tmp_path, captions="a {class}", labels=False)) == {"image", "caption"}


def test_a_set_can_switch_off_a_shared_option():
    config = DataConfig.parse({"flip": True, "sets": {"a": {"path": "a"}, "b": {"path": "b", "flip": False}}})
    saved = DataConfig.parse(config.model_dump(mode="json"))
    assert [own.flip for own in saved.named_sets().values()] == [True, False]


def test_sets_share_class_names_and_keep_their_own_options(tmp_path):
    write(tmp_path, {"a/dog/1.png": 1, "a/eel/1.png": 2, "b/cat/1.png": 3, "b/dog/1.png": 4})
    sets = {"a": {"path": tmp_path / "a", "captions": "first"}, "b": {"path": tmp_path / "b"}}
    saved = DataConfig.parse({"sets": sets, "captions": "a {class}"}).model_dump(mode="json")
    data = opened(**saved)
    batch = data.reference.load([3, 0, 2, 1])
    assert [data.spec.classes[label] for label in batch["label"]] == ["dog", "dog", "cat", "eel"]
    assert (levels(batch), batch["caption"]) == ([4, 1, 3, 2], ["a dog", "first", "a cat", "first"])


@pytest.mark.parametrize("holdout", [0.25, 5])
def test_held_out_items_are_never_trained_on(tmp_path, holdout):
    data = opened(write(tmp_path, {f"{n}.png": n for n in range(20)}), holdout=holdout)
    held, trained = (levels(part.load(range(len(part)))) for part in (data.held_out, data.reference))
    assert len(held) == 5 and sorted(held + trained) == list(range(20))


def test_the_fingerprint_follows_content_and_preparation_but_not_place(tmp_path):
    bitmap = [encoded(Image.new("L", (8, 8), level), "BMP") for level in (1, 2)]
    first = opened(write(tmp_path / "a", {"x.bmp": bitmap[0]})).fingerprint()
    assert opened(shutil.copytree(tmp_path / "a", tmp_path / "b"), memory=0).fingerprint() == first
    changes = [
        {"resolution": 4},
        {"channels": 3},
        {"flip": True},
        {"captions": "x"},
        {"transforms": ["outline"]},
    ]
    others = [opened(tmp_path / "a", **change).fingerprint() for change in changes]
    others.append(opened(write(tmp_path / "a", {"x.bmp": bitmap[1]})).fingerprint())
    assert len({first, *others}) == 7


def test_a_second_start_examines_only_files_that_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("POSTHOC_CACHE", str(tmp_path / "cache"))
    folder = write(tmp_path / "set", {f"{n:03d}.png": n % 256 for n in range(300)})
    first = opened(folder).fingerprint()
    examined, describe = [], decoding.describe
    monkeypatch.setattr(decoding, "describe", lambda *given: examined.append(1) or describe(*given))
    assert opened(folder).fingerprint() == first and not examined
    with pytest.raises(PosthocError, match=r"123\.png"):
        opened(write(folder, {"123.png": flat(123)[:40]}))
    assert len(examined) == 1
    next((tmp_path / "cache/surveys").glob("*.npy")).write_bytes(b"damaged")
    assert opened(write(folder, {"123.png": 123})).fingerprint() == first
    monkeypatch.setenv("POSTHOC_CACHE", str(folder / "000.png"))
    assert opened(folder).fingerprint() == first


def test_decoded_images_are_kept_within_the_memory_given(tmp_path):
    dataset = opened(write(tmp_path, {f"{n}.png": n for n in range(4)}), memory=2 * 3 * 8 * 8).reference
    dataset.load(range(4))["image"].zero_()
    shutil.rmtree(tmp_path)
    assert np.array_equal(levels(dataset.load([1, 0])), [1, 0])
    with pytest.raises(PosthocError, match=r"2\.png cannot be read"):
        dataset.load([2])

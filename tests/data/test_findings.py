"""Every file of a data folder is used, or named with a reason; and stored runs keep their reading."""

import io
import json
import os
import tarfile

import numpy as np
import pytest
from datafiles import everything, levels, opened, tarred, write, zipped

from posthoc.data.config import DataConfig
from posthoc.data.report import check
from posthoc.data.sources import open_data
from posthoc.errors import PosthocError, PosthocWarning, quietly

pytestmark = pytest.mark.filterwarnings("error::posthoc.errors.PosthocWarning")

ROWS = '{"file_name": "PREFIXa.png", "text": "one"}\n{"file_name": "PREFIXb.png", "text": "two"}'
CARD = """---
configs:
- config_name: red
  default: true
  data_files:
  - {split: train, path: red/a*}
  - {split: test, path: red/b*}
- config_name: blue
  data_dir: blue
---
"""
SUBSETS = {"README.md": CARD, "red/a.png": 1, "red/b.png": 2, "blue/deep/c.png": 3}
PARTS = {
    f"{key}.{part}": content
    for key in (1, 2)
    for part, content in {"input.png": key, "seg.png": 9, "outputs.txt": f"out {key}", "z.txt": "z"}.items()
}


def unused(path, **options):
    report = check(DataConfig.parse({"path": path, "workers": 0, **options}))
    return {entry["path"].removeprefix(f"{path}/"): entry["reason"] for entry in report["unused"]}


def test_each_file_that_is_not_used_is_named_with_its_reason(cli, tmp_path):
    reasons = {
        "train/a-masklabel.png": "mask",
        "train/lost.txt": "without a picture",
        "train/a.caption": "second caption",
        "train/raw.CR2": "format",
        "train/film.mp4": "data.frames",
        "train/.hidden.png": "hidden",
        "test/b.png": "split",
        "test/b.txt": "split",
        "test/metadata.csv": "split",
        "labels.csv": "metadata.csv",
        "more.zip": "its own path",
        "LICENSE.txt": "not a kind",
        "info.json": "not a kind",
    }
    used = {"train/a.png": 1, "train/a.txt": "one", "train/c.png": 2, "train/c.txt": "two"}
    found = unused(write(tmp_path, dict.fromkeys(reasons, "{}") | used))
    assert found.keys() == reasons.keys() and all(reasons[name] in found[name] for name in found)
    for told in (
        cli("data", "check", tmp_path).ok().out,
        cli("train", "digits", f"data.path={tmp_path}", "sweep.enabled=false", "--check").ok().err,
    ):
        assert all(name in told for name in reasons)


def test_files_inside_and_beside_shards_are_in_the_account(tmp_path):
    tarred(tmp_path / "train-0.tar", {"0.png": 1, "0.cls": "0", "0.npy": "?"})
    tarred(tmp_path / "test-0.tar", {"0.png": 2})
    write(tmp_path, {"cover.png": 3})
    assert unused(tmp_path).keys() == {"train-0.tar/0.npy", "test-0.tar", "cover.png"}


@pytest.mark.parametrize(("wrapper", "prefix"), [("", ""), ("", "images/"), ("x/", ""), ("x/", "x/")])
@pytest.mark.parametrize(("pack", "name"), [(zipped, "images.zip"), (tarred, "images.tar")])
def test_a_table_beside_an_archive_gives_its_captions(tmp_path, wrapper, prefix, pack, name):
    archive = pack(tmp_path / name, {f"{wrapper}b.png": 2, f"{wrapper}a.png": 1})
    write(tmp_path, {"metadata.jsonl": ROWS.replace("PREFIX", prefix)})
    assert everything(tmp_path)["caption"] == everything(archive)["caption"] == ["one", "two"]
    assert not unused(tmp_path)


def test_a_table_that_describes_nothing_fails_the_strict_check(cli, tmp_path):
    zipped(tmp_path / "images.zip", {"c.png": 1})
    write(tmp_path, {"metadata.jsonl": ROWS})
    outcome = cli("data", "check", tmp_path, "--strict")
    outcome.refused("has problems: 1")
    assert "metadata.jsonl: a table that is applied to none" in outcome.out


@pytest.mark.parametrize("prefix", ["dataset/", "./all/Dataset/", "D:\\\\old\\\\dataset\\\\"])
@pytest.mark.parametrize("direct", ["", "metadata.jsonl"])
def test_paths_may_start_above_their_table(tmp_path, prefix, direct):
    files = {"in/a.png": 1, "in/b.png": 2, "metadata.jsonl": ROWS.replace("PREFIX", f"{prefix}in/")}
    assert everything(write(tmp_path / "dataset", files) / direct)["caption"] == ["one", "two"]


def test_shards_give_one_sample_for_each_key(tmp_path):
    tarred(tmp_path / "0.tar", PARTS)
    with pytest.warns(PosthocWarning, match=r"1\.seg\.png.*data.image_column"):
        batch = everything(tmp_path)
    assert (levels(batch), batch["caption"]) == ([1, 2], ["out 1", "out 2"])
    for image, caption in (("seg.png", "z.txt"), ("seg", "z")):
        batch = everything(tmp_path, image_column=image, caption_column=caption)
        assert (levels(batch), batch["caption"]) == ([9, 9], ["z", "z"])
    with pytest.raises(PosthocError, match=r"no part 'output'. Did you mean 'outputs.txt'"):
        opened(tmp_path, image_column="input", caption_column="output")
    assert levels(everything(tarred(tmp_path / "plain.tar", {"cat.0.png": 1, "cat.1.png": 2}))) == [1, 2]


def test_a_hub_data_set_gives_its_default_subset_or_one_by_name(tmp_path):
    write(tmp_path, SUBSETS)
    choices = ({}, {"split": "test"}, {"subset": "blue"})
    assert [levels(everything(tmp_path, **choice)) for choice in choices] == [[1], [2], [3]]
    assert "data.subset" in unused(tmp_path)["blue/deep/c.png"]
    with pytest.raises(PosthocError, match=r"no subset 'bleu'.*'blue'"):
        opened(tmp_path, subset="bleu")
    with pytest.raises(PosthocError, match=r"no default: set data.subset. Choose from: blue, red"):
        opened(write(tmp_path, {"README.md": CARD.replace("true", "false")}))


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        ((2021, 2020), ("2020", "2021"), [1, 0]),
        ((1, -1), ("-1", "1"), [1, 0]),
        ((2, 1), tuple("012"), [2, 1]),
    ],
)
def test_a_tables_numbers_may_be_names(tmp_path, labels, classes, numbers):
    write(
        tmp_path, {"a.png": 1, "b.png": 2, "metadata.csv": "file,label\na.png,{}\nb.png,{}".format(*labels)}
    )
    assert (opened(tmp_path).spec.classes, everything(tmp_path)["label"].tolist()) == (classes, numbers)


def test_edm2s_numbers_are_kept_with_a_note(cli, tmp_path):
    write(tmp_path, {"a.png": 1, "dataset.json": json.dumps({"labels": [["a.png", 20]]})})
    assert everything(tmp_path)["label"].tolist() == [20]
    assert "20 of those classes have no items" in cli("data", "check", tmp_path).ok().out


@pytest.mark.parametrize("place", range(3))
def test_a_table_in_two_encodings_is_read_row_by_row(tmp_path, place):
    rows = [f"{n}.png,thé\n".encode("cp1252" if n == place else "utf-8") for n in range(3)]
    write(tmp_path, {"0.png": 0, "1.png": 1, "2.png": 2, "metadata.csv": b"file,label\n" + b"".join(rows)})
    assert opened(tmp_path, encoding="cp1252").spec.classes == ("thé",)


CAPTIONS = {
    "cp1252": ["un café", "a naïve painting", "ein Mädchen", "niño con piñata", "30° slope", "£5 note"],
    "cp1251": ["кот", "красный ботинок", "собака на траве", "закат"],
    "gbk": ["猫", "红色的靴子", "一只狗在草地上", "女孩"],
    "shift_jis": ["猫", "赤い靴", "草の上の犬", "富士山"],
    "cp1250": ["żółty dom", "červená bota", "kůň na louce", "łódź"],
}


@pytest.mark.parametrize("encoding", CAPTIONS)
def test_short_captions_in_a_code_page_give_their_text_or_a_stop(cli, tmp_path, encoding):
    captions = [*CAPTIONS[encoding], "plain", "saved again: é 猫咪"]
    for number, caption in enumerate(captions):
        saved_as = "utf-8" if caption is captions[-1] else encoding
        write(tmp_path, {f"{number}.png": number, f"{number}.txt": caption.encode(saved_as)})
    assert everything(tmp_path, encoding=encoding)["caption"] == captions
    if encoding == "cp1250":
        cli("data", "check", tmp_path).refused("0.txt", "data.encoding")
    else:
        assert everything(tmp_path)["caption"] == captions
        assert "by a guess" in cli("data", "check", tmp_path).ok().out


def test_members_of_one_name_are_named(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        for level in range(3):
            for name, content in {"a.png": pixel(level), "a.txt": b"a cat"}.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    report = check(DataConfig(path=str(tmp_path / "a.tar")))
    assert report["images"] == 1
    assert sorted(file["path"][-5:] for file in report["unused"]) == ["a.png", "a.png", "a.txt", "a.txt"]


def test_classes_that_differ_only_in_spelling_are_named(cli, tmp_path):
    table = "file,label\na.png,SHOE\nb.png,shoe\n"
    assert "'SHOE' and 'shoe'" in cli("data", "check", write(tmp_path, A_AND_B | {"metadata.csv": table})).out
    write(tmp_path, {"metadata.csv": "file,label\na.png,A\nb.png,a\n"})
    cli("data", "check", tmp_path, "--strict").ok()


def test_what_was_set_aside_is_no_data(tmp_path):
    write(tmp_path, {"a.png": 1, "set-aside/000/a.png": 2})
    assert len(opened(tmp_path).reference) == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("train/cat/1 train/dog/2 val/cat/3 val/dog/4 test/cat/5", [3, 4]),
        ("Train/1 Test/2 extra/3", [2]),
        ("images/train2017/1 images/val2017/2", [2]),
        ("cat/train/1 cat/valid/2 dog/train/3 dog/valid/4", [2, 4]),
        ("bus/1 train/2", [1, 2]),
        ("invalid/1 valid/2", [1, 2]),
    ],
)
@pytest.mark.parametrize("container", ["folder", "a.zip", "a.tar"])
def test_the_unseen_split(tmp_path, files, expected, container):
    files = {f"{name}.png": pixel(int(name[-1])) for name in files.split()}
    {"folder": write, "a.zip": zipped, "a.tar": tarred}[container](tmp_path / container, files)
    assert everything(tmp_path / container, split="unseen")["image"].flatten().tolist() == expected


def test_the_unseen_split_of_shards_and_arrays(tmp_path):
    for level, split in enumerate(["train", "validation", "test"]):
        tarred(tmp_path / f"{split}-000.tar", {"a.png": pixel(level)})
    assert everything(tmp_path, split="unseen")["image"].flatten().tolist() == [1]
    np.savez(tmp_path / "a.npz", x_train=np.zeros((3, 2, 2), "uint8"), x_test=np.ones((2, 2, 2), "uint8"))
    assert len(opened(tmp_path / "a.npz", split="unseen").reference) == 2


def test_what_is_held_out_may_be_a_split_or_a_percentage(tmp_path):
    write(tmp_path, {f"train/{n % 2}/{n}.png": n for n in range(20)} | {"val/1/a.png": pixel(99)})
    assert len(opened(tmp_path, holdout="10%").held_out) == 2
    data = opened(tmp_path, holdout="val", resolution=1)
    assert len(data.reference) == 20
    assert data.held_out.load([0])["image"].unique().tolist() == [99]


def test_an_encoding_in_doubt_must_be_set(cli, tmp_path):
    for content in ("plain", "café", "café".encode("utf-8-sig"), "café".encode("utf-16")):
        assert "note" not in cli("data", "check", write(tmp_path, {"a.png": 1, "a.txt": content})).ok().out
    write(tmp_path, {"a.png": 1, "a.txt": "crème brûlée à Paris".encode("cp1252")})
    cli("data", "check", tmp_path).refused("a.txt", "data.encoding")
    assert everything(tmp_path, encoding="cp1252")["caption"] == ["crème brûlée à Paris"]
    with pytest.raises(PosthocError, match="not a known encoding"):
        opened(tmp_path, encoding="rot13")


def test_a_column_that_nothing_has_is_not_passed_over(tmp_path):
    with pytest.warns(PosthocWarning, match="caption_column is set, but nothing"):
        opened(write(tmp_path, {"a.png": 1}), caption_column="alt")


def test_where_no_key_can_be_given_the_advice_says_how(cli, tmp_path):
    config = DataConfig(path=str(write(tmp_path / "set", {"a.png": 1, "b.png": b""})))
    with pytest.raises(PosthocError, match=r"skip_bad=true. Here, give such keys to `posthoc data pack`"):
        open_data(config, adjustable=False)
    cli("data", "pack", config.path, "--out", tmp_path / "a.zip", "data.skip_bad=true").ok()


def test_names_that_are_not_utf8(cli, tmp_path):
    cafe = os.fsdecode(b"caf\xe9")
    try:
        folder = write(tmp_path / cafe, {f"{cafe}/{cafe}.png": 1, "tea/a.png": 2, f"{cafe}.md": ""})
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    assert "caf" in cli("data", "check", folder, "captions={class}").ok().out
    cli("data", "pack", folder, "--out", tmp_path / f"{cafe}.zip").ok()
    assert opened(tmp_path / f"{cafe}.zip").spec.classes == opened(folder).spec.classes == (cafe, "tea")


def pixel(level):
    """Bytes that do not depend on a library's version."""
    return b"P5 1 1 255\n" + bytes([level])


A_AND_B = {"a.png": pixel(1), "b.png": pixel(2)}
# The files, the archive that holds the first two, and the fingerprint that release b5885c6 gave them.
RELEASED = {
    "masks": ({"a.png": pixel(1), "a-masklabel.png": pixel(2)}, None, "77575c8c74429d27566d3c9cc3d8812a"),
    "objects as classes": (
        {f"{o}/{kind}{n:03d}.png": pixel(n) for o in "ab" for kind in ("", "xyz_new_") for n in range(6)},
        None,
        "7d9fc009cbf0d76b516374bae0f16e19",
    ),
    "years": (
        A_AND_B | {"metadata.csv": "file,label\na.png,2020\nb.png,2021"},
        None,
        "71ad5a466ef6225247213f827ea10f7a",
    ),
    "gbk": (
        A_AND_B | {"a.txt": "一只猫".encode("gbk"), "b.txt": "crème brûlée à Paris".encode("cp1252")},
        None,
        "5dcd8f36073d33329adfbbcfa6df7dc3",
    ),
    "subsets": (
        {"README.md": CARD.replace("true", "false"), "red/a.png": pixel(1), "blue/b.png": pixel(2)},
        None,
        "e0c5379f9d61dd6bc1fd0fec97da3093",
    ),
    "beside": (
        A_AND_B | {"metadata.jsonl": ROWS.replace("PREFIX", "")},
        (zipped, "a.zip"),
        "65c656e8f75fc04ff68fbbf0d164e16d",
    ),
    "parts": (
        {"1.input.png": pixel(1), "1.seg.png": pixel(2)},
        (tarred, "a.tar"),
        "65c656e8f75fc04ff68fbbf0d164e16d",
    ),
}


def released_folder(folder, case):
    files, archive, _ = RELEASED[case]
    if archive:
        archive[0](folder / archive[1], dict(list(files.items())[:2]))
    return write(folder, dict(list(files.items())[2 if archive else 0 :]))


@pytest.mark.parametrize("case", RELEASED)
def test_a_stored_run_keeps_the_reading_that_its_fingerprint_rests_on(tmp_path, case):
    config, fingerprint = DataConfig(path=str(released_folder(tmp_path, case))), RELEASED[case][2]
    with quietly():
        assert open_data(config, release="0.1.0").fingerprint() == fingerprint


def test_a_run_of_0_2_0_keeps_each_captions_own_guess(tmp_path):
    write(tmp_path, A_AND_B | {"a.txt": "猫".encode("gbk"), "b.txt": "红色的靴子".encode("gbk")})
    data = open_data(DataConfig(path=str(tmp_path)), release="0.2.0")
    assert data.reference.all_captions() == ["è", "红色的靴子"]

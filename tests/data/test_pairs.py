import json
import unicodedata
import zipfile

import numpy as np
import pytest
import torch
from datafiles import encoded, everything, flat, levels, opened, speckled, write, write_video, zipped
from PIL import Image

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.data.stream import Stream
from posthoc.errors import PosthocError, PosthocWarning
from posthoc.seeding import Noise

SMALL = (2, 2)


def png(pixels):
    return encoded(Image.fromarray(pixels))


def blocky(pixels, factor=4):
    """Every pixel as a square, so that taking each `factor`-th gives the source back."""
    return pixels.repeat(factor, 0).repeat(factor, 1)


def source_levels(batch):
    return batch["source"].flatten(1)[:, 0].tolist()


def two_folders(root, count=6):
    write(root / "large", {f"{n}.png": n for n in range(count)})
    write(root / "small", {f"{n}.png": flat(100 + n, SMALL) for n in range(count)})
    return root / "large", {"path": root / "small"}


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_a_shrunk_source_is_what_pillow_makes_of_the_item(channels, tmp_path):
    pixels = speckled(8, 12, channels).squeeze()
    batch = everything(write(tmp_path, {"a.png": png(pixels)}), source={"shrink": 4}, channels=channels)
    expected = np.asarray(Image.fromarray(pixels).resize((3, 2), Image.Resampling.LANCZOS))
    assert np.array_equal(batch["source"][0].permute(1, 2, 0).squeeze(-1), expected)


def test_a_shrunk_source_is_what_a_smaller_resolution_gives():
    large, small = opened("digits", source={"shrink": 2}), opened("digits", resolution=4)
    assert large.spec.source == (1, 4, 4)
    assert torch.equal(large.reference.load(range(9))["source"], small.reference.load(range(9))["image"])


def test_files_are_matched_whatever_their_suffix_case_accents_and_wrapping_folder(tmp_path):
    names = {"a/café.png": "a/" + unicodedata.normalize("NFD", "café.bmp"), "a/Two.png": "a/two.PNG"}
    names |= {"a/x.1.png": "a/x.1.tif", "b/x.1.png": "b/x.1.webp", "b/y.png": "b/y.png", "b/Y.png": "b/Y.png"}
    large = write(tmp_path / "large", {name: n for n, name in enumerate(names)})
    files = {f"low/{name}": flat(100 + n, SMALL) for n, name in enumerate(names.values())}
    small = zipped(tmp_path / "small.zip", files | {"__MACOSX/low/a/._two.PNG": "junk"})
    batch = everything(large, source={"path": small})
    assert sorted(levels(batch)) == list(range(6))
    assert source_levels(batch) == [100 + level for level in levels(batch)]
    assert batch["label"].tolist() == [0, 0, 0, 1, 1, 1]


def test_names_with_an_ending_and_sizes_rounded_either_way(tmp_path):
    write(tmp_path / "large", {"1.png": flat(1, (33, 34)), "2.png": flat(2, (49, 35))})
    write(tmp_path / "small", {"1x4.png": flat(101, (8, 9)), "2x4.png": flat(102, (12, 8))})
    batch = everything(tmp_path / "large", resolution=16, source={"path": tmp_path / "small", "ending": "x4"})
    assert batch["source"].shape == (2, 3, 4, 4)
    assert source_levels(batch) == [101, 102]
    assert source_levels(
        everything(tmp_path / "large", resolution=16, source={"path": tmp_path / "small"})
    ) == [101, 102]
    write(tmp_path / "small", {"1x2.png": flat(0, (16, 17))})
    with pytest.raises(PosthocError, match=r"names are like 1x2\.png \(data\.source\.ending"):
        opened(tmp_path / "large", source={"path": tmp_path / "small"})


def test_one_folder_can_be_both_sides(tmp_path):
    write(tmp_path, {"a.png": png(pixels := speckled(8, 8, 3))})
    batch = everything(tmp_path, source={"path": tmp_path, "channels": 1})
    assert np.array_equal(batch["source"][0, 0], Image.fromarray(pixels).convert("L"))
    assert batch["image"].shape == (1, 3, 8, 8)


@pytest.mark.parametrize("read", [False, True])
def test_both_sides_are_cropped_and_flipped_alike(read, tmp_path):
    pixels = speckled(2, 4, 3)
    write(tmp_path, {"large/a.png": png(blocky(pixels)), "small/a.png": png(pixels)})
    source = {"path": tmp_path / "small"} if read else {"shrink": 4}
    data = opened(tmp_path / "large", resolution=8, flip=True, source=source)
    plain, batch = data.reference.load([0]), Stream(data).at(0, 16)
    if read:
        assert np.array_equal(plain["source"][0].permute(1, 2, 0), pixels[:, 1:3])
        assert torch.equal(batch["image"][..., ::4, ::4], batch["source"])
    unchanged = {key: (batch[key] == plain[key]).flatten(1).all(1).tolist() for key in plain}
    assert unchanged["image"] == unchanged["source"]
    assert set(unchanged["image"]) == {False, True}


def test_every_unmatched_and_missized_file_is_named_and_can_be_skipped(tmp_path, cli):
    large, source = two_folders(tmp_path, 9)
    small = source["path"]
    (small / "1.png").unlink()
    write(
        small, {"extra.png": flat(9, SMALL), "2.png": flat(9, (3, 3)), "3.png": flat(9, (2, 4)), "4.png": b""}
    )
    (small / "5.png").rename(small / "5.bmp")
    write(small, {"5.tif": flat(9, SMALL)})
    write(large, {"6.png": b""})
    expected = {
        f"{large}/1.png": f"has no source in {small}",
        f"{small}/extra.png": f"has no target in {large}",
        f"{small}/2.png": f"is 3x3, and its target {large}/2.png is 8x8, which calls for 2x2",
        f"{small}/3.png": f"is 4x2, and its target {large}/3.png is 8x8, which calls for 2x2",
        f"{small}/4.png": "is empty",
        f"{large}/5.png": f"has several sources, {small}/5.bmp and {small}/5.tif",
        f"{large}/6.png": "is empty",
    }
    refusal = cli(
        "train", "digits", f"data.path={large}", f"data.source.path={small}", "--out", tmp_path / "run"
    )
    refusal.refused(*(f"{path}: {reason}" for path, reason in expected.items()))
    assert not (tmp_path / "run").exists()
    report = json.loads(cli("data", "check", large, f"data.source.path={small}", "--json").ok().out)
    assert {problem["path"]: problem["reason"] for problem in report["problems"]} == expected
    assert (report["images"], report["source"]) == (3, {"channels": 3, "height": 2, "width": 2})
    assert {100, 107, 108, 7, 8} <= set(np.asarray(Image.open(report["sheet"])).ravel())
    with pytest.warns(PosthocWarning, match="skipping 7 unusable files"):
        batch = everything(large, source=source, skip_bad=True)
    assert (levels(batch), source_levels(batch)) == ([0, 7, 8], [100, 107, 108])


def test_a_pair_whose_source_turns_out_damaged_is_replaced_whole(tmp_path):
    large, source = two_folders(tmp_path)
    data = opened(large, source=source, skip_bad=True, memory=0)
    write(source["path"], {"2.png": b"damaged"})
    with pytest.warns(PosthocWarning, match="is damaged"):
        batch = data.reference.load(range(6))
    assert 2 not in levels(batch)
    assert source_levels(batch) == [100 + level for level in levels(batch)]


def test_sets_and_held_out_items_keep_their_sources(tmp_path):
    large, source = two_folders(tmp_path)
    other = write(tmp_path / "other", {f"{n}.png": n for n in range(50, 56)})
    sets = {"read": {"path": large, "source": source}, "shrunk": {"path": other}}
    config = DataConfig.parse({"sets": sets, "source": {"shrink": 4}, "holdout": 4})
    data = open_data(DataConfig.parse(config.model_dump(mode="json")))
    for part, count in ((data.reference, 8), (data.held_out, 4)):
        batch = part.load(range(len(part)))
        assert len(part) == count
        assert source_levels(batch) == [level + 100 * (level < 50) for level in levels(batch)]
    with pytest.raises(PosthocError, match="differ in source"):
        open_data(config.replace(source={"shrink": 2}))


def test_the_fingerprint_sees_the_sources_but_not_where_they_are(tmp_path):
    large, source = two_folders(tmp_path)
    kinds = (None, {"shrink": 2}, {"shrink": 4}, source)
    prints = [opened(large, source=one).fingerprint() for one in kinds]
    moved = {"path": source["path"].rename(tmp_path / "moved")}
    assert opened(large, source=moved).fingerprint() == prints[-1]
    write(moved["path"], {"0.png": flat(9, SMALL)})
    assert len({*prints, opened(large, source=moved).fingerprint()}) == 5
    assert "source" not in DataConfig(path="digits").model_dump()


def two_size_pack(root, lengths=(9, 12)):
    """As LongVideoGAN stores it. The small size has its clips in the other partitions."""
    for factor in (1, 4):
        (folder := root / f"{2 * factor:04d}x{3 * factor:04d}").mkdir(parents=True)
        for clip, length in enumerate(lengths):
            frames = {
                f"{n}.png": png(blocky(speckled(2, 3, 3, seed=99 * clip + n), factor)) for n in range(length)
            }
            index = {"frame_paths.json": json.dumps({f"clip.{clip}": list(frames)})}
            members = {f"clip.{clip}/{name}": content for name, content in frames.items()}
            zipped(folder / f"{clip if factor == 1 else 9 - clip}.zip", index | members, zipfile.ZIP_STORED)
    return root


def test_clips_give_the_same_frames_of_both_sizes(tmp_path):
    pack, window = two_size_pack(tmp_path), {"resolution": "8x12", "frames": 3, "frame_spacing": [1, 3]}
    batch = Stream(opened(pack, source={"path": pack, "shrink": 4}, flip=True, **window)).at(0, 12)
    assert batch["source"].shape == (12, 3, 3, 2, 3)
    assert torch.equal(batch["image"][..., ::4, ::4], batch["source"])
    assert len(batch["source"].unique(dim=0)) > 6
    batch = opened(pack, source={"shrink": 4}, **window).reference.load([0, 1], Noise.of([0, 1]))
    frame = Image.fromarray(batch["image"][1, :, 2].permute(1, 2, 0).numpy())
    assert np.array_equal(
        batch["source"][1, :, 2].permute(1, 2, 0), frame.resize((3, 2), Image.Resampling.LANCZOS)
    )


def test_videos_of_another_length_are_named(tmp_path):
    pytest.importorskip("av")
    for name, frames, side in (("large/a.mp4", 5, 32), ("small/a.mkv", 4, 16), ("b.mkv", 5, 16)):
        write_video(tmp_path / name, speckled(frames, side, side, 3))
    with pytest.raises(PosthocError, match=r"a\.mkv: has 4 frames, and its target .*a\.mp4 has 5"):
        opened(tmp_path / "large", source={"path": tmp_path / "small"}, frames=2)
    data = opened(tmp_path / "large/a.mp4", source={"path": tmp_path / "b.mkv"})
    assert data.reference.load([0])["source"].shape == (1, 3, 5, 16, 16)
    with pytest.raises(PosthocError, match=r"holds images and its source .* holds clips"):
        opened(write(tmp_path / "stills", {"a.png": 1}), source={"path": tmp_path / "small"})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({}, "give shrink"),
        ({"shrink": 3}, "sides divisible by 3, and the data is 8x8"),
        ({"resolution": 9}, "the data is only 8x8"),
        ({"shrink": 2, "resolution": 4}, "Set one of them to null"),
        ({"shrink": 2, "channels": 1}, "read from a path"),
        ({"shrink": 2, "path": "small"}, "shrink is 2, but .* 4 times as high"),
        ({"resolution": "2x6", "path": "small"}, "another part of the picture"),
    ],
)
def test_sources_that_cannot_be_made_are_refused(source, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PosthocError, match=message):
        opened(two_folders(tmp_path)[0], source=source)


def test_pairs_are_not_packed(tmp_path, cli):
    large, source = two_folders(tmp_path)
    out = tmp_path / "out.zip"
    cli("data", "pack", large, f"data.source.path={source['path']}", "--out", out).refused("would be lost")
    assert not out.exists()


@pytest.mark.parametrize("ending", ["", "_labelIds", "_gtFine_labelIds"])
def test_both_sides_may_have_an_ending(tmp_path, ending):
    for n in (1, 2, 3):
        write(
            tmp_path,
            {f"photos/ulm/ulm_{n}_19_leftImg8bit.png": n, f"maps/ulm/ulm_{n}_19_gtFine_labelIds.png": 10 * n},
        )
        if ending:
            write(tmp_path, {f"maps/ulm/ulm_{n}_19_gtFine_color.png": 0})
    batch = everything(tmp_path / "photos", source={"path": str(tmp_path / "maps"), "ending": ending})
    assert batch["source"].flatten(1)[:, 0].tolist() == [10, 20, 30]

import io
import json
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from datafiles import everything, opened, speckled, write, write_video
from PIL import Image

from posthoc.data.config import DataConfig
from posthoc.data.pack_clips import pack_clips

pytest.importorskip("av")
SIZES = ["--resolution", "16x32", "--resolution", "4x8"]


def files_in(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }


@pytest.fixture
def videos(tmp_path):
    slope = np.arange(64, dtype=np.uint8)[:, None] * np.uint8([1, 0, 2]) + np.zeros((32, 1, 3), np.uint8)
    for number, name in enumerate(["walk/a", "walk/b", "café/c"]):
        frames = [slope + np.uint8([10 * t, 80 * number, 0]) for t in range(9 + number)]
        write_video(tmp_path / f"videos/{name}.mp4", np.stack(frames), rate=30)
        write(tmp_path / "videos", {f"{name}.txt": f"über {name}"})
    return tmp_path / "videos"


def test_two_sizes_in_longvideogans_layout_read_back_as_the_videos(cli, videos, tmp_path):
    for name, workers in (("a", 2), ("b", 0)):
        arguments = ["--out", tmp_path / name, "--workers", workers, "data.frame_spacing=2"]
        cli("data", "pack", videos, *SIZES, *arguments).ok()
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")
    assert sorted(files_in(tmp_path / "a")) == [f"{s}/partition_0000.zip" for s in ("0004x0008", "0016x0032")]
    with zipfile.ZipFile(tmp_path / "a/0004x0008/partition_0000.zip") as archive:
        assert {member.compress_type for member in archive.infolist()} == {zipfile.ZIP_STORED}
        index = json.loads(archive.read("frame_paths.json"))
        assert list(map(len, index.values())) == [6, 5, 5]
        frame = Image.open(io.BytesIO(archive.read(f"000002/{index['000002'][-1]}")))
        assert (frame.format, frame.size) == ("JPEG", (8, 4))
    for size in ("16x32", "4x8"):
        packed = everything(tmp_path / "a", resolution=size)
        direct = everything(videos, resolution=size, frames=5, frame_spacing=2)
        assert (packed["image"].int() - direct["image"]).abs().max() <= 6
        assert packed["caption"] == direct["caption"] and torch.equal(packed["label"], direct["label"])
    pairs = everything(tmp_path / "a/0016x0032", source={"path": tmp_path / "a/0004x0008"})
    assert pairs["image"].shape[3:] == (16, 32) and torch.equal(pairs["source"], packed["image"])
    assert pairs["caption"] == direct["caption"]
    spec = opened(tmp_path / "a").spec
    assert (spec.classes, spec.fps) == (("café", "walk"), 15)
    assert "fps 15" in cli("data", "check", tmp_path / "a").ok().out
    assert opened(tmp_path / "a", frame_spacing=3, labels=False).spec.fps == 5


def test_labels_stay_with_their_clips_over_many_partitions(tmp_path):
    write(tmp_path / "in", {f"{n % 2}/{n:02d}/{t}.png": 20 * n for n in range(12) for t in range(2)})
    pack_clips([DataConfig(path=tmp_path / "in", frames=2, fps=12)], tmp_path / "out", partition_frames=2)
    assert len(files_in(tmp_path / "out")) == 12
    batch = everything(tmp_path / "out")
    numbers = (batch["image"].flatten(1)[:, 0] / 20).round().long()
    assert sorted(numbers.tolist()) == list(range(12)) and torch.equal(numbers % 2, batch["label"])
    assert opened(tmp_path / "out").spec.fps == 12


def test_only_a_pack_is_replaced_and_a_failure_leaves_it(cli, videos, tmp_path):
    out = tmp_path / "out"
    cli("data", "pack", videos, *SIZES, "--out", out).ok()
    assert "Replaced" in cli("data", "pack", videos, "--resolution", 8, "--out", out).ok().err
    assert list(earlier := files_in(out)) == ["0008x0008/partition_0000.zip"]

    noise = io.BytesIO()
    Image.fromarray(speckled(32, 64, 3)).save(noise, "JPEG")
    # Its end marker is whole, so that only decoding finds the damage.
    broken = noise.getvalue().replace(b"\xff\xc4", b"\xff\xfe", 1).replace(b"\xff\xdb", b"\xff\xfe")
    frames = write(tmp_path / "frames", {"a/0.jpg": noise.getvalue(), "b/0.jpg": broken})
    cli("data", "pack", frames, "--frames", 1, "--out", out).refused("--skip-bad")
    assert files_in(out) == earlier and not list(tmp_path.glob(".*/**/*.zip"))
    assert "1 clips" in cli("data", "pack", frames, "--frames", 1, "--out", out, "--skip-bad").ok().out

    (out / "0004x0008").mkdir()
    zipfile.ZipFile(out / "0004x0008/partition_0000.zip", "w").close()
    theirs = files_in(out)
    cli("data", "pack", videos, "--out", out).refused("holds other files")
    assert files_in(out) == theirs


def test_what_cannot_be_packed_is_refused(cli, videos, tmp_path):
    pack, out = ["data", "pack", videos], ["--out", tmp_path / "out"]
    cli(*pack, *out, "--resolution", 16, "--resolution", "4x8").refused("differ in shape")
    cli(*pack, *out, "data.frame_spacing=[1,2]").refused("one number")
    cli(*pack, *out, "--channels", 4).refused("transparency")
    cli(*pack, "--out", videos / "packed").refused("lies inside")
    cli(*pack, "--out", tmp_path / "out.zip", "--frames", 2).refused("folder")
    cli("data", "pack", write(tmp_path / "images", {"a.png": 0}), *out).refused(".zip", "--frames")
    assert not list(tmp_path.glob("out*"))


def test_a_long_video_is_never_whole_in_memory(tmp_path):
    frames = np.zeros((200, 64, 128, 3), np.uint8)
    config = DataConfig(path=write_video(tmp_path / "a.mp4", frames, preset="ultrafast"), workers=1)
    pack_clips([config.replace(frame_spacing=100)], tmp_path / "warm")
    tracemalloc.start()
    pack_clips([config], tmp_path / "out")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 4 and opened(tmp_path / "out", frames=200).spec.width == 128

import json
import shutil
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import torch
from datafiles import everything, flat, opened, speckled, write, write_video

from posthoc.data.stream import Stream
from posthoc.errors import PosthocError, PosthocWarning

pytest.importorskip("av")


def ramp(count):
    """Frame t has the level 8 t."""
    return np.arange(0, 8 * count, 8, dtype=np.uint8).reshape(-1, 1, 1, 1) + np.zeros((16, 16, 3), np.uint8)


def frame_numbers(batch):
    return (batch["image"].float().mean((1, 3, 4)) / 8).round().long()


def test_windows_have_every_start_and_spacing_that_fits(tmp_path):
    write(tmp_path, {f"walk/f{t}.png": 8 * t for t in range(12)})
    numbers = frame_numbers(Stream(opened(tmp_path, frames=4, frame_spacing=[2, 5])).at(0, 300))
    fitting = {
        tuple(range(start, start + 4 * step, step)) for step in (2, 3) for start in range(12 - 3 * step)
    }
    assert set(map(tuple, numbers.tolist())) == fitting
    assert frame_numbers(everything(tmp_path, frames=4)).tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.mpg", "mpeg2video")],
)
def test_seeking_gives_the_frames_that_decoding_it_all_gives(tmp_path, name, codec):
    write_video(
        tmp_path / name, ramp(30), codec, g="8", bf="2", **({} if codec == "libx264" else {"qmax": "2"})
    )
    options = {"frames": 4, "frame_spacing": [1, 3], "flip": True}
    kept, sought = (Stream(opened(tmp_path, memory=memory, **options)).at(0, 16) for memory in ("1M", 0))
    assert torch.equal(kept["image"], sought["image"]) and kept["image"].shape == (16, 3, 4, 16, 16)
    assert set(frame_numbers(kept).diff().flatten().tolist()) == {1, 2, 3}


def test_small_clips_are_decoded_once(tmp_path):
    write_video(tmp_path / "run/a.mp4", ramp(20))
    write_video(tmp_path / "walk/a.mp4", ramp(20))
    data = opened(write(tmp_path, {"run/a.txt": "fast", "walk/a.txt": "slow"}))
    assert (data.spec.frames, data.spec.classes) == (16, ("run", "walk"))
    assert data.reference.load([1, 0])["caption"] == ["slow", "fast"]
    shutil.rmtree(tmp_path)
    assert len(frame_numbers(Stream(data).at(0, 50))[:, 0].unique()) == 5


def test_a_rotated_video_is_upright(tmp_path):
    frames = np.zeros((2, 16, 32, 3), np.uint8)
    frames[:, :, 16:] = 255
    # A display rotation counts anticlockwise, so the right half comes out on top.
    clip = everything(write_video(tmp_path / "a.mp4", frames, rotation=90))["image"]
    assert clip.shape[-2:] == (32, 16) and clip[..., :14, :].min() > 240 and clip[..., 18:, :].max() < 15


def test_pixels_that_are_not_square_are_made_so(tmp_path):
    frames = np.zeros((2, 64, 128, 3), np.uint8)
    frames[:, 16:48, 32:96] = 255
    write_video(tmp_path / "a.mp4", frames, tags={"sample_aspect_ratio": Fraction(1, 2)})
    bright = everything(tmp_path)["image"][0, 0, 0] > 128
    assert bright.shape == (64, 64) and bright[16:48, 16:48].all() and bright.sum() == 32 * 32


def test_hdr_video_gets_a_note(tmp_path):
    write_video(tmp_path / "a.mp4", ramp(2), tags={"color_trc": 16})
    with pytest.warns(PosthocWarning, match=r"a\.mp4, are HDR"):
        opened(tmp_path)


def test_unreadable_and_short_clips_are_named_and_the_rest_stay_aligned(tmp_path):
    noise = speckled(30, 16, 16, 3)
    for path in (
        write_video(tmp_path / "cut.mp4", noise),
        write_video(tmp_path / "cut.mkv", noise),
        write_video(tmp_path / "cut-faststart.mp4", noise, container_options={"movflags": "faststart"}),
    ):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    write_video(tmp_path / "short.mp4", ramp(3))
    write_video(tmp_path / "whole.mp4", ramp(9))
    playlist = "ffconcat version 1.0\nfile whole.mp4\n"
    write(tmp_path, {"empty.mp4": b"", "list.mp4": playlist, "short.txt": "short", "whole.txt": "whole"})
    with pytest.raises(
        PosthocError,
        match=r"(?s)6 unusable.*faststart.*cut.mkv.*cut.mp4.*empty.*list.*short.mp4: is too short",
    ):
        opened(tmp_path, frames=4)
    with pytest.warns(PosthocWarning, match="skipping 6"):
        assert everything(tmp_path, frames=4, skip_bad=True)["caption"] == ["whole"]


def test_a_bad_frame_is_named(tmp_path):
    with pytest.raises(PosthocError, match=r"walk: has a frame, 1.png, that is empty"):
        opened(write(tmp_path, {"walk/0.png": 0, "walk/1.png": b""}), frames=2)


def test_longvideogan_frame_zips(tmp_path):
    for height, width in ((4, 8), (8, 16)):
        (folder := tmp_path / f"{height:04d}x{width:04d}").mkdir()
        for part in (0, 1):
            with zipfile.ZipFile(folder / f"partition_{part}.zip", "w") as archive:
                archive.writestr("frame_paths.json", json.dumps({"ride/one": ["c.png", "a.png", "b.png"]}))
                for t, name in enumerate("cab"):
                    archive.writestr(f"ride/one/{name}.png", flat(8 * (t + 10 * part), (width, height)))
    batch = everything(tmp_path, frames=3)
    assert batch["image"].shape == (2, 3, 3, 4, 8) and frame_numbers(batch).tolist() == [
        [0, 1, 2],
        [10, 11, 12],
    ]
    larger = opened(tmp_path, frames=3, resolution="8x16").fingerprint()
    assert larger == opened(tmp_path / "0008x0016", frames=3).fingerprint()


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.mp4", "libx264", Fraction(30000, 1001)),
        ("a.mkv", "libx264", Fraction(24000, 1001)),
        ("a.avi", "mpeg4", 12),
        ("a.mpg", "mpeg2video", 50),
    ],
)
def test_the_frame_rate_is_the_files_own_over_the_spacing(tmp_path, name, codec, rate):
    write_video(tmp_path / name, ramp(9), codec, rate=rate)
    assert opened(tmp_path).spec.fps == pytest.approx(rate, rel=1e-5)
    for spacing in (2, [1, 3]):
        assert opened(tmp_path, frame_spacing=spacing).spec.fps == pytest.approx(rate / 2, rel=1e-5)


def test_mixed_rates_give_their_median_and_no_rate_is_in_a_fingerprint(tmp_path):
    for name, rate in {"a/0": 60, "a/1": 24, "b/0": 30}.items():
        write_video(tmp_path / f"{name}.mp4", ramp(4), rate=rate)
    sets = {name: {"path": tmp_path / name} for name in "ab"}
    with pytest.warns(PosthocWarning, match="24 to 60 frames a second.*median, 30"):
        mixed = opened(None, sets=sets)
    stated = opened(None, sets=sets, fps=12)
    assert (mixed.spec.fps, stated.spec.fps) == (30, 12) and mixed.fingerprint() == stated.fingerprint()


def test_folders_of_frames_have_a_rate_only_if_it_is_given(tmp_path):
    write(tmp_path, {f"walk/{t}.png": t for t in range(4)})
    assert "fps" not in opened(tmp_path, frames=2).spec.model_dump()
    assert opened(tmp_path, frames=2, frame_spacing=3, fps=60).spec.fps == 20
    with pytest.raises(PosthocError, match="fps is for clips"):
        opened(tmp_path, fps=60)

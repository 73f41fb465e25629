import json
import shutil
import subprocess
import weakref

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from ranks import run_ranks

from posthoc import PosthocError, media


def ramp(start, stop, clips=2, shape=(16, 16), channels=3):
    """Frame t has the level 8 t."""
    levels = (8 * torch.arange(start, stop)).byte()
    return levels.view(1, 1, -1, 1, 1).expand(clips, channels, -1, *shape).contiguous()


def decode(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_segments_follow_each_other(tmp_path, name):
    media.save_video_grid((ramp(t, t + 7) for t in (0, 7, 14)), tmp_path / name, fps=25)
    frames = decode(tmp_path / name)
    assert frames.shape == (21, 16, 32, 3)
    assert np.abs(frames.mean((1, 2, 3)) - 8 * np.arange(21)).max() < 3


@pytest.mark.skipif(not shutil.which("ffprobe"), reason="ffprobe is not installed")
def test_ffprobe_reads_the_count_and_rate(tmp_path):
    media.save_video_grid(ramp(0, 30), tmp_path / "clip.mp4", fps=30000 / 1001)
    command = [
        "ffprobe",
        "-v",
        "error",
        "-count_frames",
        "-show_streams",
        "-of",
        "json",
        tmp_path / "clip.mp4",
    ]
    (stream,) = json.loads(subprocess.check_output(command))["streams"]
    found = [stream[key] for key in ("codec_name", "pix_fmt", "nb_read_frames", "avg_frame_rate")]
    assert found == ["h264", "yuv420p", "30", "30000/1001"]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_odd_edges_are_padded_not_enlarged(tmp_path, channels):
    media.save_video_grid(torch.full((1, channels, 3, 15, 21), 255, dtype=torch.uint8), tmp_path / "odd.mp4")
    frames = decode(tmp_path / "odd.mp4")
    assert frames.shape == (3, 16, 22, 3)
    assert frames[:, :15, :21].min() > 230
    assert max(frames[:, 15].max(), frames[:, :, 21].max()) < 25


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_colours_survive(tmp_path, name):
    colours = torch.tensor([[200, 30, 30], [30, 200, 30], [30, 30, 200]], dtype=torch.uint8)
    media.save_video_grid(colours.T.reshape(1, 3, 3, 1, 1).expand(1, 3, 3, 16, 16), tmp_path / name)
    assert np.abs(decode(tmp_path / name)[:, 8, 8].astype(int) - colours.numpy()).max() <= 4


def test_a_gif_keeps_equal_frames_and_its_mean_rate(tmp_path):
    media.save_video_grid(torch.zeros(1, 1, 30, 4, 4), tmp_path / "still.gif", fps=30)
    with Image.open(tmp_path / "still.gif") as gif:
        delays = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert (len(delays), sum(delays)) == (30, 1000)


def test_written_segments_are_let_go(tmp_path):
    alive = weakref.WeakValueDictionary()

    def segments():
        for number in range(6):
            assert len(alive) <= 1
            alive[number] = segment = ramp(0, 2)
            yield segment

    media.save_video_grid(segments(), tmp_path / "clip.mp4", max_samples=1)
    assert decode(tmp_path / "clip.mp4").shape == (12, 16, 16, 3)


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, FileNotFoundError])
def test_an_error_midway_keeps_the_old_file_and_stays_the_callers_error(tmp_path, name, failure):
    def segments():
        yield ramp(0, 30)
        raise failure

    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(failure):
        media.save_video_grid(segments(), tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("clips", "name", "fps", "phrase"),
    [
        ([], "a.mp4", 30, "no frames"),
        ([ramp(0, 2), ramp(0, 2, clips=3)], "a.mp4", 30, "at frame 2"),
        (ramp(0, 2)[0], "a.gif", 30, "N, C, T, H, W"),
        (ramp(0, 2), "a.avi", 30, "video format"),
        (ramp(0, 2), "a.mp4", 0, "frame rate"),
        (ramp(0, 2), "a.gif", 60, "up to 50"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tmp_path, clips, name, fps, phrase):
    with pytest.raises(PosthocError, match=phrase):
        media.save_video_grid(clips, tmp_path / name, fps)
    assert not list(tmp_path.iterdir())


GATHERING = """
import sys, torch
from posthoc import PosthocError, distributed, media

distributed.start("cpu")
rank, folder = distributed.rank(), sys.argv[1]
own = torch.full((2 - rank, 1, 3, 16, 16), 100 * (rank + 1), dtype=torch.uint8)
media.save_image_grid(own[:, :, 0], f"{folder}/grid.png", rows=1, gather=True)
media.save_video_grid((own for _ in range(2)), f"{folder}/grid.mp4", rows=1, gather=True)
try:
    media.save_video_grid(own, f"{folder}/grid.png/impossible.mp4", gather=True)
except PosthocError:
    distributed.stop()
else:
    sys.exit("rank 0 could not write, and this rank was not told")
"""


def test_ranks_are_gathered_in_order_and_fail_together(tmp_path):
    run_ranks(2, "-c", GATHERING, tmp_path)
    assert np.array(Image.open(tmp_path / "grid.png"))[8, 8::16].tolist() == [100, 100, 200]
    assert np.abs(decode(tmp_path / "grid.mp4")[:, 8, 8::16, 0] - np.array([[100, 100, 200]] * 6)).max() <= 2

"""Peak memory of writing 1,000 and 10,000 frames of a video grid, each in a process of its own.

    python -m benchmarks.speed.video_memory [MODEL]

With a video MODEL, `posthoc sample` draws the clips. Without one, they are waves.
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

CLIPS, EDGE, SEGMENT = 4, 64, 50


def sample(frames, path, model):
    from posthoc.cli import app

    app(["sample", model, "--seeds", f"1-{CLIPS}", "--frames", frames, "--grid", path], standalone_mode=False)


def write(frames, path):
    import torch

    from posthoc import media

    def segments():
        across = torch.arange(EDGE).view(1, 1, 1, 1, -1) + torch.arange(EDGE).view(-1, 1)
        phase = torch.arange(CLIPS * 3).view(CLIPS, 3, 1, 1, 1)
        for start in range(0, int(frames), SEGMENT):
            yield torch.sin(0.1 * (across + torch.arange(start, start + SEGMENT).view(-1, 1, 1)) + phase)

    media.save_video_grid(segments(), path, fps=25)


def print_peak(frames, path, model=None):
    if model:
        sample(frames, path, model)
    else:
        write(frames, path)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def probe(path):
    entries = ["-show_entries", "stream=nb_read_frames,avg_frame_rate", "-of", "csv=p=0"]
    return subprocess.check_output(
        ["ffprobe", "-v", "error", "-count_frames", *entries, path], text=True
    ).strip()


def main(*model):
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("mp4", "gif"):
            peaks = []
            for frames in (1000, 10_000):
                path = Path(folder) / f"{frames}.{suffix}"
                output = subprocess.check_output(
                    [sys.executable, "-m", __spec__.name, str(frames), path, *model]
                )
                peaks.append(float(output.split()[-1]))
                print(f"{path.name:10} peak {peaks[-1]:.0f} MB; ffprobe: {probe(path)}")
            print(f"{suffix}: {peaks[1] / peaks[0]:.3f} times the memory")


if __name__ == "__main__":
    if len(sys.argv) <= 2:
        main(*sys.argv[1:])
    else:
        print_peak(*sys.argv[1:])

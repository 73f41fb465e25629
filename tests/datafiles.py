"""Small images, clips and data sets that tests build."""

import io
import math
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def flat(level, size=(8, 8)):
    """A PNG of one grey level, by which a test knows it again."""
    return encoded(Image.new("RGB", size, (level,) * 3))


def speckled(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def write(folder, files):
    """Numbers become flat PNGs, and text becomes UTF-8."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(as_bytes(content))
    return folder


def zipped(path, files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, as_bytes(content))
    return path


def tarred(path, files, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(as_bytes(content))
            archive.addfile(member, io.BytesIO(as_bytes(content)))
    return path


def as_bytes(content):
    return (
        flat(content)
        if isinstance(content, int)
        else content.encode()
        if isinstance(content, str)
        else content
    )


def opened(path, **options):
    return open_data(DataConfig.parse({"path": path, "workers": 0, **options}))


def everything(path, **options):
    dataset = opened(path, **options).reference
    return dataset.load(range(len(dataset)))


def levels(batch):
    return batch["image"].flatten(1)[:, 0].tolist()


def write_video(
    path, frames, codec="libx264", rotation=0, container_options=None, tags=(), rate=10, **options
):
    """`frames` is uint8 (T, H, W, 3)."""
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv420p"
        for name, value in dict(tags).items():
            setattr(stream.codec_context, name, value)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    if rotation:
        _turn(path, math.radians(rotation))
    return path


def _turn(path, angle):
    """Writes an anticlockwise turn into an MP4's track header, which older versions of PyAV cannot do."""
    data = bytearray(path.read_bytes())
    cos, sin = round(math.cos(angle) * 2**16), round(math.sin(angle) * 2**16)
    # The matrix starts 44 bytes after the box's name, in 16.16 fixed point (ISO 14496-12, 8.3.2).
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, cos, -sin, 0, sin, cos)
    path.write_bytes(data)

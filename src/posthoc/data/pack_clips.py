"""Write whole videos in LongVideoGAN's layout: ROOT/HHHHxWWWW/partition_NNNN.zip, at one size or more."""

import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from posthoc import progress
from posthoc.data.config import DataConfig
from posthoc.data.files.decoding import Preparation, Trait, from_channels_first
from posthoc.data.files.stores import Unusable
from posthoc.data.pack import add_member
from posthoc.data.parallel import in_order
from posthoc.data.readers.frame_zips import (
    CLIPS_FORMAT,
    CLIPS_VERSION,
    INDEX,
    RECORD,
    ClipRecord,
    PackedClip,
)
from posthoc.data.readers.locate import list_path
from posthoc.data.sets.clips import frames_of, prepared
from posthoc.data.sets.inventory import Inventory, choose_shape, take_inventory
from posthoc.data.sets.rates import stated_rates
from posthoc.data.sources import settle_problems
from posthoc.errors import PosthocError, warn
from posthoc.storage.replacing import check_output, replacing
from posthoc.storage.text import check_format

PARTITION_FRAMES = 50_000
"""An archive ends with the clip that brings it to so many frames."""
_PARTITIONS = "[0-9][0-9][0-9][0-9]x[0-9][0-9][0-9][0-9]/partition_*.zip"
# Colour is kept at full size, since small frames have none to spare.
_JPEG = {"quality": 95, "subsampling": "4:4:4"}


@dataclass(frozen=True)
class _Clip:
    name: str
    place: int
    """In the listing."""
    numbers: range
    anamorphic: bool
    about: PackedClip

    @property
    def files(self) -> list[str]:
        return [f"{number:06d}.jpg" for number in range(len(self.numbers))]


def is_clip_pack(root: Path) -> bool:
    partitions = list(root.glob(_PARTITIONS))
    for path in partitions:
        with zipfile.ZipFile(path) as archive:
            check_format(json.loads(archive.read(RECORD)), CLIPS_FORMAT, CLIPS_VERSION, path)
    return bool(partitions)


def pack_clips(
    sizes: Sequence[DataConfig], out: Path, partition_frames: int = PARTITION_FRAMES
) -> tuple[int, list[Path]]:
    """`sizes` differ only in their resolution. Returns the number of clips, and the folder of each size."""
    config = sizes[0]
    options = config.named_sets()["main"]
    if options.frame_spacing[0] != options.frame_spacing[1]:
        raise PosthocError("a pack keeps every n-th frame, so data.frame_spacing is one number here.")
    if config.channels == 4 or any(step.is_random for step in options.transforms):
        raise PosthocError("JPEG frames have no transparency. Pack them on one colour, data.background.")
    if options.source:
        raise PosthocError("data.source is not packed. For pairs, give --resolution twice.")
    kind = list_path(options, config).kind
    if kind != "clips":
        raise PosthocError(
            f"--out is {out}, but for {kind} it should end in .zip. For folders of frames, give --frames."
        )
    check_output(out, is_clip_pack, inputs=[config.path])
    # Only decoding finds all damage, and what is half written cannot be skipped.
    inventory = take_inventory(options, config.replace(frames=config.frames or 1), thorough=options.skip_bad)
    for warning in settle_problems(inventory):
        warn(warning)
    for remark in inventory.notes():
        progress.message(f"note: {remark}")
    preparations = _preparations(inventory, sizes)
    folders = [f"{one.height:04d}x{one.width:04d}" for one in preparations]
    clips = _clips(inventory)
    with (
        replacing(out, is_clip_pack) as root,
        progress.bar("Packing frames", sum(len(clip.numbers) for clip in clips)) as bar,
    ):
        for number, members in enumerate(_partitions(clips, partition_frames)):
            paths = [root / folder / f"partition_{number:04d}.zip" for folder in folders]
            for _ in _write(inventory, members, preparations, paths, config.workers):
                bar.advance(1)
    return len(clips), [out / folder for folder in folders]


def _preparations(inventory: Inventory, sizes: Sequence[DataConfig]) -> list[Preparation]:
    options, found = inventory.options, {}
    for size in sizes:
        shape, note = choose_shape([inventory], size)
        if note:
            warn(note)
        found[shape.height, shape.width] = Preparation(
            shape.channels, shape.height, shape.width, options.fit, options.background, options.transforms
        )
    (height, width), *others = found
    for other in others:
        if height * other[1] != width * other[0] and options.fit != "stretch":
            raise PosthocError(
                f"{height}x{width} and {other[0]}x{other[1]} differ in shape, so they would show different "
                "parts of each frame. Give sizes such as 36x64 and 144x256."
            )
    return list(found.values())


def _clips(inventory: Inventory) -> list[_Clip]:
    options, facts, count = inventory.options, inventory.facts, len(inventory.usable)
    step, labels = options.frame_spacing[0], inventory.listing.labels if options.labels else None
    rates, captions = stated_rates(inventory) / step, inventory.captions() or [""] * count
    return [
        _Clip(
            f"{index:06d}",
            place,
            range(0, facts["depth"][index], step),
            bool(facts["traits"][index] & Trait.ANAMORPHIC),
            PackedClip(
                fps=float(rates[index]) or None,
                label=None if labels is None else labels[place].tolist(),
                caption=captions[index].encode(errors="replace").decode() or None,
            ),
        )
        for index, place in enumerate(inventory.usable.tolist())
    ]


def _partitions(clips: Sequence[_Clip], enough: int) -> Iterator[Sequence[_Clip]]:
    start = frames = 0
    for stop, clip in enumerate(clips, 1):
        frames += len(clip.numbers)
        if frames >= enough or stop == len(clips):
            yield clips[start:stop]
            start, frames = stop, 0


def _write(
    inventory: Inventory,
    clips: Sequence[_Clip],
    preparations: Sequence[Preparation],
    paths: Sequence[Path],
    workers: int | None,
) -> Iterator[None]:
    """One partition at every size, yielding after each frame. Videos are decoded once, in this thread."""
    listing = inventory.listing

    def damaged(clip: _Clip, error: Unusable) -> PosthocError:
        return PosthocError(f"{listing.where(listing.names[clip.place])} {error}. --skip-bad leaves it out.")

    def frames() -> Iterator[tuple[_Clip, str, bytes | Image.Image]]:
        for clip in clips:
            try:
                decoded = frames_of(listing, listing.names[clip.place], clip.numbers, clip.anamorphic)
                yield from ((clip, file, frame) for file, frame in zip(clip.files, decoded, strict=True))
            except Unusable as error:
                raise damaged(clip, error) from None

    def encode(job: tuple[_Clip, str, bytes | Image.Image]) -> tuple[str, list[bytes]]:
        clip, file, frame = job
        try:
            return f"{clip.name}/{file}", [_jpeg(frame, preparation) for preparation in preparations]
        except Unusable as error:
            raise damaged(clip, error) from None

    record = ClipRecord(classes=inventory.classes, clips={clip.name: clip.about for clip in clips})
    documents = {
        INDEX: {clip.name: clip.files for clip in clips},
        RECORD: record.model_dump(exclude_none=True),
    }
    with ExitStack() as stack:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        archives = [stack.enter_context(zipfile.ZipFile(path, "w")) for path in paths]
        for name, contents in in_order(encode, frames(), workers):
            for archive, content in zip(archives, contents, strict=True):
                add_member(archive, name, content)
            yield
        for archive in archives:
            for name, document in documents.items():
                add_member(archive, name, json.dumps(document).encode())


def _jpeg(frame: bytes | Image.Image, preparation: Preparation) -> bytes:
    file = io.BytesIO()
    from_channels_first(prepared(frame, preparation)).save(file, "JPEG", **_JPEG)
    return file.getvalue()

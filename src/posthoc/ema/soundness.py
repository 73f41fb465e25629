"""Whether a snapshot can be relied on: all its bytes can be read, match its checksum, and are numbers."""

import re
import zlib
from collections.abc import Collection, Sequence

import numpy as np

from posthoc.ema.snapshots import Snapshot
from posthoc.ema.summing import floats
from posthoc.ema.summing.blocks import SnapshotReader
from posthoc.weights.layout import Files, NotFiniteTensor

# The magnitudes from which float8's bits are not finite.
_FLOAT8_LIMITS = {"float8_e4m3fn": 0x7F, "float8_e5m2": 0x7C}
_TRAINED = re.compile(r"(^|[._:])weight$")


def _infinities(reader: SnapshotReader, name: str) -> list[tuple[int, int]]:
    """For each part of a tensor that has values which are not finite, a hash of their places and bits."""
    dtype, found = reader.snapshots[0].entries[name].dtype, []
    for number, bits in enumerate(reader.parts(0, name)):
        if dtype not in _FLOAT8_LIMITS and floats.all_finite(bits, dtype):
            continue
        if dtype in _FLOAT8_LIMITS:
            finite = bits & 0x7F < _FLOAT8_LIMITS[dtype]
        else:
            finite = np.isfinite(floats.decode(bits, dtype))
        if not finite.all():
            found.append((number, zlib.crc32(np.where(finite, 0, bits).tobytes())))
    return found


def check_constants(snapshot: Snapshot, names: Collection[str], run: Sequence[Snapshot]) -> None:
    """Refuse these tensors' infs and NaNs, unless they are constants of the model, as in a mask.

    Those lie in the same place from the `run`'s start, and are neither weights nor most of the model.
    """
    sizes = {name: entry.numel for name, entry in snapshot.entries.items()}
    with Files() as files:
        reader, first = SnapshotReader([snapshot], files), SnapshotReader([run[0]], files)
        for name in sorted(names):
            dtype = snapshot.entries[name].dtype
            is_new = dtype == run[0].entries[name].dtype and _infinities(reader, name) != _infinities(
                first, name
            )
            if is_new or _TRAINED.search(name):
                raise NotFiniteTensor.named(snapshot.path, name)
        with_nan = [name for name in sorted(names) if snapshot.is_averaged(name) and _has_nan(reader, name)]
    if sum(sizes[name] for name in with_nan) > sum(sizes.values()) / 2:
        raise NotFiniteTensor.named(snapshot.path, with_nan[0])


def _has_nan(reader: SnapshotReader, name: str) -> bool:
    dtype = reader.snapshots[0].entries[name].dtype
    return any(np.isnan(floats.decode(bits, dtype)).any() for bits in reader.parts(0, name))


def check_sound(snapshot: Snapshot, run: Sequence[Snapshot]) -> None:
    """Read all of a snapshot, and refuse it if it is damaged or had diverged."""
    with Files() as files:
        reader = SnapshotReader([snapshot], files)
        not_finite = [name for name in snapshot.entries if _infinities(reader, name)]
        reader.tally.check([snapshot])
    check_constants(snapshot, not_finite, run)

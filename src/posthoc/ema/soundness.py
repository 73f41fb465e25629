"""Whether a snapshot can be relied on: all its bytes can be read, match its checksum, and are numbers."""

import zlib
from collections.abc import Sequence

import numpy as np

from posthoc.ema.snapshots import Snapshot
from posthoc.ema.summing import floats
from posthoc.ema.summing.blocks import Reader
from posthoc.weights.layout import Files, NotFiniteTensor

# The magnitudes from which float8's bits are not finite.
_FLOAT8_LIMITS = {"float8_e4m3fn": 0x7F, "float8_e5m2": 0x7C}


def _infinities(reader: Reader, name: str) -> list[tuple[int, int]]:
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


def check_sound(snapshot: Snapshot, run: Sequence[Snapshot]) -> None:
    """An inf or NaN is damage, unless the whole `run` has it in the same place, as with a mask."""
    with Files() as files:
        reader = Reader([snapshot], files)
        infinities = {name: _infinities(reader, name) for name in snapshot.entries}
        reader.tally.check([snapshot])
        for name, found in infinities.items():
            if found and any(_infinities(Reader([other], files), name) != found for other in run):
                raise NotFiniteTensor.named(snapshot.path, name)

"""A snapshot's checksum: the sum of its chunks' hashes, so any reader can check it in any order."""

from xxhash import xxh3_64_intdigest

CHUNK = 2**16  # elements; part of the snapshot format


def tensor_hash(name: str, data: memoryview, item_size: int, start: int = 0) -> int:
    """The share of the checksum that a tensor has, or its whole chunks from element `start`."""
    seed, step, total = xxh3_64_intdigest(name.encode(errors="replace")) + start, CHUNK * item_size, 0
    for at in range(0, len(data), step):
        total += xxh3_64_intdigest(data[at : at + step], (seed + at // item_size) % 2**64)
    return total


def as_text(total: int) -> str:
    return f"{total % 2**64:016x}"

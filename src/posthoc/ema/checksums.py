"""A snapshot's checksum: the sum of its chunks' hashes, so any reader can check it in any order."""

import xxhash

CHUNK = 2**16  # elements; part of the snapshot format


def chunk_hash(name_hash: int, start: int, data: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data, (name_hash + start) % 2**64)


def name_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="replace"))


def tensor_hash(name: str, data: memoryview, item_size: int, start: int = 0) -> int:
    """The share of the checksum that a tensor has, or its whole chunks from element `start`."""
    seed, step = name_hash(name), CHUNK * item_size
    return sum(
        chunk_hash(seed, start + at // item_size, data[at : at + step]) for at in range(0, len(data), step)
    )


def as_text(total: int) -> str:
    return f"{total % 2**64:016x}"

"""One run's pickles differ only in their tensors' values. Comparing the rest is quicker than parsing it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from posthoc.weights.layout import Entry, TensorFile, reading

# Torch names each storage by its address in memory, in two places. Our reader never looks at either.
_ADDRESS = re.compile(rb"(Storage\nq\x01X.\0\0\0|\x80\x02\]q\0X.\0\0\0)\d+(?=q)", re.DOTALL)
_MAX_STRUCTURE = 2**24  # bytes; more means that large tensors lie outside the network


def _structure(path: Path, gaps: list[tuple[int, int]]) -> list[bytes]:
    parts = []
    with reading(path), path.open("rb", buffering=0) as file:
        for start, end in gaps:
            file.seek(start)
            parts.append(file.read(end - start))
    return _ADDRESS.split(b"".join(parts))


@dataclass(frozen=True)
class Template:
    """A pickle that was parsed, and its bytes outside its tensors."""

    file: TensorFile
    size: int
    gaps: list[tuple[int, int]]
    structure: list[bytes]

    @classmethod
    def of(cls, file: TensorFile) -> "Template | None":
        entries = file.entries.values()
        if any(entry.strides or isinstance(entry.source, bytes) for entry in entries):
            return None
        size, gaps, position = file.path.stat().st_size, [], 0
        for start, length in sorted((entry.offset, entry.nbytes) for entry in entries if entry.nbytes):
            if start > position:
                gaps.append((position, start))
            position = max(position, start + length)
        gaps.append((position, size))
        if sum(end - start for start, end in gaps) > _MAX_STRUCTURE:
            return None
        return cls(file, size, gaps, _structure(file.path, gaps))

    def twin(self, path: Path) -> TensorFile | None:
        """The contents of `path`, if parsing it would take the same course."""
        if path.stat().st_size != self.size or _structure(path, self.gaps) != self.structure:
            return None
        entries = {name: Entry(path, *entry[1:]) for name, entry in self.file.entries.items()}
        return replace(self.file, path=path, entries=entries, metadata=dict(self.file.metadata))

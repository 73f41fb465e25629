"""DeepSpeed: `global_step100/mp_rank_00_model_states.pt`, with the weights under `module`.

Under ZeRO-3 they are in the optimizer's files. Each rank holds one run of ceil(numel / ranks) values of
every parameter, one after the other in `fp32_flat_groups`.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from posthoc.weights.chunks import Chunk, Chunks
from posthoc.weights.contents import Contents, at, stored_count
from posthoc.weights.layout import ITEM_SIZES, DamagedFile, Entry, reading
from posthoc.weights.torch_file import load_torch

_FIRST_RANK = "zero_pp_rank_0_mp_rank_00_model_states.pt"


def _sizes(shapes: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(size.args[0] if hasattr(size, "args") else size) for name, size in shapes.items()}


def _runs(groups: list[Entry], lengths: list[int]) -> Iterator[Entry]:
    """Cut one rank's flat groups into runs. No parameter lies in two groups."""
    remaining, used = list(groups), 0
    for length in lengths:
        while used + length > remaining[0].numel:
            if used != remaining.pop(0).numel:
                raise ValueError("its flat groups do not fit param_shapes")
            used = 0
        group = remaining[0]
        yield group._replace(offset=group.offset + used * ITEM_SIZES[group.dtype], shape=(length,))
        used += length


def _joined(runs: list[Entry], shape: tuple[int, ...]) -> Entry:
    numel, chunks, start = math.prod(shape), [], 0
    for run in runs:
        length = min(run.numel, numel - start)  # The last ranks' runs are padded.
        chunks.append(Chunk((start,), (length,), run._replace(shape=(length,))))
        start += length
    if start != numel:
        raise ValueError("a parameter's shards are too short")
    return Entry(runs[0].source, 0, runs[0].dtype, shape, chunks=Chunks((numel,), chunks))


def _rank_files(folder: Path, ending: str, ranks: int) -> list[Path]:
    paths = [next(folder.glob(f"*zero_pp_rank_{rank}_mp_rank_00_{ending}"), None) for rank in range(ranks)]
    if not paths or None in paths:
        raise DamagedFile(folder, f"it lacks the {ending} of one of its ranks")
    return list(filter(None, paths))


def open_sharded(folder: Path) -> Contents | None:
    if not (folder / _FIRST_RANK).is_file():
        return None
    if any(folder.glob("zero_pp_rank_0_mp_rank_01_*")):
        raise DamagedFile(folder, "ZeRO-3 with model parallelism is not read")
    with reading(folder):
        top = load_torch(folder / _FIRST_RANK)[0]
        paths = _rank_files(folder, "optim_states.pt", len(list(folder.glob("*_optim_states.pt"))))
        optimizers = [load_torch(path)[0]["optimizer_state_dict"] for path in paths]
        ranks = stored_count(optimizers[0].get("partition_count")) or len(paths)
        if ranks != len(paths):
            raise DamagedFile(folder, f"it has the optim_states.pt of {len(paths)} of its {ranks} ranks")
        shapes = {name: shape for group in top["param_shapes"] for name, shape in _sizes(group).items()}
        lengths = [-(-math.prod(shape) // ranks) for shape in shapes.values()]
        by_rank = [list(_runs(optimizer["fp32_flat_groups"], lengths)) for optimizer in optimizers]
        entries = {name: top["module"][name] for name in top.get("buffer_names", ())}
        for index, (name, shape) in enumerate(shapes.items()):
            entries[name] = _joined([runs[index] for runs in by_rank], shape)
        if frozen := _sizes(top.get("frozen_param_shapes") or {}):
            states = [load_torch(path)[0] for path in _rank_files(folder, "model_states.pt", ranks)]
            for name, shape in frozen.items():
                entries[name] = _joined(
                    [at(state, "frozen_param_fragments", name) for state in states], shape
                )
        tied = top.get("shared_params") or {}
        entries |= {alias: entries[name] for alias, name in tied.items() if name in entries}
    archives = [(path, None) for path in sorted(folder.glob("*_states.pt"))]
    return Contents(folder / _FIRST_RANK, "sharded", top, {"module": entries}, {"archives": archives})

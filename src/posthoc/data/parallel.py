"""Ordered work in threads. Decoding, resizing, hashing and inflating all release the GIL."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def default_workers() -> int:
    """This process's share of the cores it may use, up to 8."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def in_order(
    work: Callable[[T], R], items: Iterable[T], workers: int | None, ahead: int = 2
) -> Generator[R, None, None]:
    """`map`, with at most `ahead` results a worker waiting. 0 workers work in the calling thread."""
    workers = default_workers() if workers is None else workers
    if workers == 0:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="posthoc-data")
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > workers * ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def chunks(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def with_progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    if total < 4 or not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, label, total, console=Console(stderr=True), transient=True))

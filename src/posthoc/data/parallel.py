"""Ordered work in threads. Decoding, resizing, hashing and inflating all release the GIL."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from posthoc.errors import PosthocError

T = TypeVar("T")
R = TypeVar("R")
_work: Callable[[Any], Any]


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
    yield from _drawn(ThreadPoolExecutor(workers, "posthoc-data"), work, items, workers * ahead)


def _drawn(
    pool: Executor, work: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    waiting: deque[Future[R]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        # A generator left open is closed as Python exits, when the pool's modules are already gone.
        if not sys.is_finalizing():
            pool.shutdown(wait=False, cancel_futures=True)


def in_processes(
    work: Callable[[T], R], items: Iterable[T], workers: int, ahead: int
) -> Generator[R, None, None]:
    """`in_order` for users' code, which may hold the GIL or use the global random generators."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(workers, initializer=_become_worker, initargs=(work,))
    try:
        for result in _drawn(pool, _work_in_worker, items, workers * ahead):
            yield pickle.loads(result)
    except BrokenExecutor:
        # The pool stops its survivors with SIGTERM, which they ignore.
        for survivor in set(multiprocessing.active_children()) - others:
            survivor.kill()
        raise PosthocError(
            "a data worker died, perhaps for lack of memory. Try fewer data.workers."
        ) from None


def _become_worker(work: Callable[[Any], Any]) -> None:
    """Ctrl-C and schedulers signal the whole group, and the parent needs its workers until it has saved."""
    import torch

    global _work
    _work = work
    torch.set_num_threads(1)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work_in_worker(item: Any) -> bytes:
    # Plain pickling keeps tensors out of /dev/shm, which is tiny in containers.
    return pickle.dumps(_work(item))


def chunks(count: int, size: int) -> list[range]:
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def with_progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """`items`, with a bar on standard error if that is a terminal."""
    if total < 4 or not sys.stderr.isatty() or os.environ.get("RANK", "0") != "0":
        return iter(items)
    from rich.console import Console
    from rich.progress import track

    return iter(track(items, label, total, console=Console(stderr=True), transient=True))

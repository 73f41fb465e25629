"""Signals and wall-clock limits, turned into decisions that all ranks share."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from posthoc import distributed

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Interruptions:
    def __init__(self, time_limit: float | None, max_gap: float) -> None:
        self._deadline = time.monotonic() + (time_limit or float("inf"))
        self._max_gap = max_gap
        self._last_save = time.monotonic()
        self._received = 0
        self.signal = 0
        """The signal that some rank received, once all know of it."""
        self.stop = False
        self.save_overdue = False

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._note) for number in _SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def poll(self) -> None:
        """Once a step, on every rank. The exchange is on the CPU, so it does not wait for the GPU."""
        now = time.monotonic()
        flags = [self._received, int(now >= self._deadline), int(now - self._last_save >= self._max_gap)]
        if distributed.world_size() > 1:
            shared = torch.tensor(flags)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            flags = shared.tolist()
        self.signal, self.stop, self.save_overdue = flags[0], any(flags[:2]), bool(flags[2])

    def saved(self) -> None:
        self._last_save = time.monotonic()

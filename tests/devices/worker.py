"""What the device tests run in the process that has the device."""

import gc
import io
import re
import traceback
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
from devices import simulated

from posthoc.cli import main
from posthoc.training.stepper import Stepper

_PLUMBING = re.compile(r"/torch/|/(warnings|simulated|worker|devices)\.py")


def prepare(device):
    gc.set_threshold(50_000)  # As in tests/conftest.py.
    if device == simulated.NAME:
        simulated.install()


@contextmanager
def _reporting_cuda_waits(listener):
    def show(message, *_):
        if "synchronizing CUDA operation" in str(message):
            listener("a synchronizing CUDA operation")

    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = show
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


def _counting_waits(device, waits):
    def count(cause):
        frame = [frame for frame in traceback.extract_stack() if not _PLUMBING.search(frame.filename)][-1]
        waits[f"{cause} at {'/'.join(Path(frame.filename).parts[-2:])}:{frame.lineno}"] += 1

    return (simulated.reporting_waits if device == simulated.NAME else _reporting_cuda_waits)(count)


def command(device, arguments):
    """Run a command, which must succeed, and return its output."""
    out, err = io.StringIO(), io.StringIO()
    simulation = simulated.Simulation() if device == simulated.NAME else nullcontext()
    try:
        with simulation, redirect_stdout(out), redirect_stderr(err):
            main([str(argument) for argument in arguments])
    except SystemExit as end:
        assert end.code == 0, err.getvalue()
    return out.getvalue()


def waits_in_training(device, arguments, start, end):
    """Train, and count the waits by their place: in all that the loop does from time `start` to `end`."""
    waits, times, step = Counter(), [], Stepper.step

    with ExitStack() as watching:

        def watched_step(stepper, batch, time, *rest):
            assert stepper.device.type == device
            times.append(time)
            if time == start:
                watching.enter_context(_counting_waits(device, waits))
            if time == end:
                watching.close()
            step(stepper, batch, time, *rest)

        with patch.object(Stepper, "step", watched_step):
            command(device, arguments)
    assert {start, end} <= set(times)
    return dict(waits)

"""The `posthoc` command. Modules here import torch only inside their functions, to keep `--help` quick."""

import atexit
import gc
import os
import re
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import click

import posthoc
from posthoc.errors import PosthocError, PosthocWarning, printable
from posthoc.invocation import invoked_as
from posthoc.progress import shown

# Each is the name of a module here that defines `command`.
_COMMANDS = (
    "train",
    "sweep",
    "pick",
    "sample",
    "eval",
    "compare",
    "reconstruct",
    "inspect",
    "compact",
    "export",
    "data",
    "convert",
    "feedback",
)
# How PyTorch words it on CUDA and MPS, and on the CPU. Only CUDA's error has a class of its own.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory")
_COLLECTIONS_BETWEEN_FULL_ONES = 200


class _Terminated(KeyboardInterrupt):
    """SIGTERM. It unwinds as Ctrl-C does, so that half-written files are removed."""


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"posthoc.cli.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        # Caught here, since click would turn it into status 1.
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interrupt:
            number = signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT
            click.echo(f"Stopped by {number.name}.", err=True)
            sys.exit(128 + number)


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(posthoc.__version__, prog_name="posthoc")
def app() -> None:
    """Train once; choose the EMA length, stopping point and guidance afterwards."""


def _tell(kind: str, message: object) -> None:
    click.echo(f"{kind}: {printable(str(message))}", err=True)


def _show_our_warnings_plainly() -> None:
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *rest: object, **named: object) -> None:
        if not issubclass(category, PosthocWarning):
            usual(message, category, *rest, **named)  # type: ignore[arg-type]
        elif os.environ.get("RANK", "0") == "0":
            _tell("warning", message)

    warnings.showwarning = show
    warnings.simplefilter("default", PosthocWarning)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    def unwind(number: int, frame: object) -> None:
        # Schedulers repeat the signal, and a second one would cut the cleaning up short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise _Terminated

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, unwind))
        yield


def _explanation(error: Exception) -> str | None:
    """What to tell the user, unless `error` is a bug, whose traceback is the report."""
    if isinstance(error, PosthocError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    ):
        size = re.search(r"tried to allocate ([\d.]+ \w+)", str(error), re.IGNORECASE)
        asked = f" ({size[1]} more were asked for)" if size else ""
        return f"there is not enough memory{asked}. Use smaller batches, smaller pictures or a smaller model."
    return None


def _search_old_objects_seldom() -> None:
    """Imports leave many objects and no garbage, and looking among them is a third of a quick command.

    Young objects are collected as often as ever, since a cycle among those may hold tensors.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BETWEEN_FULL_ONES)
    atexit.register(gc.freeze)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours.
        _search_old_objects_seldom()
    typed = shlex.join(["posthoc", *(sys.argv[1:] if arguments is None else arguments)])
    with warnings.catch_warnings(), shown(), _unwinding_on_sigterm(), invoked_as(typed):
        _show_our_warnings_plainly()
        try:
            app.main(arguments, prog_name="posthoc")
        except SystemExit as end:
            # After a failure the other ranks may be inside a collective, and NCCL would wait for them.
            if not end.code and "RANK" in os.environ and "posthoc.distributed" in sys.modules:
                sys.modules["posthoc.distributed"].stop()
            raise
        except Exception as error:
            if os.environ.get("POSTHOC_DEBUG") or (explanation := _explanation(error)) is None:
                raise
            _tell("error", explanation)
            sys.exit(1)

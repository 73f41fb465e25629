"""A program of the user's, run without a shell, within a time limit and in bounded memory."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import IO

from posthoc.errors import PosthocError
from posthoc.storage.stamps import stamp
from posthoc.units import format_seconds

_SHELL_WORDS = ("|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1", "2>/dev/null")
_SHOWN_LINES, _SHOWN_CHARACTERS = 10, 300
_KEPT_OUTPUT, _KEPT_ERRORS = 2**24, 2**16
_FIRST_LIMIT, _SHORTEST_LIMIT, _TIMES_THE_SLOWEST = 6 * 3600, 600, 10
_LONGEST_LIMIT = 30 * 24 * 3600
_GRACE = 3
"""Seconds for a program to end when it is asked to, and for its last output to arrive."""


class Program:
    def __init__(self, command: str, needs: Sequence[str] = ("{}",), timeout: float | None = None) -> None:
        """`needs` are the placeholders that the command must have.

        Without a `timeout` in seconds, the first run may take six hours, and a later one ten times as long as
        the slowest so far, but ten minutes in any case.
        """
        if timeout is not None and not 0 < timeout <= _LONGEST_LIMIT:
            raise PosthocError(f"--timeout is {timeout:g} seconds. Give more than 0, and at most 30d.")
        self._words = split_command(command)
        for placeholder in needs:
            if not any(placeholder in word for word in self._words):
                example = " ".join(["python my_script.py", *needs])
                raise PosthocError(f"the command needs {placeholder} where a path goes: '{example}'.")
        for word in self._words:
            if word in _SHELL_WORDS:
                raise PosthocError(
                    f"no shell runs the command, so '{word}' would not work. Put it in a script."
                )
        self.name = self._words[0]
        self.identity = [self._words, [stamp(word) for word in self._words if os.path.isfile(word)]]  # noqa: PTH113
        """Changes with the command and the files that it names."""
        self._timeout, self._slowest = timeout, 0.0

    @property
    def _limit(self) -> float:
        if self._timeout:
            return self._timeout
        return max(_TIMES_THE_SLOWEST * self._slowest, _SHORTEST_LIMIT) if self._slowest else _FIRST_LIMIT

    def run(self, paths: Mapping[str, Path]) -> str:
        """Put each path in its placeholder's place, run it, and return the end of what it printed."""
        words, began = [_filled(word, paths) for word in self._words], monotonic()
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # So that its own children can be ended with it.
            )
        except OSError as error:
            raise PosthocError(f"cannot run '{self.name}': {error.strerror}.") from error
        with _ended_unless_done(process):
            output, errors = _Tail(process.stdout, _KEPT_OUTPUT), _Tail(process.stderr, _KEPT_ERRORS)
            try:
                status = process.wait(self._limit)
            except subprocess.TimeoutExpired:
                raise PosthocError(
                    f"'{self.name}' did not end within {format_seconds(self._limit)}, and was stopped. "
                    f"If it needs longer, raise --timeout.{_last_lines(errors.so_far())}"
                ) from None
            if status:
                raise PosthocError(f"'{self.name}' ended with status {status}.{_last_lines(errors.whole())}")
        self._slowest = max(self._slowest, monotonic() - began)
        return output.whole()


def split_command(command: str) -> list[str]:
    """As the system's shell would. On Windows a backslash or an apostrophe is part of a path."""
    lexer = shlex.shlex(command, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    if sys.platform == "win32":
        lexer.escape, lexer.quotes = "", '"'
    try:
        return list(lexer)
    except ValueError as error:
        raise PosthocError(f"the command cannot be split into words: {error}.") from None


def _filled(word: str, paths: Mapping[str, Path]) -> str:
    """In one go, since a path may itself look like a placeholder."""
    placeholders = "|".join(map(re.escape, paths))
    return re.sub(placeholders, lambda found: str(paths[found[0]].absolute()), word)


def _last_lines(text: str) -> str:
    return "".join(f"\n  {line[-_SHOWN_CHARACTERS:]}" for line in text.splitlines()[-_SHOWN_LINES:])


class _Tail:
    """Empties a pipe as it fills, and keeps its last `size` bytes."""

    def __init__(self, pipe: IO[bytes] | None, size: int) -> None:
        self._kept = bytearray()
        self._reader = threading.Thread(target=self._read, args=(pipe, size), daemon=True)
        self._reader.start()

    def _read(self, pipe: IO[bytes], size: int) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 2**16):
                self._kept += chunk
                del self._kept[:-size]

    def so_far(self) -> str:
        return bytes(self._kept).decode(errors="replace")

    def whole(self) -> str:
        """Once the program has ended. A server that it left running may hold the pipe open for ever."""
        self._reader.join(_GRACE)
        return self.so_far()


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End it, and all that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True, check=False)
    else:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(_GRACE)


def _exit(number: int, frame: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _ended_unless_done(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    """End it if the block fails or is interrupted, also by a signal that would end Python on the spot."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, _exit))
        try:
            yield
        except BaseException:
            _end(process)
            raise

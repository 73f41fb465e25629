"""A program of the user's, which is given a candidate's path and prints its score."""

import shlex
import subprocess
from pathlib import Path

import torch
from torch import Tensor

from posthoc.errors import PosthocError
from posthoc.search.scores.base import Score, Trial

_SHELL_WORDS = ("|", "||", "&&", ";", "<", ">", ">>", "2>", "2>&1", "2>/dev/null")
_SHOWN_LINES = 10


class CommandScore(Score):
    def __init__(self, command: str, maximize: bool) -> None:
        try:
            self._words = shlex.split(command)
        except ValueError as error:
            raise PosthocError(f"the command cannot be split into words: {error}.") from None
        if not any("{}" in word for word in self._words):
            raise PosthocError("the command needs {} where the candidate's path goes: 'python eval.py {}'.")
        if word := next((word for word in self._words if word in _SHELL_WORDS), None):
            raise PosthocError(f"no shell runs the command, so '{word}' would not work. Put it in a script.")
        self.maximize, self.data = maximize, command
        files = [Path(word) for word in self._words if len(word) < 256 and Path(word).is_file()]
        self.identity = [self._words, [file.stat().st_mtime_ns for file in files]]

    def whole(self, trial: Trial) -> Tensor:
        program = self._words[0]
        with trial.on_disk() as path:
            words = [word.replace("{}", str(path.absolute())) for word in self._words]
            try:
                done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
            except OSError as error:
                raise PosthocError(f"cannot run '{program}': {error.strerror}.") from error
        if done.returncode:
            ending = "".join(f"\n  {line}" for line in done.stderr.splitlines()[-_SHOWN_LINES:])
            raise PosthocError(f"'{program}' ended with status {done.returncode} on {path.name}.{ending}")
        last = (done.stdout.strip().splitlines() or [""])[-1]
        try:
            return torch.tensor([float(last)], dtype=torch.float64)
        except ValueError:
            raise PosthocError(
                f"the last line that '{program}' printed is {last!r:.80}, not a number."
            ) from None

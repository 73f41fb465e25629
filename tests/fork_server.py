"""Imports the modules that its arguments name, then runs `python ...` command lines in forks of itself.

Each line of input is a job in JSON. Its exit status is printed when it ends.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module
from pathlib import Path

HUNG_AFTER = 600  # seconds


def next_job():
    """Returns in the fork alone."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def become_a_new_process(environment, cwd, output):
    signal.alarm(HUNG_AFTER)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    with Path(os.devnull).open() as nothing, Path(output).open("w") as file:
        for source, stream in ((nothing, sys.stdin), (file, sys.stdout), (file, sys.stderr)):
            os.dup2(source.fileno(), stream.fileno())


def run(first, *rest):
    if first == "-m":
        sys.argv, sys.path[0] = list(rest), str(Path.cwd())
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv, sys.path[0] = ["-c", *rest[1:]], ""
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv, sys.path[0] = [first, *rest], str(Path(first).parent)
        runpy.run_path(first, run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    for name in sys.argv[1:]:
        import_module(name)
    gc.freeze()
    gc.enable()
    job = next_job()
    become_a_new_process(**job["process"])
    run(*job["arguments"])

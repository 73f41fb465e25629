"""Real gloo ranks on loopback, and other programs, without the seconds that importing torch takes."""

import atexit
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# A fork cannot use a GPU that its parent has looked at.
PRELOADED = [] if torch.cuda.is_available() else ["posthoc.launch", "sklearn.datasets", "torch._dynamo"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@functools.cache
def server(rank):
    """Each rank has its own, so that ranks differ in their hash seeds and random states as real ones do."""
    command = [sys.executable, Path(__file__).with_name("fork_server.py"), *PRELOADED]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def run_together(environments, arguments, cwd=None):
    """`python *arguments` once in each environment. Gives the exit statuses and the outputs."""
    servers = [server(number) for number in range(len(environments))]
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, str(number)) for number in range(len(servers))]
        for own, environment, output in zip(servers, environments, outputs, strict=True):
            process = {"environment": os.environ | environment, "cwd": cwd or Path.cwd(), "output": output}
            job = {"process": process, "arguments": [str(argument) for argument in arguments]}
            print(json.dumps(job, default=str), file=own.stdin, flush=True)
        statuses = [int(own.stdout.readline()) for own in servers]
        return statuses, [output.read_text() for output in outputs]


def try_ranks(count, *arguments, cwd=None):
    """Runs `python *arguments` with the environment that torchrun gives."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    ranks = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
    return run_together(ranks, arguments, cwd)


def run_ranks(count, *arguments, cwd=None):
    """Rank 0's output, after all ranks have succeeded."""
    statuses, outputs = try_ranks(count, *arguments, cwd=cwd)
    assert statuses == [0] * count, "\n".join(outputs)
    return outputs[0]


def run_python(*arguments):
    """The output of one process, which must succeed. Tests of what gets imported need `subprocess`."""
    (status,), (output,) = run_together([{}], arguments)
    assert status == 0, output
    return output

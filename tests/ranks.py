"""Real gloo ranks on loopback, for tests."""

import os
import socket
import subprocess
import sys


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start_ranks(count, *arguments, cwd=None):
    """Start `python *arguments` with the environment torchrun gives, minus its seconds of start-up."""
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env={**os.environ, **shared, "RANK": str(rank), "LOCAL_RANK": str(rank)},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(count)
    ]


def finish(processes, timeout=300):
    """Each process's output. None outlives the call."""
    try:
        return [process.communicate(timeout=timeout)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()


def run_ranks(count, *arguments, cwd=None):
    """Rank 0's output, after all ranks have succeeded."""
    processes = start_ranks(count, *arguments, cwd=cwd)
    outputs = finish(processes)
    assert [process.returncode for process in processes] == [0] * count, "\n".join(outputs)
    return outputs[0]

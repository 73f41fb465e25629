"""Scores by the user's own program, and what a function may return."""

import json
import os
import shlex
import signal
import sys
import threading
import time
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import posthoc
from posthoc import PosthocError
from posthoc.search.scores.base import Trial
from posthoc.search.scores.command import CommandScore
from posthoc.search.scores.function import values_of
from posthoc.search.scores.program import Program, split_command

PYTHON = f"{shlex.quote(sys.executable)} -IS"
EACH = [float(number) for number in range(12)]


def printed(tmp_path, text, metric=None):
    (path := tmp_path / "output").write_text(text)
    return CommandScore("cat {}", False, metric).whole(Trial(0, dict, lambda: nullcontext(path))).tolist()


@pytest.mark.parametrize(
    ("text", "metric", "expected"),
    [
        ("loading 7 files\r\n\x1b[32m1.5e-1\x1b[0m\r\n\r\n", None, [0.15]),
        (f"[INFO] done\n{EACH}", None, EACH),
        ('{"name": "a", "loss": 2}', None, [2]),
        ("{'eval_loss': 1.5, 'epoch': 3.0}", "eval_loss", [1.5]),
        (
            "[1/2] go\n" + json.dumps({"results": {"arc": {"acc,none": 0.5, "n": 9}}}, indent=2),
            "acc,none",
            [0.5],
        ),
        (json.dumps({"loss": 7, "each": {"loss": EACH}}), "each.loss", EACH),
    ],
)
def test_the_figure_is_taken_from_what_is_printed_last(tmp_path, text, metric, expected):
    assert printed(tmp_path, text, metric) == expected


@pytest.mark.parametrize(
    ("text", "metric", "phrase"),
    [
        ('{"loss": 2, "accuracy": 0.5}', None, "--metric. Choose from: accuracy, loss"),
        ('{"a": {"acc": 1}, "b": {"acc": 0}}', "acc", "a.acc, b.acc"),
        ('{"loss": 2}', "los", "Did you mean 'loss'"),
        ("[0.3, 91.5]", None, "several figures"),
        ("0,5", None, "not a number"),
        ("0.5", "loss", "Leave out --metric"),
        ('{"loss": 2}\ndone', None, "not a number"),
    ],
)
def test_an_unclear_figure_is_refused(tmp_path, text, metric, phrase):
    with pytest.raises(PosthocError, match=phrase):
        printed(tmp_path, text, metric)


@pytest.mark.parametrize(
    "result",
    [(0.3, 91.0), [0.3, 91.0], np.ones(3), (1,) * 6, torch.ones(2, 50), torch.ones(50, 2), (EACH, EACH)],
    ids=range(7),
)
def test_several_figures_are_not_taken_for_examples(result):
    with pytest.raises(PosthocError, match="several figures"):
        values_of(result)


def test_one_figure_may_come_in_any_shape():
    shapes = [(), (1,), (1, 1), (8,), (50, 1), (20, 30)]
    assert [len(values_of(torch.ones(shape))) for shape in shapes] == [1, 1, 1, 8, 50, 600]


def is_running(pid):
    """A process that nobody has waited for yet counts as ended."""
    status = Path(f"/proc/{pid}/stat")
    for _ in range(100):
        if not status.exists() or ") Z " in status.read_text():
            return False
        time.sleep(0.02)
    return True


@pytest.mark.parametrize("way", ["timeout", "SIGTERM"])
def test_a_program_that_hangs_is_ended_with_its_children(tmp_path, way):
    (script := tmp_path / "hang.sh").write_text('sleep 60 &\necho $! > "$1"\necho stuck >&2\nwait\n')
    pid = tmp_path / "pid"

    def terminate():
        while not (pid.exists() and pid.read_text()):
            time.sleep(0.01)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGTERM)

    if way == "timeout":
        with pytest.raises(PosthocError, match=r"raise --timeout\.\n  stuck"):
            Program(f"sh {script} {{}}", timeout=1).run({"{}": pid})
    else:
        threading.Thread(target=terminate, daemon=True).start()
        with pytest.raises(SystemExit):
            Program(f"sh {script} {{}}").run({"{}": pid})
    assert not is_running(int(pid.read_text()))


def test_endless_output_takes_bounded_memory(tmp_path):
    code = "import sys; [to.write('x' * 10**6) for to in [sys.stdout, sys.stderr] * 150]; print(); print(7)"
    tracemalloc.start()
    output = Program(f'{PYTHON} -c "{code}" {{}}').run({"{}": tmp_path})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert output.endswith("\n7\n") and peak < 80e6


def test_on_windows_paths_keep_their_backslashes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    words = split_command(r"""C:\py\python.exe "C:\My Files\eval.py" --data=\\nas\O'Neil\ {}""")
    assert words == [r"C:\py\python.exe", r"C:\My Files\eval.py", "--data=\\\\nas\\O'Neil\\", "{}"]


def test_a_path_that_looks_like_a_placeholder_stays_as_it_is(tmp_path):
    paths = {"{}": tmp_path / "{out}", "{out}": tmp_path / "{}"}
    assert Program("echo {} {out}", ("{}", "{out}")).run(paths).split() == list(map(str, paths.values()))


READS_THE_MEAN = """
import json, struct, sys
data = open(sys.argv[1], "rb").read()
size = struct.unpack("<Q", data[:8])[0]
places = json.loads(data[8 : 8 + size])
starts = [8 + size + places[name]["data_offsets"][0] for name in ("w", "running_mean")]
w, mean = (struct.unpack_from("f", data, start)[0] for start in starts)
print(json.dumps({"n": 1, "errors": [(w - 2.5) ** 2 + abs(mean - w * w) + n / 100 for n in range(30)]}))
"""


def test_a_program_gets_intervals_and_recomputed_statistics_and_a_function_a_path(tmp_path, no_plots):
    (run := tmp_path / "run").mkdir()
    for step in range(1, 5):
        weights = {"w": torch.tensor([float(step)]), "running_mean": torch.tensor([float(step**2)])}
        save_file(weights, run / f"model-{step}.safetensors")
    (script := tmp_path / "score.py").write_text(READS_THE_MEAN)
    record = posthoc.sweep_checkpoints(
        run,
        tmp_path / "out",
        command=f"{PYTHON} {script} {{}}",
        metric="errors",
        maximize=False,
        recompute=lambda weights: weights | {"running_mean": weights["w"] ** 2},
    )
    best = load_file(tmp_path / "out" / "best.safetensors")
    assert (best["w"].item(), best["running_mean"].item()) == pytest.approx((2.5, 6.25))
    assert record["fresh"] and record["winner"]["margin"] > 0

    def by_path(path):
        return (load_file(path)["w"] - 2.5).abs()

    record = posthoc.sweep_checkpoints(run, tmp_path / "b", score=by_path, takes="path", maximize=False)
    assert record["winner"]["score"] == pytest.approx(0, abs=1e-6)

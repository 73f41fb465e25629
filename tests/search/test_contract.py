"""What every kind of sweep promises. A new kind joins with one function, and its line in `KINDS`."""

import json
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import lora_runs
import pipelines
import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny import LEARNED

import posthoc
from posthoc import PosthocError
from posthoc.report.record import Record, RoleKind
from posthoc.search import driver
from posthoc.search.store import RowStore
from posthoc.storage.lock import sole_writer

pytestmark = [
    pytest.mark.usefixtures("no_plots"),
    pytest.mark.filterwarnings("ignore::posthoc.PosthocWarning"),
]


@dataclass
class Case:
    sweep: Callable[[Path], dict]
    """Sweeps into a folder, and returns the record."""
    change: Callable[[], object]
    """Changes an input, so that the candidates score otherwise."""
    score: Callable[[Path], float] | None = None
    """The figure of a written winner, worked out without the sweep."""
    keeps_scores: bool = True
    """Whether a stopped search resumes."""


def scattered(folder, shift=0.0):
    """Checkpoints around `shift`, in the 16 bits whose rounding changes a score."""
    folder.mkdir(exist_ok=True)
    generator = torch.Generator().manual_seed(0)
    for step in range(1, 7):
        weights = shift + torch.randn(48, generator=generator)
        save_file({"w": weights.bfloat16()}, folder / f"model-{step}.safetensors")
    return folder


def distance(weights, target=0.0):
    return (weights["w"].double() - target).square().mean().item()


def by_function(folder, request):
    run = scattered(folder / "checkpoints")
    return Case(
        lambda out: posthoc.sweep_checkpoints(run, out, score=distance, maximize=False),
        lambda: scattered(run, shift=1.0),
        lambda best: distance(load_file(best)),
    )


PROGRAM = """
import struct, sys
data, target = open(sys.argv[2], "rb").read()[-96:], float(open(sys.argv[1] + "/target").read())
weights = [struct.unpack("f", bytes(2) + data[n : n + 2])[0] for n in range(0, 96, 2)]
print(sum((weight - target) ** 2 for weight in weights) / 48)
"""


def by_command(folder, request):
    """What changes is a file that only the program knows of."""
    run, target = scattered(folder / "checkpoints"), folder / "target"
    (folder / "score.py").write_text(PROGRAM)
    target.write_text("0")
    command = shlex.join([sys.executable, "-IS", str(folder / "score.py"), str(folder), "{}"])
    return Case(
        lambda out: posthoc.sweep_checkpoints(run, out, command=command, maximize=False, passes=6),
        lambda: target.write_text("1"),
        lambda best: distance(load_file(best), float(target.read_text())),
    )


def by_text(folder, request):
    import language_models as tiny

    torch.manual_seed(0)
    model, tokenizer, pairs = tiny.llama(), tiny.tokenizer(), tiny.pairs(15)
    run = tiny.wander(model, folder / "checkpoints", tokenizer)
    text = tiny.write_lines(folder / "valid.jsonl", [{"prompt": q, "completion": a} for q, a in pairs])

    def score(best):
        pieces = [(q, f"{a}</s>") for q, a in tiny.confirming(pairs)]
        return tiny.loss_after(type(model).from_pretrained(best), tokenizer, pieces)

    return Case(
        lambda out: posthoc.sweep_checkpoints(run, out, text=text, passes=5),
        lambda: tiny.wander(model, run, tokenizer),
        score,
    )


def of_a_pipeline(folder, request):
    from pipelines import PIPELINES

    def save(seed):
        pipeline = PIPELINES["pixel"]()
        torch.manual_seed(seed)
        for weight in pipeline.unet.parameters():
            weight.data += 0.01 * torch.randn_like(weight)
        pipeline.save_pretrained(folder / "pipeline")

    save(0)
    return Case(
        lambda out: posthoc.sweep_pipeline(folder / "pipeline", out, calls=2, budget=1, steps=6),
        lambda: save(1),
    )


def of_a_model_folder(folder, request):
    run = request.getfixturevalue("runs").trained(*LEARNED)
    posthoc.load(run).save(model := folder / "model")
    return Case(
        lambda out: posthoc.sweep_pipeline(model, out, calls=2, budget=1, steps=4),
        lambda: posthoc.load(run, std="plain").save(model),
    )


def in_python(folder, request, **options):
    run = scattered(folder / "checkpoints")
    return Case(
        lambda out: posthoc.sweep(run, distance, maximize=False, out=out, **options).record,
        lambda: scattered(run, shift=1.0),
        lambda best: distance(load_file(best)),
    )


def among_lengths(folder, request):
    return in_python(folder, request, stds=[0.05, 0.1, 0.2], times=[0.5, 1])


def of_a_run(folder, request):
    run = request.getfixturevalue("runs").copy(folder / "run", *LEARNED)
    settings = {"budget": 48, "final_images": 10, "reference_images": 40, "pictures": 0, "calls": 2}
    return Case(
        lambda out: posthoc.Run.open(run).sweep({"data.holdout": 0}, out=out, **settings),
        lambda: [path.unlink() for path in sorted((run / "snapshots").iterdir())[-6:]],
        lambda best: posthoc.evaluate(best, "digits", images=10, ref_images=40)["mmd"],
    )


def of_loras(folder, request):
    runs = request.getfixturevalue("runs")
    base, loras = lora_runs.trained(runs, "pixel")
    loras, images = shutil.copytree(loras, folder / "loras"), pipelines.saved(runs, "pixel")[1]

    def weaken():
        for file in loras.iterdir():
            save_file({name: tensor / 2 for name, tensor in load_file(file).items()}, file)

    options = {"data": images, "base": base, "budget": 48, "settings": {"steps": 2}}
    return Case(lambda out: posthoc.sweep_loras(loras, out, **options), weaken)


KINDS = [by_function, by_command, in_python, among_lengths, of_a_run, of_loras]


@pytest.fixture(
    params=[
        *KINDS,
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in (by_text, of_a_pipeline, of_a_model_folder)),
    ]
)
def case(request, tmp_path):
    (inputs := tmp_path / "inputs").mkdir()
    return request.param(inputs, request)


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def killed_after_the_search(case, out):
    if (child := os.fork()) == 0:
        try:
            driver.decide = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            case.sweep(out)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


def check_result(case, out, returned):
    record = Record.read(out / "sweep.json")
    assert json.loads((out / "sweep.json").read_text()) == returned == record.dump()
    assert record.delivered == pytest.approx(record.winner.score, rel=1e-3)
    if case.score:
        assert case.score(out / record.best) == pytest.approx(record.winner.score, rel=1e-4)
    shipped = [row for row in record.final if any(role.kind is RoleKind.SHIPPED for role in row.roles)]
    assert record.gain.label in [row.label for row in shipped]
    assert record.gain.value >= 0 or all(row.failed or row.calls > record.winner.calls for row in shipped)
    page = (out / "report.html").read_text()
    assert {"Command", "Version"} < record.facts.keys() and posthoc.__version__ in page
    assert not list(out.glob(".partial-*"))
    return record


def test_a_locked_or_foreign_folder_is_refused_and_left_as_it_is(case, tmp_path):
    for name, text in {"run/run.json": "{}", "run/sweep.json": "theirs", "file": "mine"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = content(tmp_path)
    with sole_writer(tmp_path / "busy"), pytest.raises(PosthocError, match="another process"):
        case.sweep(tmp_path / "busy")
    for name, phrase in {
        "run": "another run",
        "run/best/inner": "part of the run",
        "file": "is a file",
    }.items():
        with pytest.raises(PosthocError, match=phrase):
            case.sweep(tmp_path / name)
    assert content(tmp_path) == before


def test_it_resumes_after_a_kill_keeps_the_users_files_and_follows_its_inputs(case, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (out / "report.html").write_text("my report")
    killed_after_the_search(case, out)
    assert [path.name for path in out.glob("[!.]*.*")] == ["report.html"]

    scored, searched, write, decide = [], [], RowStore._write, driver.decide
    monkeypatch.setattr(RowStore, "_write", lambda *row: scored.append(row) or write(*row))
    monkeypatch.setattr(driver, "decide", lambda *given: searched.append(len(scored)) or decide(*given))
    first = check_result(case, out, case.sweep(out))
    assert searched == [0] or not case.keeps_scores

    best = out / first.best
    theirs = best / "mine.safetensors" if best.is_dir() else best
    theirs.write_text("my weights")
    case.change()
    second = check_result(case, out, case.sweep(out))
    assert second.winner.score != first.winner.score
    assert {b"my report", b"my weights"} <= set(content(out / "set-aside").values())


def test_scores_from_before_a_change_are_not_mixed_with_new_ones(case, tmp_path):
    killed_after_the_search(case, tmp_path / "out")
    case.change()
    resumed = case.sweep(tmp_path / "out")
    for cache in tmp_path.glob("inputs/**/sweep-cache/*"):
        cache.unlink()
    anew = case.sweep(tmp_path / "anew")
    assert (resumed["rounds"], resumed["final"]) == (anew["rounds"], anew["final"])


def test_a_file_that_is_not_the_winner_is_not_delivered(case, tmp_path, monkeypatch):
    record_of = driver.record_of

    def with_a_faulty_writer(sweep, shortlist, verdict):
        worst = max(verdict.outcomes, key=lambda one: verdict.outcomes[one].value)
        sweep.write = lambda winner, path: type(sweep).write(sweep, worst, path)
        return record_of(sweep, shortlist, verdict)

    monkeypatch.setattr(driver, "record_of", with_a_faulty_writer)
    with pytest.raises(PosthocError, match="was not delivered"):
        case.sweep(tmp_path / "out")
    assert not content(tmp_path / "out")


def test_the_winner_of_other_models_is_set_aside_and_that_of_the_same_is_replaced(tmp_path):
    out = tmp_path / "out"

    def sweep(run):
        posthoc.sweep_checkpoints(run, out, score=distance, maximize=False)
        return (out / "best.safetensors").read_bytes()

    sweep(scattered(tmp_path / "cats"))
    of_cats = sweep(scattered(tmp_path / "cats", shift=1.0))
    assert not (out / "set-aside").exists()
    assert sweep(scattered(tmp_path / "dogs", shift=2.0)) != of_cats
    assert [path.read_bytes() for path in out.glob("set-aside/*/best.safetensors")] == [of_cats]

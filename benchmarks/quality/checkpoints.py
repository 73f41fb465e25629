"""The sweep of checkpoints against what people do by hand, on test data that nothing saw.

    python -m benchmarks.quality.checkpoints FOLDER [constant decay overfit classifier diffusion memory]

The rivals are the best checkpoint, the mean of the last k with k tuned, and the greedy soup. Each chooses on
all of the validation data. A second call with the same FOLDER reuses the runs and the rivals.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import posthoc
from benchmarks.data_sets.checkpoint_runs import RUNS
from posthoc.metrics.estimate import Estimate

PEAK_MEMORY = """
import resource, sys, posthoc, posthoc.search.checkpoints.sweep, posthoc.report.page
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
posthoc.sweep_checkpoints(*sys.argv[1:], score=lambda w: w["0"][:999].square().mean(), maximize=False)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
"""


@torch.no_grad()
def rivals(run):
    """Each rival's losses on the test data, and the passes over the validation data that all took."""
    states, scores = [run.read(path) for path in run.checkpoints()], {}

    def mean(members):
        if len(members) == 1:
            return states[members[0]]
        weights = {name: sum(states[i][name] for i in members) / len(members) for name in states[0]}
        return run.recompute(weights) if hasattr(run, "recompute") else weights

    def score(members):
        if (key := tuple(sorted(members))) not in scores:
            scores[key] = float(run.losses(mean(key), "valid").mean())
        return scores[key]

    everyone = range(len(states))
    order = sorted(everyone, key=lambda index: score([index]))
    soup = order[:1]
    for index in order[1:]:
        soup += [index] if score([*soup, index]) <= score(soup) else []
    last = min((everyone[-count:] for count in range(1, len(states) + 1)), key=score)
    chosen = {"last": everyone[-1:], "best checkpoint": order[:1], "last k": last, "greedy soup": soup}
    tested = {key: run.losses(mean(key), "test").tolist() for key in {tuple(m) for m in chosen.values()}}
    found = {name: {"members": sorted(m), "losses": tested[tuple(m)]} for name, m in chosen.items()}
    return {"rivals": found, "passes": len(scores)}


def prepared(folder, name):
    run, stored = RUNS[name](folder / name), folder / name / "rivals.json"
    if not (trained := run.folder / "trained").exists():
        shutil.rmtree(run.folder, ignore_errors=True)
        run.train()
        trained.touch()
    if not stored.exists():
        stored.write_text(json.dumps(rivals(run)))
    return run, json.loads(stored.read_text())


def compare(folder, name):
    run, known = prepared(folder, name)
    with torch.no_grad():
        record = posthoc.sweep_checkpoints(run.run, run.folder / "sweep", show=False, **run.sweep_options())
        ours = Estimate.mean_of(run.losses(run.read(run.folder / "sweep" / record["best"]), "test"))
    print(f"\n{name}: {record['winner']['label']}")
    print(f"  test loss {ours.value:.5f} in {record['passes']:.1f} passes; the rivals took {known['passes']}")
    for rival, found in known["rivals"].items():
        gap = Estimate.mean_of(found["losses"]) - ours
        print(f"  {rival:16}{gap.value:+.5f} +/- {gap.margin:.5f} behind  {found['members']}")
    print(*(f"  note: {note}" for note in record["notes"]), sep="\n")
    if name == "constant":
        last = Estimate.mean_of(known["rivals"]["last"]["losses"]).value
        decayed = Estimate.mean_of(prepared(folder, "decay")[1]["rivals"]["last"]["losses"]).value
        print(
            f"  closes {(last - ours.value) / (last - decayed):.0%} of the gap, {last:.4f} to {decayed:.4f}"
        )


def memory(folder):
    """The rise of the peak, for a model of 64 MB. The files are sparse but for their first values."""
    size = 2**20
    places = {
        str(n): {"dtype": "F32", "shape": [size], "data_offsets": [4 * size * n, 4 * size * (n + 1)]}
        for n in range(16)
    }
    header = json.dumps(places).encode()
    for count in (20, 200):
        (run := folder / f"memory-{count}").mkdir(parents=True, exist_ok=True)
        for step in range(1, count + 1):
            with (run / f"model-{step}.safetensors").open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header + torch.randn(999).numpy().tobytes())
                file.truncate(8 + len(header) + 4 * size * len(places))
        words = [sys.executable, "-c", PEAK_MEMORY, run, run / "sweep"]
        rise = subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
        print(f"{count} checkpoints of 64 MB: the peak rises by {rise} MB")
        shutil.rmtree(run)


if __name__ == "__main__":
    for wanted in sys.argv[2:] or [*RUNS, "memory"]:
        memory(Path(sys.argv[1])) if wanted == "memory" else compare(Path(sys.argv[1]), wanted)

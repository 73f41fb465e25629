"""Distil a swept run, and judge its students on fresh seeds beside the teacher's best at each cost.

python -m benchmarks.quality.distillation digits|fashion TEACHER OUT [key=value ...]
    [--calls 4 2] [--picture FILE]

Students that are already in OUT are judged as they are.
"""

import argparse
import time
from pathlib import Path

import torch
from sklearn.svm import SVC

import posthoc
from benchmarks.quality.judging import FRESH_SEEDS, Judges, labelled, save_rows, train

SHOWN = 20


def judged(name, model, judges, digits):
    labels = torch.tensor(FRESH_SEEDS) % 10
    model.sample(FRESH_SEEDS[:64])
    began = time.process_time()
    images = model.sample(FRESH_SEEDS)
    speed = len(images) / (time.process_time() - began)
    row = judges(images, labels)
    if digits:
        row["right"] = digits.score(images.flatten(1), labels)
    print(
        f"{name:8} {model.calls:2} calls: DINOv2 {row['dinov2']:6.1f}, ResNet {row['resnet']:6.2f}, "
        f"{row['right']:.1%} right, {speed:.0f} pictures a CPU second",
        flush=True,
    )
    return row | {"images": images[:SHOWN]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["digits", "fashion"])
    parser.add_argument("teacher", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", help="for the students")
    parser.add_argument("--calls", type=int, nargs="+", default=[4, 2])
    parser.add_argument("--picture", type=Path)
    options = parser.parse_intermixed_args()
    out, real = options.out, labelled("digits") if options.data == "digits" else None
    judges = Judges(out / "judges", real)
    digits = real and SVC().fit(real[0].flatten(1), real[1])

    teacher = judged("teacher", posthoc.load(options.teacher), judges, digits)
    rows = [teacher]
    for calls in options.calls:
        settings = [f"model.teacher={options.teacher}", f"model.calls={calls}", *options.overrides]
        train(run := out / f"student-{calls}", f"{options.data}-distill", *settings)
        cheap = judged("fitted", posthoc.load(options.teacher, calls=calls), judges, digits)
        student = judged("student", posthoc.load(run), judges, digits)
        for judge in ("dinov2", "resnet"):
            gap, gain = cheap[judge] - teacher[judge], cheap[judge] - student[judge]
            closed = f"{gain / gap:.0%} of the gap is closed" if gap > 0 else "there is no gap to close"
            print(f"  {judge}: {closed}, and {student[judge] / cheap[judge]:.0%} of the distance is left")
        rows += [cheap, student]
    if options.picture:
        save_rows([row["images"] for row in rows], options.picture)


if __name__ == "__main__":
    main()

"""Names and lists give a right value or a `PosthocError`. POSTHOC_FUZZ=20000 tries many more."""

import math
import os
import tempfile
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from posthoc import PosthocError
from posthoc.cli.options import parse_seeds
from posthoc.cli.snapshot_options import parse_list
from posthoc.ema.finding.catalogue import catalogue_folder
from posthoc.ema.finding.foreign import ReadOptions
from posthoc.ema.finding.names import parse_name
from posthoc.ema.snapshots import Snapshot
from posthoc.units import parse_count

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # of odd regular expressions
seeded = settings(
    max_examples=int(os.environ.get("POSTHOC_FUZZ", 60)), derandomize=True, deadline=None, database=None
)


def made_of(*words, separator=""):
    return st.lists(st.sampled_from(words) | st.text(max_size=3), max_size=9).map(separator.join)


RUNS = st.sampled_from(["net", "unet2", "style_v2", "gpt2-large", "mae", "sd1.5_lora", "my model", "café"])
FORMS = [
    "{}-{}",
    "{}_{:09d}",
    "{}-step{:08d}",
    "{}_iter_{}",
    "{}-epoch=3-step={}-val_loss=0.25",
    "{}_e.step{}",
]
NAMES = made_of(
    "step", "epoch", "loss", "acc", "=", "-", "_", ".", "k", "7", "0.5", "9" * 30, "²", "٣", "best"
)
NUMBERS = (
    "...",
    "…",
    "1",
    "2",
    "0.1",
    "-3",
    "5k",
    "1e400",
    "1e-400",
    "9e999999",
    "-9e999999",
    "nan",
    "sNaN",
    "",
)


@seeded
@given(RUNS, st.sampled_from(FORMS), st.integers(0, 10**12), st.integers(0, 10**12))
def test_a_name_gives_its_step_and_the_same_run_at_every_step(run, form, step, other):
    first, second = (parse_name(form.format(run, number)) for number in (step, other))
    assert (first.number if first.step is None else first.step) == step
    assert first.run == second.run and first.run.startswith(run)


@seeded
@given(NAMES, st.none() | made_of("(", ")", r"(\d+)", "(.*)", "?", "[", "|", "{99999999999}", "-"))
@example("a-5", r"(-\d+)")
def test_any_name_and_pattern(stem, pattern):
    try:
        name = parse_name(stem, pattern)
    except PosthocError:
        assert pattern
        return
    assert name.run and all(number is None or number >= 0 for number in (name.step, name.epoch, name.number))


@seeded
@given(st.integers(-999, 999), st.integers(-99, 99).filter(bool), st.integers(3, 50), st.integers(0, 6))
def test_dots_give_exact_decimals(start, step, count, places):
    values = [Decimal(start + index * step).scaleb(-places) for index in range(count)]
    assert parse_list(f"{values[0]}, {values[1]},...,{values[-1]}") == list(map(float, values))


@seeded
@given(made_of(*NUMBERS, separator=","), st.booleans())
@example("-9e999999,9e999999,...,1", False)
@example("1e400", False)
def test_any_list_of_numbers(text, counts):
    with suppress(PosthocError):
        values = parse_list(text, parse_count) if counts else parse_list(text)
        assert values and all(map(math.isfinite, values))


@seeded
@given(st.lists(st.tuples(st.integers(0, 10**17), st.integers(0, 5)), min_size=1, max_size=4))
def test_seeds_come_in_the_order_given(spans):
    text = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    seeds = [first + index for first, more in spans for index in range(more + 1)]
    assert parse_seeds(text) == sorted(set(seeds), key=seeds.index)


@seeded
@given(made_of("-", ",", " ", "0", "12", "9" * 18, "²", "٣"))
def test_any_list_of_seeds(text):
    with suppress(PosthocError):
        assert min(parse_seeds(text)) >= 0


WORDS = st.sampled_from(
    ["net", "-", "_", "step", "epoch", "0", "1", "2", "30", "best", "last", "acc", "v", "x=1"]
)
STORED = st.dictionaries(
    st.sampled_from(["step", "epoch", "iter"]), st.sampled_from([0, 1, 2, 30, -1, "x", 1e30])
)


@seeded
@given(st.dictionaries(st.lists(WORDS, min_size=1, max_size=4).map("".join), STORED, max_size=6))
def test_every_file_of_any_folder_is_used_or_named_once(files):
    with tempfile.TemporaryDirectory() as folder:
        for number, (stem, stored) in enumerate(files.items()):
            torch.save({"model": {"w": torch.tensor([number // 2])}, **stored}, f"{folder}/{stem}.pt")
        catalogue = catalogue_folder(Path(folder), ReadOptions())
    items = [item for run in catalogue.runs.values() for item in run]
    if all(isinstance(item, Snapshot) for item in items):  # Otherwise a run is refused.
        assert sorted(item.path.stem for item in items + catalogue.left_out) == sorted(files)
        for times in ([item.time for item in run] for run in catalogue.runs.values()):
            assert times == sorted(set(times)) and times[0] > 0

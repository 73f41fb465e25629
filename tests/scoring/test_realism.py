import json

import numpy as np
import torch
from tiny import LOOP

import posthoc

SWEEP = [
    "sweep.stds=[0.1]",
    "sweep.times=[1]",
    "sweep.budget=64",
    "sweep.final_images=24",
    "sweep.pictures=2",
]
PARROT = """
import numpy, posthoc, torch

class Parrot(posthoc.Task):
    def __init__(self, setup):
        super().__init__(setup)
        self.networks["net"] = torch.nn.Linear(1, 1)

    def phases(self):
        return [posthoc.Phase("fit", ("net",), lambda batch, step: self.main.bias.square().expand(8))]

    def sample(self, seeds, condition, settings):
        seen = torch.from_numpy(numpy.load("seen.npy"))[[seed % 30 for seed in seeds], None]
        grain = 10 * self.noise(seeds).normal("grain", 1, 16, 16) + 20 * self.main.bias
        return (seen.flip(-1) + grain).clamp(0, 255).byte()
"""


def test_a_winner_that_copies_is_said_to_first_also_against_other_real_pictures(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pictures = torch.nn.functional.interpolate(torch.rand(60, 1, 6, 6), 16, mode="bilinear")[:, 0]
    for name, part in zip(("seen.npy", "new.npy"), (pictures * 255).byte().chunk(2), strict=True):
        np.save(name, part)
    (tmp_path / "parrot.py").write_text(PARROT)
    config = {"task": {"target": "parrot.py:Parrot"}, "data": {"path": "seen.npy"}, "optimizer": {"lr": 0.1}}
    (tmp_path / "parrot.yaml").write_text(json.dumps(config))
    posthoc.train("parrot.yaml", LOOP, out="run", show=False)

    printed = cli("sweep", "run", *SWEEP, "--ref", "new.npy").ok().out
    record = json.loads((tmp_path / "run/sweep.json").read_text())
    assert record["winner"]["copies"] > 0.9
    assert record["notes"][0].startswith("The winner copies") and "Nothing better" in record["notes"][0]
    assert printed.index("The winner copies") < printed.index("Winner:")
    assert "their training pictures" in (tmp_path / "run/report.html").read_text()


def test_the_report_gives_the_score_of_real_pictures(run):
    record = posthoc.Run.open(run).sweep(show=False)
    assert record["metric"]["of_real"] < record["winner"]["score"] / 3
    assert any("other real pictures score" in note for note in record["notes"])
    assert not any("winner copies" in note for note in record["notes"])

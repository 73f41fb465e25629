import json

import pytest


def test_scores_on_the_device_equal_the_cpus(device, cli):
    arguments = ["eval", "digits", "--ref", "digits", "--images", 70, "--ref-images", 40, "--json"]
    arguments += ["--features", "random-conv", "--device"]
    ours = json.loads(device.cli(*arguments, device.name))
    truth = json.loads(cli(*arguments, "cpu").ok().out)
    for name in ("frechet", "kid", "mmd", "agreement", "precision", "recall", "detail"):
        assert ours[name] == pytest.approx(truth[name], rel=1e-3, abs=1e-5)
    assert ours["copies"] == pytest.approx(truth["copies"], abs=0.02)

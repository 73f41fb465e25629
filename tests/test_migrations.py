import pytest

from posthoc.migrations import DataRules, data_rules, upgraded_run
from posthoc.storage.atomic import write_json


@pytest.mark.parametrize(("record", "release"), [({}, "0.1.0"), ({"chosen": []}, "0.2.0")])
def test_a_run_without_its_environment_is_dated_by_its_keys(tmp_path, record, release):
    assert upgraded_run(record, tmp_path) == {"chosen": [], "release": release}


def test_a_run_keeps_the_release_that_began_it_when_a_later_one_has_resumed_it(tmp_path):
    first = {"command": ["train", "digits", "train.batch=8"], "versions": {"posthoc": "0.1.0"}}
    write_json(tmp_path / "environment.json", first | {"resumed": [{"versions": {"posthoc": "0.2.0"}}]})
    assert upgraded_run({}, tmp_path) == {"chosen": ["train.batch"], "release": "0.1.0"}
    assert upgraded_run({"chosen": ["a"]}, tmp_path) == {"chosen": ["a"], "release": "0.1.0"}
    assert data_rules("0.3.0") == DataRules() != data_rules("0.1.0")

"""Nothing that was released goes."""

from itertools import takewhile

import pytest
import yaml
from release import interface

from posthoc.config.run import RunConfig


@pytest.fixture(params=interface.RECORDS, ids=lambda path: path.stem)
def released(request):
    return yaml.safe_load(request.param.read_text())


def lost(released, today):
    return [
        (name, word) for name, words in released.items() for word in words if word not in today.get(name, ())
    ]


def test_commands_and_flags(released):
    today = interface.commands()
    assert released["commands"].keys() <= today.keys()
    # Its choices became any metric's name. It sets `sweep.metric`, whose values the next test tries.
    assert "--metric=" in today["posthoc sweep"]
    today["posthoc sweep"] += ["--metric=frechet", "--metric=kid", "--metric=loss"]
    assert lost(released["commands"], today) == []


def test_tasks_and_config_keys(released):
    for task, word in lost(released["keys"], interface.config_keys()):
        # A key whose values are no longer a fixed list must still take the released ones.
        key, _, value = word.partition("=")
        assert value and task == "any task", f"{task} has lost {word}"
        section, name = key.split(".")
        values = {"data": {"path": "digits"}, "train": {"samples": 8}}
        values.setdefault(section, {})[name] = value
        assert getattr(getattr(RunConfig.parse(values), section), name) == value


def test_recipes(released, cli):
    assert set(released["recipes"]) <= set(cli("train", "--help").ok().out.split()) & set(interface.recipes())


def takes_every_call(old, new):
    """Whether all calls that fit the `old` arguments mean the same to the `new` ones."""

    def positional(words):
        return [word.rstrip("=") for word in takewhile(lambda word: word[0] != "*", words)]

    def names(words):
        return {word.rstrip("=") for word in words if word[0] != "*"}

    def required(words):
        return {word for word in words if word.isidentifier()}

    def open_ended(words):
        return {word.count("*") for word in words if word[0] == "*" and word != "*"}

    return (
        positional(new)[: len(positional(old))] == positional(old)
        and names(old) <= names(new)
        and required(new) <= required(old)
        and open_ended(old) <= open_ended(new)
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("a b= x= * c= y= **more", True),
        ("a= b= c= **rest", True),
        ("a x= b= * c= **rest", False),
        ("a * b= c= **rest", False),
        ("a b * c= **rest", False),
        ("a b= * d= **rest", False),
        ("a b= * c=", False),
    ],
)
def test_the_rule_for_arguments(new, fits):
    assert takes_every_call(["a", "b=", "*", "c=", "**rest"], new.split()) == fits


def test_python_names_and_their_arguments(released):
    today = {name: interface.arguments(name) for name in released["python"]}
    called = {name: old for name, old in released["python"].items() if old is not None}
    assert {name: today[name] for name, old in called.items() if not takes_every_call(old, today[name])} == {}

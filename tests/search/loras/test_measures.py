import numpy as np
import pytest
import torch
from PIL import Image

from posthoc.metrics.features.table import FeatureChoice
from posthoc.search.loras.measures import Measures
from posthoc.search.loras.prompts import Shots
from posthoc.search.loras.subject import Subject


def pictures(count, seed, spread=1.0):
    """Around one typical picture."""
    typical = torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(0))
    own = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return (255 * (typical + 0.4 * spread * own)).clamp(0, 255).byte()


@pytest.fixture(scope="module")
def measures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subject")
    for number, picture in enumerate(pictures(20, seed=1)):
        Image.fromarray(picture.permute(1, 2, 0).numpy()).save(folder / f"{number}.png")
    return Measures(Subject.open(folder), 8, FeatureChoice("pixels"))


def likeness(measures, drawn, prompts=()):
    return measures.likeness(measures.see(drawn, Shots(prompts, 0)(range(len(drawn)))))


def test_more_pictures_like_the_subjects_beat_its_most_typical_one(measures):
    more, typical = (likeness(measures, pictures(24, seed=2, spread=spread)) for spread in (1, 0.05))
    assert more.value == pytest.approx(1, abs=0.01)
    assert (-more).beats(-typical)


def test_likeness_is_that_of_the_definition_over_pairs_that_share_neither_prompt_nor_seed(measures):
    def unit(some):
        rows = some.flatten(1).double().numpy()
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    drawn, prompts = pictures(8, seed=3, spread=0.5), ["a", "b"]
    ours, theirs, shots = unit(drawn), unit(pictures(20, seed=1)), Shots(prompts, 0)(range(8))
    across = np.sort(ours @ theirs.T)[:, :-1].mean()
    unrelated = [[a.prompt != b.prompt and a.seed != b.seed for b in shots] for a in shots]
    among_ours, among_theirs = (
        (ours @ ours.T)[np.array(unrelated)],
        (theirs @ theirs.T)[~np.eye(20, dtype=bool)],
    )
    expected = 1 - among_ours.mean() + 2 * across - among_theirs.mean()
    assert likeness(measures, drawn, prompts).value == pytest.approx(expected, abs=1e-5)

import pytest
import torch
from sklearn.metrics import pairwise_distances

from posthoc.metrics import pairwise


@pytest.fixture(autouse=True)
def several_blocks(monkeypatch):
    monkeypatch.setattr(pairwise, "BLOCK_ELEMENTS", 1000)


class Unchanged(torch.nn.Identity):
    num_features = 16


@pytest.mark.filterwarnings("ignore:Metric `Kernel Inception Distance`")
def test_kid_agrees_with_torchmetrics():
    from torchmetrics.image.kid import KernelInceptionDistance

    fake, real = torch.randn(120, 16).double() + 0.3, torch.randn(120, 16).double()
    theirs = KernelInceptionDistance(Unchanged(), subsets=2, subset_size=120)
    theirs.update(real, real=True)
    theirs.update(fake, real=False)
    assert pairwise.kid_estimate(fake, real).value == pytest.approx(float(theirs.compute()[0]), rel=1e-10)


def test_the_interval_of_kid_matches_its_spread():
    real = torch.randn(100, 8)
    estimates = [pairwise.kid_estimate(torch.randn(60, 8) + 0.4, real) for _ in range(200)]
    spread = 1.96 * torch.tensor([estimate.value for estimate in estimates]).std()
    assert 0.8 < sum(estimate.margin for estimate in estimates) / 200 / spread < 1.25


def test_precision_and_recall_follow_their_definition():
    def covered(rows, centres):
        radii = [sorted(row)[3] for row in pairwise_distances(centres)]
        return (pairwise_distances(rows, centres) <= radii).any(1).mean()

    fake, real = 0.5 * torch.randn(90, 4).double(), torch.randn(110, 4).double()
    precision, recall = pairwise.precision_recall(fake, real)
    assert (precision, recall) == pytest.approx((covered(fake, real), covered(real, fake)))
    assert precision > 0.9 > 0.7 > recall

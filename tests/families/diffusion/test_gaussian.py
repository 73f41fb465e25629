"""Gaussian preconditioning, the folded U-Net, its inner guide, and augmentation that it is told of."""

import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn
from torch import nn

from posthoc.families.diffusion.augmentation import TOLD, AugmentConfig, ToldNetwork, augmented
from posthoc.families.diffusion.denoiser import Denoiser
from posthoc.families.diffusion.gaussian import Gaussian, GaussianDenoiser
from posthoc.families.diffusion.objectives import EdmObjective, FlowObjective
from posthoc.families.diffusion.sampling import Conditioned
from posthoc.families.diffusion.unet import UNet, UNetConfig, levels_for
from posthoc.seeding import Noise

SHAPE = (3, 4, 6)


class Constant(nn.Module):
    """Gives `value`, and remembers its input."""

    def __init__(self, value=0.0):
        super().__init__()
        self.value = value

    def forward(self, x, noise_level, label):
        self.seen, self.label = x, label
        return torch.full_like(x[:, :3], self.value)


def gaussian_pictures(count):
    """Independent in a DCT of turned colours, with a falling spectrum and a mean picture."""
    random = np.random.default_rng(0)
    turn, _ = np.linalg.qr(random.normal(size=(3, 3)))
    deviation = np.array([2, 0.6, 0.2])[:, None, None] / (1 + np.add.outer(np.arange(4), np.arange(6)))
    planes = idctn(random.normal(size=(count, *SHAPE)) * deviation, axes=(2, 3), norm="ortho")
    return torch.tensor(np.einsum("ij,njhw->nihw", turn, planes) + 0.02 * random.normal(size=SHAPE)).float()


def measured(clean, source=None):
    gaussian = Gaussian(SHAPE, 0.25, from_source=source is not None)
    gaussian.measure(clean, source)
    return GaussianDenoiser(Constant(), gaussian, 0.5, 8)


def test_the_transform_is_scipys_dct():
    x = torch.randn(2, *SHAPE)
    np.testing.assert_allclose(
        Gaussian(SHAPE, 1, False).coefficients(x), dctn(x.numpy(), axes=(2, 3), norm="ortho"), atol=1e-5
    )


def test_an_untrained_network_gives_the_best_denoiser_for_gaussian_data_and_sees_white_input():
    clean, sigma = gaussian_pictures(20_000), 0.3
    denoiser, noisy = measured(clean), clean + sigma * torch.randn_like(clean)
    rows = clean.flatten(1).double()
    covariance, mean = rows.T.cov(), rows.mean(0)
    gain = torch.linalg.solve(covariance + sigma**2 * torch.eye(72), covariance)
    best = mean + (noisy.flatten(1) - mean) @ gain

    denoised = denoiser(noisy, torch.full((len(clean),), sigma))

    assert (denoised.flatten(1) - best).std() < 0.05 * best.std()
    assert (denoiser.unet.seen.flatten(1).T.cov() - torch.eye(72)).abs().max() < 0.06
    for power in (0, 0.5, 1):
        error = denoiser.whitened_error(denoised - clean, torch.full((len(clean),), sigma), None, power)
        assert error.mean() == pytest.approx(1, abs=0.02)


def test_before_it_measures_it_is_edms_denoiser():
    x, sigma = torch.randn(5, *SHAPE), torch.rand(5) + 0.1
    ours = GaussianDenoiser(Constant(0.7), Gaussian(SHAPE, 0.25, False), 0.5, 8)
    torch.testing.assert_close(ours(x, sigma), Denoiser(Constant(0.7), 0.5, 8)(x, sigma))


def test_a_source_settles_what_it_shows_and_a_dropped_one_nothing():
    clean = gaussian_pictures(2000)
    source = clean + 0.01 * torch.randn_like(clean)
    denoiser, sigma = measured(clean, source), torch.full((2000,), 50.0)
    noisy = clean + 50 * torch.randn_like(clean)
    assert (denoiser(noisy, sigma, None, source) - clean).std() < 0.02
    torch.testing.assert_close(denoiser(noisy, sigma, None, 0 * source), measured(clean)(noisy, sigma))


@pytest.mark.parametrize("count", [1, 5])
def test_few_pictures_with_a_blank_channel_give_finite_errors(count):
    clean = gaussian_pictures(count).index_fill(1, torch.tensor([2]), 1.0)
    losses = EdmObjective(whitening=1).losses(measured(clean), clean, None, Noise.of(range(count)))
    assert torch.cat(losses).isfinite().all()


def guided_unet(inner_guide=True):
    torch.manual_seed(0)
    config = UNetConfig(channels=8, multipliers=(1, 2), blocks=1, fold=2, inner_guide=inner_guide)
    unet = UNet(config, (3, 32, 32), 0)
    for name, gain in unet.named_parameters():
        if name.endswith("_gain"):
            gain.data.fill_(1)
    return unet


def test_the_inner_guide_sees_only_a_neighbourhood_and_guides_only_at_high_noise():
    unet, x = guided_unet(), torch.randn(1, 3, 32, 32, requires_grad=True)
    changed = x.detach().clone()
    changed[..., -4:, -4:] += 1
    (main, weak), (other_main, other_weak) = unet(x, torch.zeros(1)), unet(changed, torch.zeros(1))
    assert torch.equal(weak[..., :16, :16], other_weak[..., :16, :16])
    assert not torch.equal(main[..., :16, :16], other_main[..., :16, :16])

    by_weak, plain, by_both = (Conditioned(Denoiser(unet), None, None, weight) for weight in (0, 1, 2))
    torch.testing.assert_close(by_both(x, 1.0), 2 * plain(x, 1.0) - by_weak(x, 1.0))
    assert not torch.equal(by_both(x, 1.0), plain(x, 1.0))
    assert torch.equal(by_both(x, 0.1), plain(x, 0.1))


@pytest.mark.parametrize("objective", [EdmObjective(), FlowObjective()])
def test_the_inner_guide_learns_without_changing_the_networks_gradients(objective):
    clean, gradients = torch.randn(2, 3, 32, 32), []
    for unet in (guided_unet(False), guided_unet(True)):
        torch.manual_seed(1)
        denoiser = Denoiser(unet) if objective.objective == "edm" else objective.denoiser(unet, None)
        objective.losses(denoiser, clean, None, Noise.of(range(2)))[0].sum().backward()
        gradients.append({name: parameter.grad for name, parameter in unet.named_parameters()})
    without, with_guide = gradients
    assert with_guide["guide_conv.weight"].norm() > 0
    torch.testing.assert_close({name: with_guide[name] for name in without}, without)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((32, 32), (2, [1, 2])),
        ((28, 28), (2, [1, 2])),
        ((128, 128), (2, [1, 2, 2, 2])),
        ((16, 16), (1, [1, 2])),
        ((30, 50), (1, [1, 2])),
        ((33, 33), (1, [1])),
    ],
)
def test_levels_follow_the_pictures_size(size, expected):
    assert levels_for(*size, 2, [1, 2], may_change=True) == expected


def test_a_picture_is_changed_only_if_the_network_is_told_and_its_source_with_it():
    x = torch.randn(400, 3, 8, 8)
    changed, source, told = augmented(x, x.clone(), Noise.of(range(400)), AugmentConfig(probability=0.15))
    only_mirrored, untouched = told.eq(torch.eye(TOLD)[0]).all(1), told.eq(0).all(1)

    assert 50 < untouched.sum() < 110 and 50 < only_mirrored.sum() < 110
    assert torch.equal(changed[untouched], x[untouched])
    assert torch.equal(changed[only_mirrored], x[only_mirrored].flip(-1))
    assert (changed != x).flatten(1).any(1).sum() > 0.9 * (~untouched).sum()
    assert torch.equal(source, changed)


def test_sampling_tells_the_network_that_nothing_was_done():
    network = ToldNetwork(Constant(), 2 + TOLD)
    network(torch.zeros(2, *SHAPE), torch.zeros(2), torch.eye(2))
    assert torch.equal(network.network.label, torch.eye(2, 2 + TOLD))

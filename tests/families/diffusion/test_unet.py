import pytest
import torch
from safetensors.torch import load_file

import posthoc
from benchmarks.speed.plain_edm2 import PlainDenoiser
from posthoc.devices import autocast
from posthoc.families.diffusion.denoiser import Denoiser
from posthoc.families.diffusion.objectives import uncertainty_loss, weighted_error
from posthoc.families.diffusion.unet import UNet, UNetConfig
from posthoc.methods.magnitude import MPLayer, fixed_weights, force_weight_norm
from posthoc.methods.solvers import SolverConfig, solve

SHAPE = {"channels": 8, "multipliers": (1, 2, 3), "blocks": 1, "attention": (4,), "head_channels": 8}


def test_loss_and_gradients_match_the_formulas_in_float64():
    ours = Denoiser(UNet(UNetConfig(**SHAPE), (3, 8, 8), 5))
    for parameter in ours.parameters():
        parameter.data = torch.randn_like(parameter)
    plain = PlainDenoiser(8, 3, 5, **SHAPE).double().eval()
    plain.load_state_dict(ours.state_dict())
    clean, noise, sigma, label = (
        torch.randn(4, 3, 8, 8),
        torch.randn(4, 3, 8, 8),
        torch.rand(4) + 0.1,
        torch.eye(5)[:4],
    )

    denoised, _, logvar = ours(clean + sigma.view(-1, 1, 1, 1) * noise, sigma, label, for_loss=True)
    loss = uncertainty_loss(weighted_error(denoised, clean, sigma, 0.5), logvar).mean() * clean[0].numel()
    expected = plain.loss(clean.double(), label.double(), sigma.double(), noise.double())
    (loss + expected).backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in ours.named_parameters():
        truth = plain.get_parameter(name).grad
        assert (parameter.grad - truth).norm() < 1e-3 * truth.norm(), name


def random_denoiser():
    network = Denoiser(UNet(UNetConfig(**SHAPE), (3, 8, 8), 5))
    for parameter in network.parameters():
        parameter.data = torch.randn_like(parameter)
    return network, (torch.randn(4, 3, 8, 8), torch.rand(4) + 0.1, torch.eye(5)[:4])


def test_bfloat16_gradients_stay_near_those_of_float32():
    network, inputs = random_denoiser()
    gradients = []
    for precision in ("fp32", "bf16"):
        with autocast(torch.device("cpu"), precision):
            loss = network(*inputs).square().mean()
        gradients.append(torch.autograd.grad(loss, network.unet.enc["4x4_block0"].attn_qkv.weight)[0])
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.1 * gradients[0].norm()


@torch.no_grad()
def test_sampling_s_shortcuts_match_the_formulas_and_end_with_their_block():
    network, inputs = random_denoiser()
    plain = PlainDenoiser(8, 3, 5, **SHAPE).double().eval()
    for _ in range(2):
        network.unet.out_conv.weight.normal_()
        plain.load_state_dict(network.state_dict())
        with fixed_weights([network]):
            first, second = network(*inputs), network(*inputs)
        assert torch.equal(first, second)
        assert (first - plain(*(x.double() for x in inputs))).abs().max() < 1e-4


def test_a_pruned_row_samples_as_the_formulas_say():
    network, inputs = random_denoiser()
    network.unet.enc["8x8_conv"].weight.data[0] = 0
    plain = PlainDenoiser(8, 3, 5, **SHAPE).double().eval()
    plain.load_state_dict(network.state_dict())
    with torch.no_grad():
        assert (network(*inputs) - plain(*(x.double() for x in inputs))).abs().max() < 1e-4


def test_forced_normalisation_leaves_frozen_layers_alone():
    network = UNet(UNetConfig(**SHAPE), (1, 8, 8), 0)
    network.emb_noise.weight.data.fill_(3)
    network.out_conv.requires_grad_(False).weight.data.fill_(3)
    force_weight_norm(network)
    assert network.emb_noise.weight.mean().item() == pytest.approx(1, abs=1e-3)
    assert (network.out_conv.weight == 3).all()


def test_edm2_s_has_the_published_size():
    with torch.device("meta"):
        network = UNet(UNetConfig(), (4, 64, 64), 1000)
    assert round(sum(parameter.numel() for parameter in network.parameters()) / 1e6) == 280


@torch.no_grad()
def test_network_and_sampler_reproduce_edm2(edm2_fashion):
    probe = load_file(edm2_fashion / "expected/network-probe.safetensors")
    network = posthoc.load(
        edm2_fashion / "snapshots/network-snapshot-0000065-0.100.pkl", device="cpu"
    ).task.main
    label = torch.eye(10)[probe["label"]]
    assert (network(probe["x"], probe["sigma"], label) - probe["denoised"]).abs().max() < 1e-4
    sampled = solve(
        lambda x, sigma: network(x, torch.full((len(x),), sigma), label), probe["noise"], SolverConfig()
    )
    assert (sampled - probe["sampled"]).abs().max() < 1e-3


def test_a_row_of_zeros_gives_zeros_and_learns():
    layer = MPLayer(4, 2)
    layer.weight.data[0] = 0
    output = layer(torch.randn(3, 4))
    output.sum().backward()
    assert output[:, 0].abs().max() < 1e-6
    assert 0 < layer.weight.grad[0].norm() < torch.inf

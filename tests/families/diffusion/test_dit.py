import pytest
import torch
import torch.nn.functional as F
from torch import nn

from posthoc.config.files import config_path, load_values
from posthoc.errors import PosthocError
from posthoc.families.diffusion.dit import DiT, DiTConfig
from posthoc.families.diffusion.task import Diffusion
from posthoc.training.muon import matrices
from posthoc.training.parallel import blocks

SMALL = DiTConfig(patch=2, width=16, depth=2, heads=2)


def randomised(network):
    for parameter in network.parameters():
        nn.init.normal_(parameter, std=0.2)
    return network.eval()


def in_diffusers_names(ours):
    """diffusers embeds the condition anew in each block, and orders a patch's outputs channel last."""
    table = ours.labels.weight
    layers = {"proj_out_1": ours.modulation}
    state = {"pos_embed.proj.weight": ours.patch_in.weight.view(16, 3, 2, 2)}
    state["pos_embed.proj.bias"] = ours.patch_in.bias
    for number, block in enumerate(ours.blocks):
        prefix = f"transformer_blocks.{number}"
        layers |= {
            f"{prefix}.norm1.emb.timestep_embedder.linear_1": ours.noise_in,
            f"{prefix}.norm1.emb.timestep_embedder.linear_2": ours.noise_out,
            f"{prefix}.norm1.linear": block.modulation,
            f"{prefix}.attn1.to_out.0": block.attention_out,
            f"{prefix}.ff.net.0.proj": block.mlp_in,
            f"{prefix}.ff.net.2": block.mlp_out,
        }
        rows = torch.cat([table[:-1] + table[-1], table[-1:]])
        state[f"{prefix}.norm1.emb.class_embedder.embedding_table.weight"] = rows
        for kind, tensor in block.qkv.named_parameters():
            state |= {
                f"{prefix}.attn1.to_{n}.{kind}": part for n, part in zip("qkv", tensor.chunk(3), strict=True)
            }
    for kind, tensor in ours.patch_out.named_parameters():
        state[f"proj_out_2.{kind}"] = tensor.unflatten(0, (3, 4)).transpose(0, 1).flatten(0, 1)
    return state | {f"{name}.{k}": t for name, layer in layers.items() for k, t in layer.named_parameters()}


def test_it_computes_what_diffusers_dit_computes():
    diffusers = pytest.importorskip("diffusers")
    ours = randomised(DiT(SMALL, (3, 8, 8), 5))
    theirs = diffusers.DiTTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=8,
        in_channels=3,
        num_layers=2,
        sample_size=8,
        num_embeds_ada_norm=5,
        activation_fn="gelu",
        norm_eps=1e-6,
    ).eval()
    theirs.load_state_dict(in_diffusers_names(ours))
    # Class 5 is theirs for no label, and a row of zeros is ours.
    x, times, labels = torch.randn(3, 3, 8, 8), torch.tensor([0.01, 0.4, 0.97]), torch.tensor([0, 4, 5])
    result = ours(x, times, F.one_hot(labels)[:, :5].float())
    torch.testing.assert_close(result, theirs(x, times * 1000, labels).sample, atol=1e-3, rtol=0)
    torch.testing.assert_close(ours(x, times)[2], result[2])


def test_sit_b2_has_the_published_size():
    with torch.device("meta"):
        config = Diffusion.ModelConfig.parse(load_values(config_path("sit-b2"))["model"])
        network = config.network((4, 32, 32), 1000)
    # The published 130M counts the fixed positions, and a second output that SiT throws away.
    positions, unused_output = 256 * 768, 16 * (768 + 1)
    assert sum(p.numel() for p in network.parameters()) + positions + unused_output == 130_512_416


def test_it_starts_at_zero_and_takes_any_sides_that_patches_divide():
    x = torch.randn(2, 1, 4, 6)
    assert torch.equal(DiT(SMALL, (1, 4, 6), 0)(x, torch.rand(2)), torch.zeros_like(x))
    with pytest.raises(PosthocError, match=r"sees 4x5.*model\.patch"):
        DiT(SMALL, (1, 4, 5), 0)


def test_its_blocks_are_the_units_of_sharding_and_its_labels_are_left_to_adam():
    network = DiT(SMALL, (1, 4, 4), 5)
    assert list(blocks(network)) == list(network.blocks)
    assert network.labels.weight not in set(matrices(network))

"""A LyCORIS file changes a layer as the module that trained it does."""

import copy

import pytest
import torch
from lycoris.modules import LoConModule, LohaModule, LokrModule, NormModule
from new_pipelines import NEW_PIPELINES
from pipelines import PIPELINES
from safetensors.torch import save_file

from posthoc.ema.collection import SnapshotSet
from posthoc.errors import PosthocError
from posthoc.families.pipelines.adapters.applying import adapter_on
from posthoc.search.checkpoints.pool import Average
from posthoc.search.loras.files import DrawnByProgram

KINDS = {
    "LoKr": (LokrModule, {"factor": 2}),
    "LoKr with whole factors": (LokrModule, {"full_matrix": True}),
    "LoKr with a core and magnitudes": (
        LokrModule,
        {"factor": 2, "use_tucker": True, "weight_decompose": True},
    ),
    "LoHa with a core": (LohaModule, {"use_tucker": True}),
    "DoRA with a core": (LoConModule, {"use_tucker": True, "weight_decompose": True}),
    "DoRA of the inputs": (LoConModule, {"weight_decompose": True, "wd_on_out": False}),
}
PLACES = {
    "a convolution": ("text", "middle_block_0_in_layers_2", ["mid_block.resnets.0.conv1"]),
    "fused": (
        "flux",
        "double_blocks_0_img_attn_qkv",
        [f"transformer_blocks.0.attn.to_{one}" for one in "qkv"],
    ),
    "Wan's": ("wan-2.1", "blocks_0_self_attn_o", ["blocks.0.attn1.to_out.0"]),
}


def trained(layer, name, kind, **options):
    """The file's tensors. `layer` has the adapter afterwards."""
    module = kind(f"lora_unet_{name}", layer, **options).eval()
    module.apply_to()
    for weight in module.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    state = module.state_dict().items()
    return {f"lora_unet_{name}.{key}": tensor.detach().contiguous() for key, tensor in state}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_layers_give_what_the_trained_module_gives(tmp_path, kind, place):
    family, name, names = PLACES[place]
    pipe = (PIPELINES | NEW_PIPELINES)[family]()
    layers = [(pipe.unet if family == "text" else pipe.transformer).get_submodule(one) for one in names]
    whole = copy.deepcopy(layers[0])
    if place == "fused":
        whole = torch.nn.Linear(8, 24)
        whole.load_state_dict(
            {key: torch.cat([getattr(one, key) for one in layers]) for key in ("weight", "bias")}
        )
    inputs = torch.randn(2, *whole.weight.shape[1:])

    def outputs():
        return torch.cat([layer(inputs) for layer in layers], 1)

    before, (module, options) = outputs(), KINDS[kind]
    save_file(trained(whole, name, module, lora_dim=1, alpha=0.5, **options), tmp_path / "a.safetensors")
    with adapter_on(pipe, tmp_path / "a.safetensors"):
        torch.testing.assert_close(outputs(), whole(inputs))
        assert (outputs() - before).abs().max() > 1e-3
    torch.testing.assert_close(outputs(), before)


def at_strength(file, strength, path):
    source = DrawnByProgram(SnapshotSet.of_model(file), "python {} {out}", None)
    source.write(Average(source.line.single(0).point, strength=strength), path, None)
    return path


def test_a_trained_norm_is_applied_and_follows_the_strength(tmp_path):
    pipe, inputs = PIPELINES["text"](), torch.randn(2, 8, 3, 3)
    block = pipe.unet.mid_block.resnets[0]
    theirs, before = copy.deepcopy(block), block.norm1(inputs)
    tensors = trained(theirs.norm1, "middle_block_0_in_layers_0", NormModule)
    tensors |= trained(theirs.conv1, "middle_block_0_in_layers_2", LoConModule)
    save_file(tensors, tmp_path / "a.safetensors")
    with adapter_on(pipe, at_strength(tmp_path / "a.safetensors", 0.5, tmp_path / "b.safetensors")):
        torch.testing.assert_close(block.norm1(inputs), (before + theirs.norm1(inputs)) / 2)


def test_a_low_noise_lokr_stays_with_its_expert_under_another_name(tmp_path):
    pipe, inputs = NEW_PIPELINES["wan-2.2"](), torch.randn(2, 12)
    layer = pipe.transformer_2.blocks[0].attn1.to_q
    theirs, file = copy.deepcopy(layer), tmp_path / "rex_low_noise.safetensors"
    save_file(trained(theirs, "blocks_0_self_attn_q", LokrModule), file)
    with adapter_on(pipe, at_strength(file, 1, tmp_path / "best.safetensors")):
        torch.testing.assert_close(layer(inputs), theirs(inputs))


def test_a_lokr_of_another_base_is_refused(tmp_path):
    save_file(trained(torch.nn.Linear(16, 9), "blocks_0_self_attn_q", LokrModule), tmp_path / "a.safetensors")
    with (
        pytest.raises(PosthocError, match=r"shape \[9, 16\], and the layer \[12, 12\]. Is that its base"),
        adapter_on(NEW_PIPELINES["wan-2.1"](), tmp_path / "a.safetensors"),
    ):
        pass

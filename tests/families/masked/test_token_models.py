"""Foreign checkpoints, against the real libraries or a direct evaluation of the checkpoint's own tensors."""

import re

import pytest
import torch
import torch.nn.functional as F

import posthoc

WIDTH, DEPTH, HEADS, CODES = 8, 4, 2, 16


def close(ours, theirs):
    torch.testing.assert_close(ours.double(), theirs.double(), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("norm", ["group", "spatial"])
def test_a_diffusers_vq_model_opens(tmp_path, norm):
    from diffusers import VQModel

    theirs = VQModel(
        down_block_types=("DownEncoderBlock2D", "AttnDownEncoderBlock2D"),
        up_block_types=("AttnUpDecoderBlock2D", "UpDecoderBlock2D"),
        block_out_channels=(32, 32),
        norm_num_groups=2,
        num_vq_embeddings=CODES,
        norm_type=norm,
    ).eval()
    theirs.quantize.embedding.weight.data.normal_(std=0.3)
    theirs.save_pretrained(tmp_path / "vqvae")
    ours = posthoc.load(tmp_path).task.autoencoder
    images = torch.randint(256, (2, 3, 8, 8), dtype=torch.uint8)
    expected = ((theirs(images / 127.5 - 1).sample + 1) * 127.5).clamp(0, 255)
    assert (ours.decode(ours.encode(images)) - expected).abs().max() < 0.51


def test_a_taming_checkpoint_computes_what_transformers_port_of_it_does(cli, tmp_path):
    from transformers import JanusVQVAE, JanusVQVAEConfig

    sizes = {"embed_dim": 4, "num_embeddings": CODES, "latent_channels": 6, "num_res_blocks": 1}
    theirs = JanusVQVAE(JanusVQVAEConfig(base_channels=32, channel_multiplier=[1, 2], **sizes)).eval()
    state = {}
    for name, tensor in theirs.state_dict().items():
        tensor.add_(torch.randn_like(tensor) * 0.05)
        # The port lists the decoder's levels in the opposite order to taming's.
        state[re.sub(r"\.up\.(\d)", lambda match: f".up.{1 - int(match[1])}", name)] = tensor
    state["loss.discriminator.main.0.weight"] = torch.zeros(3)
    torch.save({"state_dict": state, "global_step": 5}, tmp_path / "last.ckpt")
    cli("convert", tmp_path / "last.ckpt", "--out", tmp_path / "model").ok()

    ours, pixels, codes = (
        posthoc.load(tmp_path / "model").task.autoencoder,
        torch.randn(2, 3, 8, 8),
        torch.randn(2, 4, 4, 4),
    )
    close(ours.latents(pixels).permute(0, 3, 1, 2), theirs.quant_conv(theirs.encoder(pixels)))
    close(ours.pixels(codes.permute(0, 2, 3, 1)), theirs.decoder(theirs.post_quant_conv(codes)))
    assert ours.config.black == -1


class Drawn:
    """Evaluates layers by name, and draws each tensor when it is first needed."""

    def __init__(self):
        self.state = {}

    def __call__(self, name, *shape, scale=0.3):
        return self.state.setdefault(name, torch.randn(shape) * scale).double()

    def conv(self, name, x, width, size=3, bias=True):
        weight = self(f"{name}.weight", width, x.shape[1], size, size, scale=0.06)
        return F.conv2d(x, weight, self(f"{name}.bias", width) if bias else None, padding=size // 2)

    def activated(self, name, x):
        return F.silu(
            F.group_norm(x, 32, self(f"{name}.weight", x.shape[1]), self(f"{name}.bias", x.shape[1]), 1e-6)
        )

    def linear(self, name, x, width, bias=True):
        return F.linear(
            x, self(f"{name}.weight", width, x.shape[-1]), self(f"{name}.bias", width) if bias else None
        )

    def norm(self, name, x, eps=1e-5):
        return F.layer_norm(x, [WIDTH], 1 + self(f"{name}.offset", WIDTH), self(f"{name}.bias", WIDTH), eps)

    def checkpoint(self):
        return {
            name.replace(".offset", ".weight"): t + name.endswith(".offset") for name, t in self.state.items()
        }


def maskgit_vqgan(net, pixels, codes):
    def residual(name, x, width):
        h = net.conv(f"{name}.conv1", net.activated(f"{name}.norm1", x), width, bias=False)
        h = net.conv(f"{name}.conv2", net.activated(f"{name}.norm2", h), width, bias=False)
        return h + (x if x.shape[1] == width else net.conv(f"{name}.nin_shortcut", h, width, 1, bias=False))

    def middle(part, x):
        return residual(f"{part}.mid.block_2", residual(f"{part}.mid.block_1", x, 64), 64)

    x = residual("encoder.down.0.block.0", net.conv("encoder.conv_in", pixels, 32, bias=False), 32)
    x = middle("encoder", residual("encoder.down.1.block.0", F.avg_pool2d(x, 2), 64))
    latents = net.conv("encoder.conv_out", net.activated("encoder.norm_out", x), 4, 1)
    x = residual("decoder.up.1.block.0", middle("decoder", net.conv("decoder.conv_in", codes, 64)), 64)
    x = net.conv("decoder.up.1.upsample.conv", F.interpolate(x, scale_factor=2), 64)
    x = net.activated("decoder.norm_out", residual("decoder.up.0.block.0", x, 32))
    net("quantize.embedding.weight", CODES, 4)
    return latents, net.conv("decoder.conv_out", x, 3)


def test_the_vqgan_that_muse_uses_maps_onto_a_vq_model(tmp_path):
    net, pixels, codes = Drawn(), torch.rand(2, 3, 8, 8), torch.randn(2, 4, 4, 4)
    latents, decoded = maskgit_vqgan(net, pixels.double(), codes.double())
    torch.save(net.checkpoint(), tmp_path / "vqgan.ckpt")
    ours = posthoc.load(tmp_path / "vqgan.ckpt").task.autoencoder
    close(ours.latents(pixels).permute(0, 3, 1, 2), latents)
    close(ours.pixels(codes.permute(0, 2, 3, 1)), decoded)
    assert ours.config.black == 0


def muse(net, tokens, condition, adapt=lambda attended, layer: attended):
    def block(name, x, layer):
        qkv = net.linear(f"{name}.attn.qkv", net.norm(f"{name}.norm1", x), 3 * WIDTH, bias=False)
        q, k, v = qkv.unflatten(-1, (3, HEADS, -1)).unbind(2)
        weights = (torch.einsum("nihd,njhd->nhij", q, k) / (WIDTH / HEADS) ** 0.5).softmax(-1)
        attended = net.linear(
            f"{name}.attn.proj", torch.einsum("nhij,njhd->nihd", weights, v).flatten(2), WIDTH
        )
        x = x + (attended if layer is None else adapt(attended, layer))
        hidden = F.gelu(net.linear(f"{name}.mlp.fc1", net.norm(f"{name}.norm2", x), 4 * WIDTH))
        return x + net.linear(f"{name}.mlp.fc2", hidden, WIDTH)

    by_class = condition.ndim == 1
    table = net("token_emb.word_embeddings.weight", CODES + 1 + 4 * by_class, WIDTH)
    x = table[torch.cat([condition[:, None] + CODES + 1, tokens], 1) if by_class else tokens]
    x = net.norm("token_emb.LayerNorm", x + net("token_emb.position_embeddings.weight", *x.shape[1:]), 1e-6)
    net.state["token_emb.position_ids"] = torch.arange(x.shape[1])[None]
    if not by_class:
        x = torch.cat([net.linear("context_embed", condition.double(), WIDTH), x], 1)
    skips = [x := block(f"in_blocks.{number}", x, number) for number in range(DEPTH // 2)]
    x = block("mid_block", x, None)
    for number in range(DEPTH // 2):
        x = net.linear(f"out_blocks.{number}.skip_linear", torch.cat([x, skips.pop()], -1), WIDTH)
        x = block(f"out_blocks.{number}", x, DEPTH // 2)
    x = net.norm("mlm_layer.ln", F.gelu(net.linear("mlm_layer.fc", net.norm("norm", x), WIDTH)))
    return (x @ table.T + net("mlm_layer.bias", 1, 1, len(table)))[:, -tokens.shape[1] :, :CODES]


def save_muse(net, folder):
    folder.mkdir(parents=True)
    torch.save(net.checkpoint(), folder / "nnet_ema.pth")
    torch.save({name: tensor * 0 for name, tensor in net.checkpoint().items()}, folder / "nnet.pth")
    return folder


def test_a_class_checkpoint_finds_its_tokenizer_in_the_assets(cli, tmp_path):
    net, tokens, labels = Drawn(), torch.randint(CODES + 1, (2, 16)), torch.tensor([1, 3])
    expected = muse(net, tokens, labels)
    command = ["convert", save_muse(net, tmp_path / "assets/ckpts/9.ckpt"), "--out", tmp_path / "model"]
    cli(*command).refused("holds no tokenizer", "--tokenizer")
    maskgit_vqgan(vqgan := Drawn(), torch.rand(1, 3, 4, 4).double(), torch.rand(1, 4, 2, 2).double())
    torch.save(vqgan.checkpoint(), tmp_path / "assets/vqgan_jax_strongaug.ckpt")
    cli(*command).refused("--heads")
    cli(*command, "--heads", HEADS).ok()
    model = posthoc.load(tmp_path / "model")
    close(model.task.main(tokens, labels), expected)
    assert len(model.task.spec.classes) == 3
    assert model.sample([0], label=2, steps=2).shape == (1, 3, 8, 8)


@pytest.mark.parametrize("shared", [False, True])
def test_a_text_checkpoint_and_its_adapter_with_the_layer_quirk(cli, runs, tmp_path, shared):
    net, adapter = Drawn(), Drawn()
    tokens, text = torch.randint(CODES + 1, (2, 16)), torch.randn(2, 5, 12)

    def adapt(attended, layer):
        rows, row = (1, 0) if shared else (DEPTH, layer)
        down = adapter("WD.weight", rows, WIDTH * 3)[row].view(WIDTH, 3)
        up = adapter("WU.weight", rows, 3 * WIDTH)[row].view(3, WIDTH)
        if shared:
            down, up = (
                down + adapter("DD.weight", DEPTH, 3)[layer],
                up + adapter("DU.weight", DEPTH, WIDTH)[layer],
            )
        return attended + F.gelu(attended @ down) @ up

    plain, adapted = muse(net, tokens, text), muse(net, tokens, text, adapt)
    options = [
        "--tokenizer",
        runs.tokenizer(),
        "--heads",
        HEADS,
        "--text-encoder",
        runs.bert(),
        "--text-length",
        5,
    ]
    cli("convert", save_muse(net, tmp_path / "1.ckpt"), *options, "--out", tmp_path / "base").ok()
    torch.save(adapter.checkpoint(), file := tmp_path / "adapter.pth")
    cli("convert", file, "--base", tmp_path / "base", "--out", tmp_path / "style").ok()
    style = posthoc.load(tmp_path / "style").task
    close(style.base.main(tokens, text), plain)
    close(style.base.main(tokens, text, style.main()), adapted)

    command = ["sample", file, "--prompt", "a 1", "--steps", 2, "--seeds", 0, "--out", tmp_path / "out"]
    cli(*command, "--base", tmp_path / "base").ok()
    cli(*command).refused("--base")
    cli(*command, "--base", runs.by_text()).refused("does not fit the base")


def test_checkpoints_that_do_not_fit_are_explained(cli, runs, tmp_path):
    muse(net := Drawn(), torch.zeros(1, 16, dtype=torch.int64), torch.randn(1, 5, 12))
    net.state["token_emb.word_embeddings.weight"] = torch.zeros(33, WIDTH)
    options = ["--tokenizer", runs.tokenizer(), "--out", tmp_path / "model"]
    cli("convert", save_muse(net, tmp_path / "1.ckpt"), *options).refused(
        "does not match", "16 codes", "32 tokens"
    )
    torch.save({"quantize.embedding.weight": torch.zeros(4, 4)}, tmp_path / "part.ckpt")
    cli("convert", tmp_path / "part.ckpt", *options).refused("lacks the tensor")
    cli("convert", tmp_path / "1.ckpt/nnet.pth", "--tokenizer", runs.bert(), *options[2:]).refused("bert")

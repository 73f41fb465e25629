"""A pickle with the structure of LongVideoGAN's first stage, and its formulas in float64, padding and all."""

import math
import pickle

import torch
import torch.nn.functional as F
from edm_pickles import Named
from snapshotfiles import edm2_modules
from torch import nn

STYLE, CHANNELS, FILTERS, TAPS, PADDING = 6, 2, 3, 20, 8
# Inputs, outputs, whether time doubles, and the size after doubling space.
TEMPORAL = [(5, 5, True, None), (5, 4, True, (5, 6)), (4, 4, False, None)]
SPATIAL = [(4, 3, False, (9, 12))]


def layer(buffers=(), **shapes):
    module = Named("Layer")
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.randn(shape)))
    for name, tensor in dict(buffers).items():
        module.register_buffer(name, tensor)
    return module


def dense(inputs, outputs):
    return layer(weight=(outputs, inputs), bias=outputs)


def magnitude():
    return layer({"magnitude_ema": torch.rand(()) + 0.5})


def block(inputs, outputs, doubles, size, span):
    shapes = {"weight_0": (inputs, inputs, span, 3, 3), "weight_1": (outputs, inputs, span, 3, 3)}
    module = layer(**shapes, weight_skip=(outputs, inputs, 1, 1, 1), bias_0=inputs, bias_1=outputs)
    module.temporal_up, module.spatial_up = doubles, bool(size)
    module.out_height, module.out_width = size or (None, None)
    for half in "01":
        module.add_module(f"affine_{half}", dense(STYLE, inputs))
        module.add_module(f"input_magnitude_ema_{half}", magnitude())
    for axis in ["temporal"] * doubles + ["spatial"] * bool(size):
        module.add_module(f"{axis}_upsample", layer({"filter": torch.tensor([1, 3, 3, 1]) / 8}))
    return module


def first_stage():
    net = Named("VideoGenerator", out_height=9, out_width=12, output_scale=0.25, temporal_padding=PADDING)
    net.spatial_input = nn.Parameter(torch.randn(1, 5, 1, 3, 3))
    net.temporal_layers = nn.ModuleList(block(*row, span=3) for row in TEMPORAL)
    net.spatial_layers = nn.ModuleList(block(*row, span=1) for row in SPATIAL)
    net.to_rgb = layer(weight=(3, 3, 1, 1, 1), bias=3)
    net.to_rgb.affine, net.to_rgb.input_magnitude_ema = dense(STYLE, 3), magnitude()
    bank = {"blur_filters": torch.rand(FILTERS, 1, TAPS), "output_scale": torch.rand(1, FILTERS, 1)}
    net.temporal_emb = layer(bank)
    net.temporal_emb.noise_channels = CHANNELS
    net.latent_mapping = mapping = layer()
    mapping.layer_0, mapping.layer_1 = dense(CHANNELS * FILTERS, STYLE), dense(STYLE, STYLE)
    for parameter in mapping.parameters():
        parameter.data *= 100
    net.temporal_downsample_latent = layer({"filter": torch.hann_window(14, periodic=False)[1:-1] / 6.5})
    net.w_to_temp_input = dense(STYLE, 5)
    return net.requires_grad_(False)


def write_pickle(path, value):
    with edm2_modules():
        path.write_bytes(pickle.dumps(value, 4))
    return path


def _lrelu(x):
    return F.leaky_relu(x, 0.2) * 2**0.5


def _linear(module, x, rate=1):
    return rate * (module.weight @ x / x.shape[1] ** 0.5 + module.bias[:, None])


def _crop(x, dim, length):
    return x.narrow(dim, (x.shape[dim] - length) // 2, length)


def _doubled(x, dim, length):
    lines, taps = x.movedim(dim, -1), torch.tensor([[[1, 3, 3, 1]]]).to(x) / 4
    doubled = F.conv_transpose1d(lines.reshape(-1, 1, lines.shape[-1]), taps, stride=2, padding=1)
    return _crop(doubled.reshape(*lines.shape[:-1], -1).movedim(-1, dim), dim, length)


def _modconv(x, weight, style):
    norm = torch.einsum("oithw,nif->nof", weight**2, style**2).sqrt()
    return F.conv3d(x * style[..., None, None], weight, padding="same") / norm[..., None, None]


def _block(module, x, w, frames):
    u = x / module.input_magnitude_ema_0.magnitude_ema.sqrt()
    h = _lrelu(_modconv(u, module.weight_0, _linear(module.affine_0, w)) + module.bias_0.view(-1, 1, 1, 1))
    h = _modconv(
        h / module.input_magnitude_ema_1.magnitude_ema.sqrt(), module.weight_1, _linear(module.affine_1, w)
    )
    h = (h + F.conv3d(u, module.weight_skip) / x.shape[1] ** 0.5) / 2**0.5
    h = _doubled(h, 2, frames) if module.temporal_up else _crop(h, 2, frames)
    if module.spatial_up:
        h = _doubled(_doubled(h, 3, module.out_height), 4, module.out_width)
    return _lrelu(h + module.bias_1.view(-1, 1, 1, 1))


def reference(net, frames):
    """White noise, and the clips that the float64 `net` makes of it."""
    lengths = [math.ceil(frames / 2**rate) + 2 * PADDING for rate in range(3)]
    noise, bank = torch.randn(2, CHANNELS, 4 * lengths[2] + TAPS - 1).double(), net.temporal_emb
    signals = (noise.unfold(2, TAPS, 1) @ bank.blur_filters[:, 0].T).mT * bank.output_scale
    w = F.normalize(signals.flatten(1, 2), dim=1) * (CHANNELS * FILTERS) ** 0.5
    ws = [
        _lrelu(
            _linear(net.latent_mapping.layer_1, _lrelu(_linear(net.latent_mapping.layer_0, w, 0.01)), 0.01)
        )
    ]
    for _ in range(2):
        ws.append(F.pad(ws[-1], (5, 5)).unfold(2, 12, 2) @ net.temporal_downsample_latent.filter)
    x = (net.spatial_input + _linear(net.w_to_temp_input, ws[2])[..., None, None]) / 2**0.5
    blocks = [*net.temporal_layers, *net.spatial_layers]
    for module, rate, length in zip(
        blocks, (2, 1, 0, 0), (lengths[1], lengths[0], frames, frames), strict=True
    ):
        x = _block(module, x, _crop(ws[rate], 2, x.shape[2]), length)
    last = net.to_rgb
    x = x * _linear(last.affine, _crop(ws[0], 2, frames))[..., None, None]
    x = F.conv3d(x / (3 * last.input_magnitude_ema.magnitude_ema).sqrt(), last.weight, last.bias)
    return noise, x / 4

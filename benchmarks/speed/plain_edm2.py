"""EDM2's network, loss and sampler in plain eager PyTorch, formula by formula, with no tuning.

It is the baseline of the speed benchmarks and the tests' reference. Its tensor names are those of posthoc's.
"""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def normalise(x, dims=None):
    dims = tuple(range(1, x.ndim)) if dims is None else dims
    count = math.prod(x.shape[dim] for dim in dims)
    return x / (1e-4 + torch.linalg.vector_norm(x, dim=dims, keepdim=True) / math.sqrt(count))


def silu(x):
    return F.silu(x) / 0.596


def mix(a, b, t):
    return torch.lerp(a, b, t) / math.sqrt((1 - t) ** 2 + t**2)


def concat(a, b, t=0.5):
    scale = math.sqrt((a.shape[1] + b.shape[1]) / ((1 - t) ** 2 + t**2))
    return torch.cat([a * (scale * (1 - t) / a.shape[1] ** 0.5), b * (scale * t / b.shape[1] ** 0.5)], dim=1)


class Features(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.register_buffer("freqs", 2 * math.pi * torch.randn(count))
        self.register_buffer("phases", 2 * math.pi * torch.rand(count))

    def forward(self, x):
        return math.sqrt(2) * torch.cos(x[:, None] * self.freqs + self.phases)


class Layer(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x, gain=1):
        if self.training:
            self.weight.data.copy_(normalise(self.weight.data))
        weight = normalise(self.weight) * (gain / math.sqrt(self.weight[0].numel()))
        return x @ weight.T if weight.ndim == 2 else F.conv2d(x, weight, padding=weight.shape[-1] // 2)


class Stage(nn.Module):
    def __init__(self, inputs, outputs, embedding, kind, heads=0):
        super().__init__()
        self.kind, self.heads, self.encoder = kind, heads, kind in ("encode", "down")
        self.emb_gain = nn.Parameter(torch.zeros(()))
        self.emb_linear = Layer(outputs, embedding)
        self.conv_res0 = Layer(outputs, outputs if self.encoder else inputs, 3, 3)
        self.conv_res1 = Layer(outputs, outputs, 3, 3)
        self.conv_skip = Layer(outputs, inputs, 1, 1) if inputs != outputs else nn.Identity()
        if heads:
            self.attn_qkv = Layer(3 * outputs, outputs, 1, 1)
            self.attn_proj = Layer(outputs, outputs, 1, 1)

    def forward(self, x, embedding):
        if self.kind in ("down", "up"):
            x = F.avg_pool2d(x, 2) if self.kind == "down" else F.interpolate(x, scale_factor=2.0)
        if self.encoder:
            x = normalise(self.conv_skip(x), (1,))
        y = self.conv_res0(silu(x)) * (1 + self.emb_linear(embedding, self.emb_gain))[:, :, None, None]
        x = mix(x if self.encoder else self.conv_skip(x), self.conv_res1(silu(y)), 0.3)
        if self.heads:
            qkv = self.attn_qkv(x).reshape(len(x), self.heads, -1, 3, x.shape[2] * x.shape[3])
            q, k, v = normalise(qkv, (2,)).unbind(3)
            weights = (q.mT @ k / math.sqrt(q.shape[2])).softmax(-1)
            x = mix(x, self.attn_proj((v @ weights.mT).reshape(x.shape)), 0.3)
        return x.clamp(-256, 256)


class PlainUNet(nn.Module):
    def __init__(self, size, colours, classes, channels, multipliers, blocks, attention, head_channels=64):
        super().__init__()
        widths = [channels * multiplier for multiplier in multipliers]
        wide = max(widths)
        self.out_gain = nn.Parameter(torch.zeros(()))
        self.emb_fourier = Features(widths[0])
        self.emb_noise, self.emb_label = Layer(wide, widths[0]), Layer(wide, classes)
        self.enc, self.dec = nn.ModuleDict(), nn.ModuleDict()
        self.out_conv = Layer(colours, widths[0], 3, 3)
        levels = [
            (f"{size >> i}x{size >> i}", w, w // head_channels * (size >> i in attention))
            for i, w in enumerate(widths)
        ]
        skips = [widths[0]]
        self.enc[f"{levels[0][0]}_conv"] = Layer(widths[0], colours + 1, 3, 3)
        for level, (name, width, heads) in enumerate(levels):
            if level:
                self.enc[f"{name}_down"] = Stage(skips[-1], skips[-1], wide, "down")
                skips.append(skips[-1])
            for block in range(blocks):
                self.enc[f"{name}_block{block}"] = Stage(skips[-1], width, wide, "encode", heads)
                skips.append(width)
        now = skips[-1]
        for level, (name, width, heads) in enumerate(reversed(levels)):
            if level:
                self.dec[f"{name}_up"] = Stage(now, now, wide, "up")
            else:
                self.dec[f"{name}_in0"] = Stage(now, now, wide, "decode", now // head_channels)
                self.dec[f"{name}_in1"] = Stage(now, now, wide, "decode")
            for block in range(blocks + 1):
                self.dec[f"{name}_block{block}"] = Stage(now + skips.pop(), width, wide, "decode", heads)
                now = width

    def forward(self, x, level, label):
        label = self.emb_label(label * math.sqrt(label.shape[1]))
        embedding = silu(mix(self.emb_noise(self.emb_fourier(level)), label, 0.5))
        first, *stages = self.enc.values()
        skips = [first(torch.cat([x, torch.ones_like(x[:, :1])], dim=1))]
        for stage in stages:
            skips.append(stage(skips[-1], embedding))
        x = skips[-1]
        for name, stage in self.dec.items():
            x = stage(concat(x, skips.pop()) if "block" in name else x, embedding)
        return self.out_conv(x, self.out_gain)


class PlainDenoiser(nn.Module):
    def __init__(self, *shape, **architecture):
        super().__init__()
        self.unet = PlainUNet(*shape, **architecture)
        self.logvar_fourier, self.logvar_linear = Features(128), Layer(1, 128)

    def forward(self, noisy, sigma, label):
        level, sigma = sigma.log() / 4, sigma[:, None, None, None]
        variance = sigma**2 + 0.25
        output = self.unet(noisy / variance.sqrt(), level, label)
        return 0.25 / variance * noisy + 0.5 * sigma / variance.sqrt() * output

    def loss(self, clean, label, sigma, noise):
        """Summed over elements and averaged over the batch."""
        denoised = self(clean + sigma[:, None, None, None] * noise, sigma, label)
        logvar = self.logvar_linear(self.logvar_fourier(sigma.log() / 4))[:, :, None, None]
        weight = ((sigma**2 + 0.25) / (0.5 * sigma) ** 2)[:, None, None, None]
        return (weight / logvar.exp() * (denoised - clean) ** 2 + logvar).sum() / len(clean)


def heun(denoise, noise, steps, sigma_min=0.002, sigma_max=80, rho=7):
    roots = torch.linspace(sigma_max ** (1 / rho), sigma_min ** (1 / rho), steps)
    x = noise * sigma_max
    for now, then in pairwise([*(roots**rho).tolist(), 0]):
        slope = (x - denoise(x, now)) / now
        trial = x + (then - now) * slope
        x = x + (then - now) * (slope + (trial - denoise(trial, then)) / then) / 2 if then else trial
    return x

"""Pickles with the structure of EDM's, around networks of ours."""

import pickle

import torch
from snapshotfiles import EasyDict, Persistent, edm2_modules
from torch import nn

from posthoc.families.diffusion.edm_unet import FAMILIES, Block, EdmUNet
from posthoc.families.diffusion.unet import UNetShape

STUDENT = {"S": 3, "rho": 5.0, "sigma_min": 0.01, "sigma_max": 20.0}


class Named(Persistent):
    def __init__(self, class_name, **attributes):
        super().__init__()
        self.__dict__.update(attributes, class_name=class_name)

    def __reduce__(self):
        rebuild, (facts,) = super().__reduce__()
        return rebuild, (facts | {"class_name": self.class_name},)


def random_unet(family):
    sizes = UNetShape(channels=8, multipliers=(2, 1), blocks=1, attention=(4,), head_channels=4)
    unet = EdmUNet(FAMILIES[family], sizes, (1, 8, 8), 10).eval()
    for parameter in unet.parameters():
        nn.init.normal_(parameter, std=0.2)
    return unet


def mirrored(module, class_name=None):
    mirror = Named(class_name or type(module).__name__)
    for name in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
        setattr(mirror, name, getattr(module, name).copy())
    for name, child in module.named_children():
        mirror.add_module(name, mirrored(child))
    if isinstance(module, Block):
        mirror.num_heads = module.heads
    return mirror


def write_edm(path, unet, precond="EDMPrecond", loss=None, change=None):
    network = Named(precond, img_resolution=8, img_channels=1, label_dim=10, sigma_data=0.5)
    network.model = mirrored(unet, "SongUNet" if unet.family.song else "DhariwalUNet")
    network.model.register_module("map_augment", Named("Linear"))
    network.model.map_augment.weight = nn.Parameter(torch.ones(8, 9))
    getattr(network.model.enc, "4x4_down").conv0.register_buffer("resample_filter", unet.family.filter)
    if change:
        change(network)
    with edm2_modules():
        path.write_bytes(pickle.dumps(EasyDict(ema=network, loss_fn=Named("Loss", **loss or {})), 4))
    return path

import json

import pytest
import torch
from datafiles import write_video
from edm_pickles import Named
from gan_runs import moving_squares
from long_video_pickles import first_stage, layer, magnitude, write_pickle
from safetensors.torch import load_file
from torch import nn

from posthoc import load
from posthoc.data.types import DataSpec
from posthoc.families.long_video.enlarger import AliasFreeConfig, AliasFreeGenerator
from posthoc.methods.pixels import from_pixels, to_pixels
from posthoc.seeding import derive_seed

LATENT, SMALL = torch.randn(1, 3), torch.randn(1, 3, 4, 9, 12)


def test_it_matches_upstream(long_video_files):
    generator = load(long_video_files / "sres.pkl").task.main.requires_grad_(False)
    stored = load_file(long_video_files / "sres.safetensors")
    clips = generator(stored["z"], from_pixels(stored["low"]))
    assert (clips[..., ::5, ::5] - stored["video_sparse"]).abs().max() < 1e-4
    assert (clips[0, :, 0] - stored["frame"]).abs().max() < 1e-4


def ours():
    """Doubles the clips of `first_stage`."""
    spec = DataSpec(channels=3, height=18, width=24, source=(3, 9, 12))
    config = AliasFreeConfig(widths=(5, 4, 3), style_dim=4, margin=2)
    return AliasFreeGenerator(config, spec, latent_dim=3, context=1).requires_grad_(False)


def with_parameters_of(module, buffers=()):
    mirror = layer(buffers)
    mirror.weight, mirror.bias = module.weight, module.bias
    return mirror


def as_upstream(generator):
    """The same network with LongVideoGAN's structure and names. It gets random magnitudes."""
    sizes = {"hr_height": 18, "hr_width": 24, "lr_height": 9, "lr_width": 12}
    net = Named("VideoGenerator", **sizes, temporal_context=1, margin_size=2, fourfeats=False)
    net.SG3 = inner = layer()
    inner.mapping, inner.synthesis = layer({"w_avg": torch.zeros(4)}), Named("Synthesis", output_scale=0.25)
    inner.mapping.fc0, inner.mapping.fc1 = map(with_parameters_of, generator.mapping.layers)
    inner.resamples = nn.ModuleList(layer({"filter": one.condition.filter}) for one in generator.layers)
    for number, one in enumerate(generator.layers):
        buffers = dict(magnitude().named_buffers())
        one.log_magnitude.copy_(buffers["magnitude_ema"].sqrt().log())
        mirror = with_parameters_of(one, buffers | dict((one.activation or layer()).named_buffers()))
        mirror.affine = with_parameters_of(one.affine)
        height, width = (one.activation or generator).size
        inner.synthesis.add_module(f"L{number}_{width}_{height}_{len(one.bias)}", mirror)
    return net


def test_the_two_pickles_are_chained_scored_and_stored(cli, tmp_path):
    generator = ours()
    first = write_pickle(tmp_path / "lres.pkl", first_stage())
    second = write_pickle(tmp_path / "sres.pkl", as_upstream(generator))
    alone = load(first)
    with torch.no_grad():
        small = torch.cat([*alone.task.raw_segments([7], {}, alone.settings, 42)], 2)
    whole = to_pixels(generator(alone.task.noise([derive_seed(7, "then")]).normal("latent", 3), small))
    cli("convert", first, "--then", second, "--out", tmp_path / "both").ok()
    assert (load(tmp_path / "both").sample([7], frames=40).int() - whole).abs().max() <= 1
    for number, clip in enumerate(moving_squares(3, 6)):
        write_video(tmp_path / f"clips/{number}.mp4", clip)
    scores = json.loads(cli("eval", second, "--ref", tmp_path / "clips", "--images", 4, "--json").ok().out)
    assert scores["fit"] > 0


def test_an_average_of_checkpoints_opens_again(cli, tmp_path):
    (tmp_path / "in").mkdir()
    generators = [ours(), ours()]
    for number, generator in enumerate(generators, 1):
        write_pickle(tmp_path / f"in/ckpt-{5000 * number:08d}-G-ema.pkl", as_upstream(generator))
    cli("reconstruct", "--indir", tmp_path / "in", "--outdir", tmp_path / "out", "--last", 2).ok()
    first, second = (generator.state_dict() for generator in generators)
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    for name in (name for name in mean if name.endswith("log_magnitude")):
        mean[name] = (((2 * first[name]).exp() + (2 * second[name]).exp()) / 2).log() / 2
    generators[0].load_state_dict(mean)
    (output,) = (tmp_path / "out").iterdir()
    assert (load(output).task.main(LATENT, SMALL) - generators[0](LATENT, SMALL)).abs().max() < 1e-4


def first_layer(net):
    return next(net.SG3.synthesis.children())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: setattr(net, "fourfeats", True), "fourfeats"),
        (lambda net: setattr(net, "margin_size", 3), "another size or other filters"),
        (lambda net: setattr(net, "lr_width", 100), "power of two"),
        (
            lambda net: setattr(first_layer(net), "weight", nn.Parameter(torch.ones(4096, 1))),
            "fewer channels",
        ),
        (lambda net: net.__dict__.update(hr_width=12 << 20, hr_height=9 << 20), "its last layer"),
        (lambda net: first_layer(net).down_filter.fill_(1 / 12), "another size or other filters"),
        (lambda net: first_layer(net).magnitude_ema.fill_(0), "must be above 0"),
        (lambda net: setattr(net.SG3.synthesis, "output_scale", 1), "output_scale"),
        (lambda net: delattr(net.SG3, "mapping"), "SG3.mapping"),
        (lambda net: delattr(first_layer(net), "affine"), "lacks 'layers.0.affine"),
    ],
)
def test_other_generators_are_refused_by_name(cli, tmp_path, change, message):
    change(net := as_upstream(ours()))
    cli("sample", write_pickle(tmp_path / "net.pkl", net), "--out", tmp_path / "out").refused(message)

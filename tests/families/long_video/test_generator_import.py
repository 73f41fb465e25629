import json

import pytest
import torch
from datafiles import write_video
from gan_runs import moving_squares
from long_video_pickles import first_stage, reference, write_pickle
from PIL import Image
from safetensors.torch import load_file

from posthoc import load


def test_the_first_stage_matches_upstream(long_video_files):
    generator = load(long_video_files / "lres.pkl").task.main
    stored = load_file(long_video_files / "lres.safetensors")
    assert (generator(stored["noise"], 5) - stored["video"]).abs().max() < 1e-4
    assert (generator(stored["noise_long"], 70)[:, :, [0, 35, 69]] - stored["video_long"]).abs().max() < 1e-4


@pytest.mark.parametrize("frames", [1, 6, 16])
def test_the_first_stage_follows_the_formulas(tmp_path, frames):
    net = first_stage()
    generator = load(write_pickle(tmp_path / "net.pkl", net)).task.main
    noise, clips = reference(net.double(), frames)
    assert clips.std() > 0.05
    assert (generator(noise.float(), frames) - clips).abs().max() < 1e-4


def test_a_url_is_sampled_scored_and_converted(cli, hub, tmp_path):
    hub.plain["/a_lres.pkl"] = write_pickle(tmp_path / "net.pkl", first_stage()).read_bytes()
    url = f"{hub.url}/a_lres.pkl"
    cli("sample", url, "--seeds", 3, "--frames", 40, "--format", "gif", "--out", tmp_path).ok()
    assert (Image.open(tmp_path / "000003.gif").size, Image.open(tmp_path / "000003.gif").n_frames) == (
        (12, 9),
        40,
    )
    for number, clip in enumerate(moving_squares(3, 128)):
        write_video(tmp_path / f"clips/{number}.mp4", clip)
    scores = json.loads(cli("eval", url, "--ref", tmp_path / "clips", "--images", 3, "--json").ok().out)
    assert scores["samples"] == 3
    load(url).save(tmp_path / "model")
    assert torch.equal(*(load(name).sample([0], frames=3) for name in (url, tmp_path / "model")))


def test_an_average_of_checkpoints_opens_again(cli, tmp_path):
    (tmp_path / "in").mkdir()
    nets = [first_stage() for _ in range(3)]
    for number, net in enumerate(nets, 1):
        write_pickle(tmp_path / f"in/ckpt-{5000 * number:08d}-G-ema.pkl", net)
    training = write_pickle(tmp_path / "in/ckpt-00015000-train.pkl", {"G": nets[0], "D": nets[1]})
    cli("reconstruct", "--indir", tmp_path / "in", "--outdir", tmp_path / "out", "--last", 2).ok()
    other = nets[1].state_dict()
    nets[0].load_state_dict(
        {name: (other[name] + tensor) / 2 for name, tensor in nets[2].state_dict().items()}
    )
    noise, clips = reference(nets[0].double(), 4)
    (output,) = (tmp_path / "out").iterdir()
    assert (load(output).task.main(noise.float(), 4) - clips).abs().max() < 1e-4
    cli("sample", training, "--out", tmp_path / "clips").refused("G-ema.pkl")


def widened(net):
    net.spatial_input.data = net.spatial_input.data.repeat(1, 1, 1, 1, 1000)
    for module in net.modules():
        module.out_width = None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.spatial_layers[0].spatial_upsample.filter.fill_(0.25), "[1, 3, 3, 1]"),
        (lambda net: net.to_rgb.input_magnitude_ema.magnitude_ema.fill_(-1), "must be above 0"),
        (lambda net: setattr(net.temporal_layers[1], "out_width", 4), "crops 'temporal_layers.1'"),
        (lambda net: setattr(net, "out_height", 10**9), "crops 'video'"),
        (lambda net: setattr(net.temporal_layers[0], "temporal_up", False), "doubles time"),
        (lambda net: setattr(net.spatial_layers[0].bias_1, "data", torch.ones(4096)), "not of its width"),
        (widened, "8,192 each way"),
        (lambda net: setattr(net, "output_scale", 1), "scales its output"),
        (lambda net: delattr(net, "temporal_emb"), "temporal_emb"),
        (lambda net: delattr(net.to_rgb, "affine"), "lacks 'to_colors.affine"),
    ],
)
def test_other_generators_are_refused_by_name(cli, tmp_path, change, message):
    change(net := first_stage())
    cli("sample", write_pickle(tmp_path / "net.pkl", net), "--out", tmp_path / "out").refused(message)

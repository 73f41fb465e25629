import io
import json
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pipelines import pictures, tiny_vae

from posthoc.errors import PosthocError, PosthocWarning
from posthoc.families.diffusion.edm2_import import edm2_blueprint
from posthoc.methods.solvers import solve
from posthoc.models.open import load, open_run, source_of
from posthoc.seeding import Noise

TINY = [
    *("model.channels=8", "model.multipliers=[1]", "model.blocks=1", "model.attention=[]", "sample.steps=2"),
    *("train.samples=32", "train.batch=8", "schedule.warmup=0", "preview.every=32", "preview.count=2"),
    "data.holdout=0",
]
EDM2_MEAN = torch.tensor([5.81, 3.25, 0.12, -2.15]).view(4, 1, 1)
EDM2_STD = torch.tensor([4.17, 4.62, 3.71, 3.28]).view(4, 1, 1)


@pytest.fixture(scope="module")
def vae(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vae")
    tiny_vae(levels=4).save_pretrained(folder)
    return folder


@pytest.fixture
def no_hub(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def latent_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "latents.zip", "w") as archive:
        for number in range(8):
            np.save(file := io.BytesIO(), torch.cat([torch.randn(4, 2, 2), torch.rand(4, 2, 2)]).numpy())
            archive.writestr(f"00000/img-mean-std-{number:08d}.npy", file.getvalue())
        archive.writestr("dataset.json", json.dumps({"labels": None}))
    return tmp_path / "latents.zip"


def test_images_train_as_cached_latents_at_the_deviation_the_denoiser_expects(cli, tmp_path, vae):
    run, images = tmp_path / "run", pictures(tmp_path / "images", size=16)
    command = ["train", "diffusion", *TINY, f"data.path={images}", "data.resolution=16", f"model.vae={vae}"]
    cli(*command, "sweep.enabled=false", "--out", run).ok()
    cli(*command, "sweep.enabled=false", "train.samples=48", "--out", run).ok()
    cli("export", run, "--to", "safetensors", "--out", tmp_path / "model").ok()

    model = load(tmp_path / "model")
    assert model.sample([0, 1]).shape == (2, 3, 16, 16) and list((run / "previews").iterdir())
    assert torch.equal(model.sample([0, 1]), load(run).sample([0, 1]))
    posterior = model.task.prepare(open_run(run).data()).reference.load([*range(12)] * 50)["latent"]
    std, mean = torch.std_mean(model.task.latents.draw(posterior, Noise.of(range(600))), dim=(0, 2, 3))
    assert mean.abs().max() < 0.04 and (std - 0.5).abs().max() < 0.03

    moved = tiny_vae(levels=4)
    moved.quant_conv.bias.data += 1
    moved.save_pretrained(vae)
    cli(*command, "sweep.enabled=false", "train.samples=64", "--out", run).refused("has changed")


def test_a_latent_zip_trains_without_its_vae_and_samples_once_there_is_one(
    cli, tmp_path, latent_zip, vae, no_hub, monkeypatch
):
    run = tmp_path / "run"
    trained = cli(
        "train", "diffusion", *TINY, f"data.path={latent_zip}", "data.resolution=null", "--out", run
    )
    assert "without previews or a sweep" in trained.ok().err and "sd-vae-ft-mse" in trained.err
    assert not list(run.glob("previews/*")) and not (run / "sweep.json").exists()
    cli("sample", run, "--seeds", "0", "--out", tmp_path / "samples").refused("--set vae=FOLDER")
    monkeypatch.undo()
    cli("sample", run, "--seeds", "0", "--out", tmp_path / "samples", "--set", f"vae={vae}").ok()

    posterior = torch.cat([torch.randn(3, 4, 2, 2), torch.zeros(3, 4, 2, 2)], dim=1)
    drawn = load(run).task.latents.draw(posterior, Noise.of(range(3)))
    torch.testing.assert_close(drawn, (posterior[:, :4] - EDM2_MEAN) * 0.5 / EDM2_STD)


def pickled(encoder="StabilityVAEEncoder", **encoder_kwargs):
    sizes = {"img_resolution": 2, "img_channels": 4, "label_dim": 0, "model_channels": 8}
    shape = {"channel_mult": [1], "num_blocks": 1, "attn_resolutions": []}
    return SimpleNamespace(init_kwargs=sizes | shape, encoder_name=encoder, encoder_kwargs=encoder_kwargs)


@pytest.mark.parametrize(("final_mean", "final_std"), [(0, 0.5), (0.25, 2.0)])
def test_an_edm2_latent_network_is_decoded_with_its_normalisation(tmp_path, vae, final_mean, final_std):
    tiny_vae(levels=4).save_pretrained(vae)
    network = pickled(
        vae_name=str(vae), **({"final_mean": final_mean, "final_std": final_std} if final_mean else {})
    )
    model = source_of(tmp_path).build(edm2_blueprint(network, tmp_path)).with_settings(steps=3)
    with torch.no_grad():
        start = model.task.noise([0, 1]).normal("start", 4, 2, 2)
        x = solve(lambda x, sigma: model.task.main(x, torch.full((2,), sigma)), start, model.settings)
        decoded = tiny_vae(levels=4).decode((x - final_mean) * EDM2_STD / final_std + EDM2_MEAN).sample
    assert (model.sample([0, 1]) - decoded.clamp(0, 1) * 255).abs().max() <= 0.51


def test_a_guide_needs_latents_of_the_models_scale(tmp_path, vae):
    blueprint = edm2_blueprint(pickled(vae_name=str(vae)), tmp_path)

    def guided(**changes):
        guide = source_of(tmp_path).build(blueprint | {"model": blueprint["model"] | changes})
        return replace(source_of(tmp_path).build(blueprint), guide=guide).sample([0], guidance=2, steps=1)

    doubled = (2 * EDM2_STD).flatten().tolist()
    assert len(guided(sigma_data=1, latent_std=doubled)) == 1
    with pytest.raises(PosthocError, match="sigma_data 1, and the model's"):
        guided(sigma_data=1)
    with pytest.warns(PosthocWarning, match="normalised otherwise"):
        guided(latent_std=doubled)


def test_an_unknown_encoder_is_refused(tmp_path):
    with pytest.raises(PosthocError, match="encoder Wavelets"):
        edm2_blueprint(pickled("Wavelets"), tmp_path)
    with pytest.raises(PosthocError, match="built with 'tiles'"):
        edm2_blueprint(pickled(tiles=2), tmp_path)

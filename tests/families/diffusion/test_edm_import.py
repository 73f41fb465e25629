import json

import pytest
import torch
import torch.nn.functional as F
from edm_pickles import STUDENT, Named, random_unet, write_edm
from safetensors.torch import load_file

from posthoc import PosthocError, load
from posthoc.families.diffusion.edm2_import import edm2_blueprint
from posthoc.families.diffusion.edm_unet import FAMILIES, EdmUNet
from posthoc.families.diffusion.unet import UNetShape
from posthoc.methods.pixels import to_pixels
from posthoc.weights.nvidia_pickles import Network

SWEEP = ["--ref", "digits", "--budget", 48, "--feature-size", 4, "sweep.final_images=10"]
SWEEP += ["sweep.pictures=1", "sweep.reference_images=50"]


@pytest.mark.parametrize("name", ["ddpmpp", "ncsnpp", "adm", "adm-student"])
def test_the_denoiser_matches_upstream(edm_files, name):
    denoiser, stored = load(edm_files / f"{name}.pkl").task.main, load_file(edm_files / f"{name}.safetensors")
    label = stored.get("label")
    label = label if label is None or label.ndim == 2 else F.one_hot(label, 10).float()
    for key, given in {"denoised": label, "denoised_no_label": None}.items():
        if key == "denoised" or label is not None:
            assert (denoiser(stored["x"], stored["sigma"], given) - stored[key]).abs().max() < 1e-4


def test_the_forks_student_has_its_own_grid(edm_files):
    student = load(edm_files / "adm-student.pkl")
    assert (student.settings.solver, student.calls, student.settings.sigma_max) == ("euler", 8, 80)
    assert load(edm_files / "adm.pkl").settings.solver == "heun"


@pytest.mark.parametrize(
    ("family", "sizes", "side", "classes", "published"),
    [
        ("ddpm++", (128, (2, 2, 2), 4, (16,)), 32, 10, 55_735_299 - 9 * 128),  # less the augmentation's map
        ("ncsn++", (128, (1, 2, 2, 2), 4, (16,)), 64, 0, 62_761_091 - 9 * 256),
        ("adm", (192, (1, 2, 3, 4), 3, (32, 16, 8)), 64, 1000, 295_899_267),
    ],
)
def test_the_released_sizes_have_the_published_parameters(family, sizes, side, classes, published):
    shape = UNetShape(**dict(zip(("channels", "multipliers", "blocks", "attention"), sizes, strict=True)))
    with torch.device("meta"):
        unet = EdmUNet(FAMILIES[family], shape, (3, side, side), classes)
    assert sum(parameter.numel() for parameter in unet.parameters()) == published


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pickle_opens_and_saves_as_a_model_folder(tmp_path, family):
    unet = random_unet(family)
    model = load(write_edm(tmp_path / "net.pkl", unet)).with_settings(steps=2)
    inputs = torch.randn(2, 1, 8, 8), torch.tensor([-0.5, 0.3]), torch.eye(10)[:2]
    assert torch.equal(model.task.main.unet(*inputs), unet(*inputs))
    model.save(tmp_path / "model")
    assert torch.equal(load(tmp_path / "model").sample(range(2)), model.sample(range(2)))


def test_a_student_takes_euler_steps_on_its_grid(tmp_path):
    load(write_edm(tmp_path / "net.pkl", random_unet("adm"), loss=STUDENT)).save(tmp_path / "model")
    student = load(tmp_path / "model")
    levels = [20, ((20**0.2 + 0.01**0.2) / 2) ** 5, 0.01]
    x = 20 * student.task.noise([0]).normal("start", 1, 8, 8)
    for level, lower in zip(levels, [*levels[1:], 0], strict=True):
        denoised = student.task.main(x, torch.tensor([float(level)]), torch.eye(10)[:1])
        x = denoised + lower / level * (x - denoised)
    assert (student.sample([0]).int() - to_pixels(x)).abs().max() <= 1
    with pytest.raises(PosthocError, match="should be 'euler'"):
        student.sample([0], solver="heun")


@pytest.mark.parametrize(("ending", "loss"), [("", None), ("-0.100", STUDENT)])
def test_a_folder_of_snapshots_is_swept(cli, tmp_path, ending, loss):
    for kimg in (128, 256):
        last = write_edm(tmp_path / f"network-snapshot-{kimg:06d}{ending}.pkl", random_unet("adm"), loss=loss)
    assert torch.equal(load(tmp_path).sample([0], steps=2), load(last).sample([0], steps=2))
    cli("sweep", tmp_path, *SWEEP, *([] if loss else ["sample.steps=1"])).ok()
    stored = json.loads((tmp_path / "best/config.json").read_text())["sample"]
    assert load(tmp_path).sample([0]).shape == (1, 1, 8, 8)
    if loss:
        assert [stored[key] for key in ("steps", "rho", "sigma_min", "sigma_max")] == [*STUDENT.values()]


def block(network, name="4x4_down"):
    return getattr(network.model.enc, name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precond": "VPPrecond"}, "preconditioner VPPrecond"),
        ({"precond": "iDDPMPrecond"}, "preconditioner iDDPMPrecond"),
        ({"change": lambda n: n.model.enc.add_module("4x4_aux_skip", Named("Conv2d"))}, "'aux_skip' layers"),
        ({"change": lambda n: block(n).conv0.resample_filter[0, 0, 0].zero_()}, "resampling filter"),
        ({"change": lambda n: setattr(block(n, "4x4_block0"), "num_heads", 2)}, "into heads"),
        ({"change": lambda n: delattr(n.model, "map_layer0")}, "map_layer0"),
        ({"change": lambda n: delattr(block(n), "conv1")}, "lacks 'unet.enc.4x4_down.conv1"),
    ],
)
def test_other_networks_are_refused_by_name(cli, tmp_path, arguments, message):
    path = write_edm(tmp_path / "net.pkl", random_unet("ddpm++"), **arguments)
    cli("sample", path, "--out", tmp_path / "out").refused(message)


def test_edm2s_dropout_sizes_are_ignored(tmp_path):
    sizes = {"img_resolution": 8, "img_channels": 1, "label_dim": 0}
    forked, plain = (Network({}, sizes | more, None, {}) for more in ({"dout_resolutions": [16, 8]}, {}))
    assert edm2_blueprint(forked, tmp_path) == edm2_blueprint(plain, tmp_path)

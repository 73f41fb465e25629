"""Opening any pipeline, and drawing with its own code."""

import copy
import json
import re
import shutil

import numpy as np
import pytest
import torch
from hub import files_of
from new_pipelines import NEW_PIPELINES
from pipelines import PIPELINES, SMALL, pixel_pipeline, saved, text_pipeline
from safetensors.torch import save_file

import posthoc
from posthoc.errors import PosthocError
from posthoc.families.pipelines.denoiser import PipelineDenoiser
from posthoc.families.pipelines.drawing import Drawer
from posthoc.families.pipelines.exporting import call_lines, scheduler_lines
from posthoc.families.pipelines.opening import open_pipeline
from posthoc.families.pipelines.settings import DrawSettings
from posthoc.families.pipelines.stock import stock_schedulers
from posthoc.methods.fitting.fit import fit
from posthoc.methods.fitting.levels import first_guess

WIRING = {
    "pixel": (1, "fixed"),
    "text": (2, "second half"),
    "sdxl": (2, "second half"),
    "flux": (1, "fixed"),
    "wan": (2, "second call"),
    "pixart": (2, "second half"),
}


@pytest.mark.parametrize("kind", [*WIRING, "sd3-without-t5"])
def test_a_seed_gives_the_pipelines_own_picture_in_any_batch(runs, kind):
    model = posthoc.load(saved(runs, kind)[0]).with_settings(scheduler="own", steps=2, **SMALL.get(kind, {}))
    text = {} if kind == "pixel" else {"prompt": "a cat"}
    arguments = model.task.drawer.arguments(model.settings) | text
    theirs = PIPELINES[kind]()(**arguments, generator=torch.Generator().manual_seed(7), output_type="np")[0]
    ours = model.sample([3, 7], **text)[1].movedim(0, -1)
    assert np.abs(theirs[0] * 255 - ours.numpy()).max() < 0.6


def five_stock_steps(denoiser, settings, prompts):
    """A teacher on the levels of DDIM or Euler, and the settings that make diffusers take those steps."""
    name = "ddim" if denoiser.noise_levels.kind == "betas" else "euler"
    stock = settings.replace(scheduler=name, steps=5)
    levels = [*map(denoiser.noise_levels.level, denoiser.drawer.watch(stock).timesteps), 0.0]
    return denoiser.teacher(denoiser.path(range(4), prompts, levels), levels), stock


@pytest.mark.parametrize("kind", ["flux", "wan", "pixart"])
def test_a_teacher_of_few_steps_draws_what_diffusers_does_on_its_levels(kind, monkeypatch):
    # diffusers starts a flow at time 1, whose level is infinite. Random weights tell that from 0.999.
    monkeypatch.setattr("posthoc.families.pipelines.scheduler._LAST_FLOW_TIME", 1 - 1e-5)
    drawer, settings = Drawer(PIPELINES[kind]()), DrawSettings(**SMALL.get(kind, {}))
    denoiser, prompts = PipelineDenoiser(drawer, settings, batch=3), ["a cat", "a dog"] * 2
    teacher, stock = five_stock_steps(denoiser, settings, prompts)
    theirs = drawer.draw(range(4), prompts, stock).float()
    assert (denoiser.decode(teacher.final, prompts) - theirs).abs().mean() < 0.02


@pytest.mark.parametrize("kind", WIRING)
def test_the_pipeline_takes_the_steps_that_were_fitted_at_their_cost(kind):
    drawer, settings = Drawer(PIPELINES[kind]()), DrawSettings(**SMALL.get(kind, {}))
    denoiser, prompts = PipelineDenoiser(drawer, settings, batch=3), ["a cat", "a dog"] * 2
    assert (denoiser.wiring.passes, denoiser.wiring.guidance) == WIRING[kind]
    assert denoiser.wiring.tokens_in_rows == (kind == "flux")

    teacher, stock = five_stock_steps(denoiser, settings, prompts)
    if kind == "flux":  # Our own first time must be near enough to diffusers'.
        theirs = drawer.draw(range(4), prompts, stock).float()
        assert (denoiser.decode(teacher.final, prompts) - theirs).abs().mean() < 0.3

    plan = first_guess(teacher, (denoiser.wiring.passes > 1, False))
    made = fit(lambda x, level, guided: denoiser.predict(x, level, guided, prompts), teacher, plan)
    fitted, batches = settings.replace(fitted=made.fitted, wiring=denoiser.wiring), []
    with drawer.main.register_forward_hook(lambda _, inputs, output: batches.append(len(output[0]))):
        drawn = drawer.draw(range(4), prompts, fitted)
    assert (drawn.float() - denoiser.decode(made.final, prompts)).abs().max() <= 1
    assert drawer.calls(fitted) == made.fitted.calls and (
        kind == "pixel" or sum(batches) == 4 * made.fitted.calls
    )


def test_a_step_without_guidance_has_the_prompt_and_prompts_are_encoded_once():
    drawer, encoded = Drawer(PIPELINES["sdxl"]()), []
    guided, plain = (PipelineDenoiser(drawer, DrawSettings(guidance=weight), 2) for weight in (5, 1))
    x, prompts = 2 * guided.noise([0, 1]), ["a cat", "a dog"]
    expected = plain.predict(x, 2.0, False, prompts)[0]
    torch.testing.assert_close(guided.predict(x, 2.0, False, prompts)[0], expected, atol=1e-4, rtol=0)
    with drawer.pipe.text_encoder.register_forward_hook(lambda *_: encoded.append(1)):
        main, weaker = guided.predict(x, 2.0, True, prompts)
    assert not encoded and (main - expected).abs().max() > 1e-3
    torch.testing.assert_close(4 * (weaker - main), main - expected, atol=1e-4, rtol=0)


def test_only_an_fp16_variant_is_fetched_and_opened_as_it_is_stored(hub, tmp_path):
    text_pipeline().to(torch.float16).save_pretrained(tmp_path, variant="fp16")
    hub.publish(files_of(tmp_path) | {"unet/diffusion_pytorch_model.non_ema.safetensors": b"no"})
    assert open_pipeline("me/model").pipe.unet.dtype == torch.float16
    assert not [name for name in hub.sent if "non_ema" in name]
    ours = posthoc.load("me/model", device="cpu").sample([0], prompt="a cat", steps=2)
    whole = Drawer(text_pipeline()).draw([0], ["a cat"], DrawSettings(steps=2))
    assert (ours.float() - whole).abs().mean() < 1


def in_wans_own_names(transformer):
    renamed = {
        "condition_embedder.time_embedder.linear_1": "time_embedding.0",
        "condition_embedder.time_embedder.linear_2": "time_embedding.2",
        "condition_embedder.text_embedder.linear_1": "text_embedding.0",
        "condition_embedder.text_embedder.linear_2": "text_embedding.2",
        "condition_embedder.time_proj": "time_projection.1",
        **{"attn1": "self_attn", "attn2": "cross_attn", "to_out.0": "o", "to_": "", "norm2": "norm3"},
        **{"net.0.proj": "0", "net.2": "2", "proj_out": "head.head", ".scale_shift_table": ".modulation"},
        "scale_shift_table": "head.modulation",
    }
    tensors = transformer.state_dict()
    for old, new in renamed.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def test_a_single_file_takes_the_rest_from_the_pipeline_beside_it(runs, tmp_path):
    folder, pipe = shutil.copytree(saved(runs, "wan")[0], tmp_path / "wan"), PIPELINES["wan"]()
    pipe.transformer.proj_out.bias.data += 1
    tensors, settings = in_wans_own_names(pipe.transformer), SMALL["wan"] | {"steps": 1}
    save_file(tensors, file := folder / "mine.safetensors")
    ours = posthoc.load(file).sample([0], prompt="a cat", **settings)
    assert torch.equal(ours, Drawer(pipe).draw([0], ["a cat"], DrawSettings(**settings)))
    del tensors["blocks.0.ffn.0.bias"]
    save_file(tensors, file := folder / "short.safetensors")
    with pytest.raises(PosthocError, match=r"short\.safetensors"):
        posthoc.load(file)


@pytest.mark.parametrize("kind", ["qwen-image", "z-image"])
def test_a_single_file_may_have_diffusers_own_names(tmp_path, kind):
    (pipe := NEW_PIPELINES[kind]()).save_pretrained(tmp_path)
    tensors = {name: tensor + 1 for name, tensor in pipe.transformer.state_dict().items()}
    save_file(tensors, file := tmp_path / "mine.safetensors")
    torch.testing.assert_close(dict(posthoc.load(file).task.main.state_dict()), tensors)


def in_the_original_names(pipe):
    """The tensors of `text_pipeline` as the first Stable Diffusion's checkpoints name them."""
    unet = {
        r"^time_embedding.linear_1": "time_embed.0",
        r"^time_embedding.linear_2": "time_embed.2",
        r"^conv_in": "input_blocks.0.0",
        r"^conv_norm_out": "out.0",
        r"^conv_out": "out.2",
        r"(resnets.\d).norm1": r"\1.in_layers.0",
        r"(resnets.\d).norm2": r"\1.out_layers.0",
        **{"conv1": "in_layers.2", "conv2": "out_layers.3", "time_emb_proj": "emb_layers.1"},
        "conv_shortcut": "skip_connection",
        "down_blocks.0.resnets.0": "input_blocks.1.0",
        r"up_blocks.0.resnets.(\d)": r"output_blocks.\1.0",
        **{"mid_block.resnets.0": "middle_block.0", "mid_block.attentions.0": "middle_block.1"},
        "mid_block.resnets.1": "middle_block.2",
    }
    vae = {
        r"down_blocks.(\d).resnets": r"down.\1.block",
        r"down_blocks.(\d).downsamplers.0": r"down.\1.downsample",
        **{"up_blocks.0.resnets": "up.1.block", "up_blocks.1.resnets": "up.0.block"},
        **{"up_blocks.0.upsamplers.0": "up.1.upsample", "conv_norm_out": "norm_out"},
        **{"mid_block.resnets.0": "mid.block_1", "mid_block.resnets.1": "mid.block_2"},
    }
    text = {r"^(text_model\.)?": "text_model."}
    tensors = {}
    for prefix, part, renamed in [
        ("model.diffusion_model.", pipe.unet, unet),
        ("first_stage_model.", pipe.vae, vae),
        ("cond_stage_model.transformer.", pipe.text_encoder, text),
    ]:
        for name, tensor in part.state_dict().items():
            for old, new in renamed.items():
                name = re.sub(old, new, name)
            tensors[prefix + name] = tensor
    return tensors


def test_a_whole_model_in_one_file_needs_only_configs(runs, tmp_path):
    weights = shutil.ignore_patterns("*.safetensors")
    folder, pipe = shutil.copytree(saved(runs, "text")[0], tmp_path / "sd", ignore=weights), text_pipeline()
    save_file(in_the_original_names(pipe), folder / "model.safetensors")
    ours = posthoc.load(folder / "model.safetensors").sample([0], prompt="a cat", steps=2)
    assert torch.equal(ours, posthoc.load(saved(runs, "text")[0]).sample([0], prompt="a cat", steps=2))


@pytest.mark.parametrize("kind", ["pixel", "text"])
def test_every_stock_scheduler_draws_as_its_lines_of_python_do(kind):
    import diffusers

    drawer = Drawer(PIPELINES[kind]())
    for name in stock_schedulers(drawer.pipe):
        settings, names = DrawSettings(scheduler=name, steps=3), {"diffusers": diffusers, "torch": torch}
        lines = [*scheduler_lines(drawer.stock(settings)), *call_lines(drawer, settings)]
        names["pipe"] = copy.copy(drawer.pipe)
        exec("\n".join(lines), names)
        ours = drawer.draw([0], ["a photo"], settings)[0].movedim(0, -1)
        assert np.array_equal(np.asarray(names["image"]), ours.numpy()), name


def test_schnell_takes_its_own_steps():
    steps = [Drawer(PIPELINES[kind]()).completed(DrawSettings()).steps for kind in ("schnell", "flux")]
    assert steps == [4, 25]


def test_zero_terminal_snr_with_epsilon_is_named():
    with pytest.raises(PosthocError, match="zero terminal SNR"):
        Drawer(pixel_pipeline(rescale_betas_zero_snr=True)).draw([0], None, DrawSettings())


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"_class_name": ["mine", "Mine"]}, "mine.py", "runs no code"),
        ({"unet": ["mine", "Mine"]}, "unet/mine.py", "runs no code"),
        ({}, "scheduler/diffusers.py", "runs no code"),
        ({"_class_name": "NextYearsPipeline"}, "pipeline.py", "Upgrade diffusers"),
    ],
)
def test_a_folders_code_is_never_run(runs, tmp_path, changes, code, message):
    folder = shutil.copytree(saved(runs, "pixel")[0], tmp_path / "pipeline")
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))
    (folder / code).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(PosthocError, match=message):
        open_pipeline(str(folder))
    assert not (tmp_path / "ran").exists()

"""What users do with their files, through the public interface alone.

A release and today's code each run these programs in the folder that the release wrote, and must
give the same results. Each program returns tensors and plain values.
"""

import io
import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

import posthoc
from posthoc.cli import main

LOOP = [
    *("train.batch=8", "train.samples=64", "schedule.warmup=8", "checkpoint.every=0", "snapshot.every=16"),
    *("preview.every=0", "preview.count=2", "score.every=0", "sweep.enabled=false", "log.every=8"),
]
SWEEP = [
    # Named, since a release may choose better defaults.
    *("sweep.metric=frechet", "sweep.features=pixels"),
    *("sweep.stds=[0.05,0.2]", "sweep.times=[1]", "sweep.budget=200", "sweep.final_images=16"),
    *("sweep.reference_images=64", "sweep.screen_images=8", "sweep.pictures=1", "sweep.picture_lengths=1"),
]
UNET = [
    "model.channels=8",
    "model.multipliers=[1,2]",
    "model.blocks=1",
    "model.attention=[4]",
    "sample.steps=2",
]
GAN = ["model.generator.channels=4", "model.discriminator.channels=4", "loss.r1_every=4"]
MASKED = [
    "digits-masked",
    "model.width=16",
    "model.depth=2",
    "sample.steps=3",
    "model.tokenizer=runs/tokenizer",
]
FINETUNE = ["data.path=photos", "optimizer.lr=0.01", "sample.steps=2"]

# In an order in which each run finds those that it builds on.
RUNS = {
    "diffusion": ["digits", *UNET, "loss.label_dropout=0.2", "data.holdout=16"],
    "latent-diffusion": ["diffusion", *UNET, "data.path=photos", "data.resolution=16", "model.vae=vae"],
    "lora": ["finetune", *FINETUNE, "model.base=text-pipeline", "model.lora.rank=2"],
    "full-finetune": ["finetune-full", *FINETUNE, "model.base=pixel-pipeline"],
    "tokenizer": ["digits-tokenizer", "model.channels=[4,4]", "model.groups=2", "model.codes=16"],
    "masked": MASKED,
    "masked-text": [*MASKED, "data.captions=a {class}", "model.text_encoder=bert", "model.text_length=6"],
    "style": ["style", "model.base=runs/masked-text", "model.phrase=in negative", "data.path=references"],
    "gan": ["gan", *GAN, "data.path=digits", "data.resolution=12"],
    "video-gan": ["video-gan", *GAN, "data.path=clips", "data.resolution=16", "data.frames=4"],
    "users-task": ["code/pictures.yaml"],
    "users-adapter": ["code/pan.yaml"],
}
CLIPS = ["data.path=clips", "data.frames=4", "loss.r1_every=4", "train.precision=fp32"]
OBJECTS = ["data.path=objects", "data.resolution=8", "data.holdout=4", "model.width=8", "model.heads=2"]
# In 16 bits, another order of sums moves pixels by a level.
FLOAT32 = ["train.precision=fp32", "model.frozen_dtype=float32"]
LARGE = ["finetune-large", *FINETUNE, "data.resolution=8", "model.lora.rank=2", *FLOAT32]
RUNS_SINCE_0_2 = {
    "flow": ["digits-flow", "model.width=8", "model.depth=2", "optimizer.name=muon", "sample.steps=2"],
    "enlarger": [
        "fashion-super-resolution",
        *UNET,
        "data.path=digits",
        "data.resolution=8",
        "data.holdout=16",
    ],
    "multi-view": ["objects", *OBJECTS, "model.depth=2", "sample.steps=2"],
    "maps": ["objects-maps", *OBJECTS, "model.depth=2", "sample.steps=2"],
    "student": ["digits-distill", "loss.pairs=40", "model.teacher=runs/diffusion", "model.calls=2"],
    "long-video": [
        *("long-video-small", *CLIPS, "data.resolution=4", "model.pyramid=null"),
        "model.generator={noise: {channels: 2, filters: 2, shortest: 4, longest: 8}, style_dim: 4, "
        "temporal: [4, 4], spatial: [4], enlarging: [1]}",
        "model.discriminator={channels: [4, 4], head: 4}",
    ],
    "video-enlarger": [
        *("video-super-resolution", *CLIPS, "data.resolution=16"),
        "model={latent_dim: 4, context: 1, generator: {widths: [4, 4, 4], style_dim: 4, margin: 1}, "
        "discriminator: {channels: [4, 4]}}",
    ],
    **{kind: [*LARGE, f"model.base={kind}-pipeline"] for kind in ("sdxl", "sd3", "flux")},
}
RUNS |= RUNS_SINCE_0_2
PROMPTS = {"masked-text": "a 3", "style": "a 3"} | dict.fromkeys(
    ("lora", "merged", "sdxl", "sd3", "flux"), "a cat"
)
SOURCES = {
    "enlarger": "references/0.png",
    "multi-view": "objects/o0/005.png",
    "chain": "objects/o0/005.png",
    "maps": "sheet.png",
    "video-enlarger": "clips/0.mp4",
}
EXPORTS = {
    "exports/model": ["runs/diffusion", "--to", "safetensors", "--dtype", "float16"],
    "exports/style": ["runs/style", "--to", "safetensors"],
    "exports/lora": ["runs/lora", "--to", "safetensors"],
    "exports/merged": ["runs/lora", "--to", "diffusers"],
    "exports/pipeline": ["runs/full-finetune", "--to", "diffusers"],
}
FEATURES = {
    "pixels": ["--features", "pixels"],
    "random-conv": ["--features", "random-conv"],
    "dinov2": ["--features", "dinov2-small", "--feature-size", 28, "--feature-weights", "dinov2"],
}
SEEDS = [0, 1, 7]


def command(*arguments, status=0):
    """What the command prints."""
    with redirect_stdout(io.StringIO()) as printed:
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stopped:
            assert (stopped.code or 0) == status, f"status {stopped.code} from {arguments}"
    return printed.getvalue()


def train(name, out, *overrides, status=0):
    command("train", *RUNS[name], *LOOP, *overrides, "--out", out, status=status)


def pictures(source, **choice):
    name = Path(source).name
    given = {"image": SOURCES[name]} if name in SOURCES else {}
    return posthoc.load(source, **choice).sample(SEEDS, prompt=PROMPTS.get(name), **given)


def trained_weights(run):
    return dict(posthoc.load(run, std="plain").task.main.state_dict())


def losses(run):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return {line["samples"]: line["loss"] for line in lines if "loss" in line}


def open_run(name):
    run = f"runs/{name}"
    command("inspect", run)
    return {"default": pictures(run), "earlier": pictures(run, std=0.15, at=32)}


def finish(name, run):
    """Train `run` to its end, if it is not there yet."""
    train(name, run)
    return {"weights": trained_weights(run), "losses": losses(run), "pictures": pictures(run, std=0.1)}


def guided_winner():
    model = posthoc.load("swept")
    command("inspect", "swept")
    return {"pictures": model.sample(SEEDS), "guidance": model.settings.guidance, "guide": model.guide.origin}


def sweep(run):
    record = json.loads(command("sweep", run, *SWEEP, "--json"))
    scores = {role: row["score"] for row in record["final"] for role in row["roles"]}
    return {role: scores[role] for role in ("plain", "tracked 0.05", "tracked 0.1")}


def sweep_again():
    """Over the release's results and cache. Scripts read sweep.json, so its keys count too."""
    scores = sweep("swept")
    record = json.loads(Path("swept/sweep.json").read_text())
    assert Path("swept/report.html").is_file() and pictures("swept/best").any()
    keys = [dict.fromkeys(part, True) for part in (record, record["winner"], record["rounds"][0][0])]
    return {"scores": scores, "keys": keys}


def lengthen_a_swept_run():
    train("diffusion", "swept", "train.samples=80")
    assert not Path("swept/best").exists()
    return losses("swept")


def score(reference, features):
    # Statistics name their features, but not the place of those features' weights.
    arguments = FEATURES[features] if Path(reference).is_dir() else FEATURES[features][2:]
    result = json.loads(command("eval", "others", "--ref", reference, *arguments, "--json"))
    return {metric: result[metric] for metric in ("frechet", "kid", "precision", "recall")}


def score_clips():
    arguments = ["runs/video-gan", "--ref", "statistics/clips.npz", "--images", 8, "--json"]
    return json.loads(command("eval", *arguments))["frechet"]


def stream(path):
    from posthoc.data.config import DataConfig
    from posthoc.data.sources import open_data
    from posthoc.data.stream import Stream
    from posthoc.data.vae import Vae

    data = open_data(DataConfig(path=path, resolution=8))
    batches = []
    for form in (data, data.map(Vae.load("vae").cached)):
        batches.append(next(iter(Stream(form, seed=0).batches(start=4, batch=6, rank=0, world=1))))
    return [{key: list(v) if key == "caption" else v for key, v in batch.items()} for batch in batches]


def averaged_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    return model, posthoc.Averager(model, stds=(0.05, 0.1), decays=(0.9,), half_lives=(40,), every=2)


def average(model, averager, steps):
    for step in steps:
        with torch.no_grad():
            for tensor in model.state_dict().values():
                tensor.copy_(torch.arange(tensor.numel()).add(step / 3).sin().view_as(tensor) + step)
        averager.update(8)
        if step % 4 == 0:
            averager.save("averager/snapshots", plain=True)


def resume_averager():
    model, averager = averaged_model()
    averager.load_state_dict(torch.load("averager/state.pt"))
    average(model, averager, range(14, 25))
    results = [posthoc.reconstruct("averager/snapshots", std=0.075)]
    for choice in ({"std": 0.1}, {"decay": 0.9}, {"half_life": 40}):
        with averager.applied(**choice):
            results.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
    return results


def reconstruct():
    choices = [{"std": 0.075}, {"std": 0.2, "at": 64}, {"half_life": 20}, {"window": 48}]
    results = [posthoc.reconstruct("averager/snapshots", **choice) for choice in choices]
    return [*results, posthoc.reconstruct("runs/diffusion", std=0.075)]


def reconstruct_again():
    """Over a release's outputs, whose names scripts rely on."""
    for path in Path("reconstructed").glob("*.safetensors"):
        command("inspect", path)
    arguments = ["reconstruct", "--indir", "averager/snapshots", "--outdir", "reconstructed"]
    command(*arguments, "--outstd", "0.075,0.15", "--skip")
    command(*arguments, "--outstd", "0.075")
    return {path.name: load_file(path) for path in Path("reconstructed").glob("*.safetensors")}


def sweep_a_function():
    def closeness(weights):
        return -(weights["0.weight"] - 10).square().flatten()

    result = posthoc.sweep("averager/snapshots", closeness, times=[1], budget=16, out="function-sweep")
    return {"std": result.std, "at": result.at, "score": result.score, "weights": result.weights}


def write_again():
    """A release's outputs are posthoc's own, so the commands that wrote them may replace them."""
    command("data", "pack", "others", "--resolution", 8, "--out", "packed.zip")
    posthoc.load("runs/gan").save("exports/model")
    posthoc.load("runs/gan").save("swept/best")
    return [stream("packed.zip"), pictures("exports/model"), pictures("swept")]


def rows():
    return torch.randn(16, 4, generator=torch.Generator().manual_seed(0))


def train_with_lightning(epochs=4):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from posthoc.integrations.lightning import PosthocCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 2)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    torch.manual_seed(0)
    last = Path("lightning/last.ckpt")
    callbacks = [
        PosthocCallback("lightning/snapshots", snapshot_steps=3),
        ModelCheckpoint("lightning", "last"),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(Model(), torch.utils.data.DataLoader(rows(), 4), ckpt_path=last if last.exists() else None)
    return posthoc.reconstruct("lightning/snapshots", std=0.2)


def train_with_transformers(steps=16):
    import transformers

    from posthoc.integrations.transformers import PosthocCallback

    class Model(nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    torch.manual_seed(0)
    resume = Path("trainer").exists()
    loop = {"max_steps": steps, "per_device_train_batch_size": 4, "learning_rate": 0.1}
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    transformers.Trainer(
        Model(4, 2),
        transformers.TrainingArguments("trainer", lr_scheduler_type="constant", **loop, **quiet),
        train_dataset=[{"x": row} for row in rows()],
        callbacks=[PosthocCallback(snapshot_steps=3)],
    ).train(resume_from_checkpoint=resume)
    return posthoc.reconstruct("trainer/snapshots", std=0.2)


def use_own_task():
    train("users-task", "new", "preview.every=32")
    scores = sweep("new")
    command("export", "new", "--std", 0.1, "--to", "safetensors", "--out", "new.safetensors")
    # Since 0.2.0, another length keeps the winner's settings.
    model = posthoc.load("new", std=0.1, guide_at=16).with_settings(guidance=1.0, contrast=None)
    picture = torch.full((1, 6, 6), 9, dtype=torch.uint8)
    adapter = posthoc.load("runs/users-adapter", base="runs/gan")
    return {
        "losses": losses("new"),
        "scores": scores,
        "exported": load_file("new.safetensors"),
        "guided": model.sample(SEEDS, label=2, guidance=3.0, contrast=1.5),
        "prompted": model.sample(SEEDS, prompt="a cat"),
        "filled": model.sample(SEEDS, image=picture, mask=picture.triu().bool().byte() * 255),
        "long clip": adapter.sample(SEEDS, frames=7),
        "called": dict.fromkeys(sys.modules["users_task"].CALLED, True),
    }


def stream_packed_clips():
    from posthoc.data.config import DataConfig
    from posthoc.data.sources import open_data
    from posthoc.data.stream import Stream

    data = open_data(DataConfig(path="packed-clips/0008x0008", frames=4))
    return next(iter(Stream(data, seed=0).batches(start=0, batch=4)))["image"]


def searched_sampler():
    """The winner of a sweep that searched the sampler too, and a cheaper point of its curve."""
    run = posthoc.Run.open("searched")
    assert run.is_swept and run.summary()
    return [run.model().sample(SEEDS), run.model(calls=3).sample(SEEDS)]


def distance_from_ten(weights):
    return (weights["0.weight"] - 10).square().flatten()


def sweep_checkpoints_again():
    """The stored winner opens, and a second sweep into its folder is at least as good."""
    (best,) = Path("checkpoint-sweep").glob("best*")
    stored = torch.load(best)
    score = json.loads(Path("checkpoint-sweep/sweep.json").read_text())["winner"]["score"]
    record = posthoc.sweep_checkpoints(
        "checkpoints", "checkpoint-sweep", score=distance_from_ten, maximize=False
    )
    assert record["winner"]["score"] < score + 1
    return {"stored": stored, "keys": [dict.fromkeys(part, True) for part in (record, record["winner"])]}


def feedback_round():
    """Again, so that it opens the record of the finished round."""
    command("feedback", "runs/style", *LOOP, "--prompts", "prompts.txt", "--out", "round", "--keep", 2)
    return posthoc.load("round/run", std="plain").sample(SEEDS, prompt="a 3")


def follow_the_manual():
    """Names of docs/python.md and docs/reconstruction.md, on stored files."""
    from posthoc.ema.collection import SnapshotSet
    from posthoc.ema.compaction import compact
    from posthoc.ema.writing import write_average

    write_average(SnapshotSet.open("checkpoints"), {2: 0.25, 4: 0.75}, "mixed.pt")
    quick = posthoc.load("runs/diffusion", std="plain").with_settings(solver="euler", steps=4)
    scores = posthoc.evaluate(quick, ref="digits", images=16, features="pixels", show=False)
    models = {"quick": quick, "solver": "exports/solver"}
    table = posthoc.compare(models, ref="digits", images=16, features="pixels", show=False)
    return {
        "mixed": torch.load("mixed.pt"),
        "kept": len(compact("averager/snapshots", 4, out="kept").kept),
        "calls": quick.calls,
        "scores": [scores["mmd"], scores["margins"]["mmd"], scores["agreement"]],
        "rows": [
            {key: row[key] for key in ("model", "calls", "score", "gap", "tie")} for row in table["rows"]
        ],
    }


def open_a_chain_of_clips():
    return posthoc.load("exports/clip-chain").sample(SEEDS, frames=6)


MODELS_SINCE_0_2 = ["exports/solver", "exports/chain", "exports/student", "exports/few-step"]
PROGRAMS_SINCE_0_2 = {
    **{f"run {name}": (open_run, name) for name in RUNS_SINCE_0_2},
    **{f"model {folder}": (pictures, folder) for folder in MODELS_SINCE_0_2},
    **{
        program.__name__: (program,)
        for program in (
            *(stream_packed_clips, searched_sampler, sweep_checkpoints_again, feedback_round),
            *(follow_the_manual, open_a_chain_of_clips),
        )
    },
}
PROGRAMS = {
    **{f"run {name}": (open_run, name) for name in RUNS},
    **{f"model {folder}": (pictures, folder) for folder in (*EXPORTS, "swept/best")},
    **{f"statistics {name}": (score, f"statistics/{name}.npz", name) for name in FEATURES},
    "statistics clips": (score_clips,),
    "cached statistics": (score, "bare", "random-conv"),
    **{f"data {path}": (stream, path) for path in ("photos", "packed.zip")},
    **{
        program.__name__: (program,)
        for program in (
            *(guided_winner, sweep_again, lengthen_a_swept_run, resume_averager, reconstruct),
            *(reconstruct_again, sweep_a_function, write_again, train_with_lightning),
            *(train_with_transformers, use_own_task),
        )
    },
} | PROGRAMS_SINCE_0_2


def known_to(release, names):
    """Those of `RUNS` or `PROGRAMS` that this release can run."""
    later = RUNS_SINCE_0_2 | PROGRAMS_SINCE_0_2 if release == "0.1.0" else {}
    return [name for name in names if name not in later]


def run(name):
    program, *arguments = PROGRAMS[name]
    return program(*arguments)


def stamps(folder):
    """For each file under `folder` its size and date, and for each folder None."""
    found = {}
    for parent, folders, files in os.walk(folder):
        inner = parent.replace(str(folder), ".", 1)
        found |= {f"{inner}/{name}": None for name in folders}
        for name in files:
            status = os.lstat(f"{parent}/{name}")
            found[f"{inner}/{name}"] = status.st_size, status.st_mtime_ns
    return found


def restore(source, folder):
    """Stored files hold absolute paths, so every program works in the one folder where they were written.

    Only what the last program changed is copied again.
    """
    wanted, present = stamps(source).items(), stamps(folder).items()
    for name, stamp in sorted(present - wanted, reverse=True):
        (folder / name).unlink() if stamp else (folder / name).rmdir()
    for name, stamp in sorted(wanted - present):
        shutil.copy2(source / name, folder / name) if stamp else (folder / name).mkdir()

"""What a run takes over from a stored one: when it resumes that run, or starts from its weights."""

from collections.abc import Collection

from posthoc.config.files import load_stored
from posthoc.config.run import RunConfig
from posthoc.config.targets import Importer
from posthoc.data.config import DataConfig
from posthoc.data.sources import Data
from posthoc.errors import PosthocError, warn
from posthoc.launch.keys import is_chosen, nested, values_of, with_values
from posthoc.models.choice import run_behind
from posthoc.models.open import open_base
from posthoc.models.run import is_run
from posthoc.storage.remote import localise
from posthoc.tasks.model_folder import is_model_folder
from posthoc.training.folder import RunFolder
from posthoc.training.summary import read_run_record

_PLANNED_SECTIONS = ("model", "loss", "optimizer", "schedule", "sample")
_PLANNED_KEYS = (
    *("train.samples", "train.batch", "train.precision"),
    *("data.holdout", "sweep.budget", "sweep.final_images"),
)
_KIND_OF_MODEL = ("task", "model.architecture", "loss.objective")
_SHAPING_THE_NETWORK = ("preconditioning", "whitening", "augment")
"""Keys of `loss:`."""


def _stored_config(run: RunFolder, like: RunConfig, importer: Importer) -> RunConfig:
    stored = RunConfig.parse(load_stored(run.config))
    return stored.completed(importer) if stored.task == like.task else stored


def as_planned(
    config: RunConfig, chosen: Collection[str], minutes: float | None, run: RunFolder, importer: Importer
) -> RunConfig:
    """`config` with what was settled when `run` began. Planning again could give something else."""
    planned_minutes = read_run_record(run).get("minutes")
    if minutes not in (None, planned_minutes):
        began = f"with --minutes {planned_minutes:g}" if planned_minutes else "without --minutes"
        raise PosthocError(
            f"{run.path} began {began}, and keeps that plan. Resume it in the same way. To train it "
            "for longer, raise train.samples. To start anew, give another --out."
        )
    if not planned_minutes and config.plan == type(config.plan)():
        return config
    stored = _stored_config(run, config, importer)
    old, new = values_of(stored), values_of(config)
    if any(old.get(key) != new.get(key) for key in _KIND_OF_MODEL):
        return config
    # The user's keys stay as they are now, so that a change to one is noticed.
    values = {key: value for key, value in old.items() if not is_chosen(key, chosen)}
    values |= {key: value for key, value in new.items() if is_chosen(key, chosen)}
    tree = nested({key: value for key, value in values.items() if key.partition(".")[0] in _PLANNED_SECTIONS})
    planned = RunConfig.parse({"data": {}, "train": {"samples": 1}, **tree})
    config = config.model_copy(update={name: getattr(planned, name) for name in _PLANNED_SECTIONS})
    keys = list(_PLANNED_KEYS)
    if planned_minutes:
        keys += [key for key in old if key.endswith(".every") or ".schedule." in key]
    return with_values(config, {key: old[key] for key in keys}, chosen).completed(importer)


def shaped_by_weights(config: RunConfig, chosen: Collection[str], importer: Importer) -> RunConfig:
    """A recipe with several sizes of network takes that of the model whose weights it starts from."""
    weights = config.network("denoiser").weights
    if not (config.plan.sizes and weights):
        return config
    path = localise(weights)
    folder = path.parent if path.name == "model.safetensors" else path
    if not (is_run(folder) or is_model_folder(folder)):
        # A bare file of tensors does not say, so it is taken for the recipe's plain network.
        plain = {"loss.preconditioning": "edm"} if "preconditioning" in config.loss else {}
        return with_values(config, plain, chosen).completed(importer)
    blueprint = open_base(str(folder)).blueprint
    if blueprint["task"] != config.task:
        return config
    loss = {key: value for key, value in config.loss.items() if key not in _SHAPING_THE_NETWORK}
    loss |= {key: value for key, value in blueprint["loss"].items() if key in _SHAPING_THE_NETWORK}
    own = {key: value for key, value in values_of(config).items() if key.startswith(("model.", "loss."))}
    own = {key: value for key, value in own.items() if is_chosen(key, chosen)}
    config = config.model_copy(update={"model": blueprint["model"], "loss": loss})
    return with_values(config, own).completed(importer)


def check_same_run(config: RunConfig, data: Data, run: RunFolder, importer: Importer) -> None:
    record, stored = read_run_record(run), _stored_config(run, config, importer)
    difference = config.first_difference(stored)
    if not difference and record["data_fingerprint"] != data.fingerprint():
        difference = _data_difference(stored, config)
    if difference:
        raise PosthocError(
            f"{run.path} holds another run: {difference}. Undo that to resume it. To start anew from "
            "its weights, give another --out and networks.NAME.weights."
        )
    stated = any(own.fps for own in config.data.named_sets().values())
    if stated and data.spec.fps != record["blueprint"]["data"].get("fps"):
        warn("a run keeps the frame rate that it began with, whatever data.fps says. Sample with --fps.")


def _data_difference(stored: RunConfig, config: RunConfig) -> str:
    old, new = stored.data.model_dump(mode="json"), config.data.model_dump(mode="json")
    keys = [key for key in new | old if old.get(key) != new.get(key)]
    changed = [f"data.{key} was {old.get(key)!r} and is now {new.get(key)!r}" for key in keys]
    return f"its data differs ({'; '.join(changed) or 'files were added, removed or changed'})"


def data_of(name: str, given: DataConfig) -> DataConfig:
    """`given` if it names data, and else the data of the run that `name` comes from, changed by it."""
    if given.path or given.sets or given.target:
        return given
    path = localise(name, only=("run.json", "config.yaml"))
    behind = filter(None, map(run_behind, (path, *path.parents[:2])))
    runs = [RunFolder(folder) for folder in behind if RunFolder(folder).blueprint.exists()]
    if runs:
        stored = RunConfig.parse(load_stored(runs[0].config))
        # Code is run only if the user's own config names it.
        if not stored.data_targets():
            return stored.data.replace(**given.model_dump(exclude_unset=True))
    raise PosthocError(f"{name} does not say which images it was trained on. Give them as data.path=FOLDER.")

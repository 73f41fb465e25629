"""What a run says of itself before it trains."""

from posthoc import distributed
from posthoc.config.run import RunConfig
from posthoc.data.sources import Data
from posthoc.tasks.capabilities import HasTeacher
from posthoc.tasks.model import Model
from posthoc.units import format_count, format_seconds


def model_line(model: Model, data: Data, config: RunConfig, device: str) -> str:
    spec = data.spec
    networks = model.task.networks.values()
    trained = sum(p.numel() for network in networks for p in network.parameters() if p.requires_grad)
    classes = f" in {len(spec.classes)} classes" if spec.classes else ""
    sources = f" from {spec.source[1]}x{spec.source[2]}" if spec.source else ""
    return (
        f"{format_count(trained)} trained parameters, {len(data.reference):,} {spec.contents}{sources}"
        f"{classes}, on {distributed.world_size()} x {device} in {config.train.precision}."
    )


def length_line(model: Model, data: Data, config: RunConfig) -> str:
    samples = f"{format_count(config.train.samples)} samples in batches of {config.train.batch}"
    if isinstance(model.task, HasTeacher):
        return f"Length: {samples}, on pictures that the teacher draws first."
    return f"Length: {format_count(config.train.samples / len(data.reference))} epochs, or {samples}."


def held_out_line(data: Data) -> str:
    if data.held_out is None:
        return "Held out: nothing, so scores compare with the training data. data.holdout=10% changes that."
    total = len(data.reference) + len(data.held_out)
    return f"Held out: {len(data.held_out):,} of {total:,}, which training never sees."


def time_line(config: RunConfig, seconds: float) -> str:
    """For training that takes `seconds`."""
    training = f"Time: about {format_seconds(seconds)} of training"
    if not config.sweep.enabled:
        return f"{training}, and no sweep."
    limit = config.sweep.within or config.sweep.time_limit
    search = f", whose search takes up to {format_seconds(limit)}" if limit else ""
    return f"{training}, then the sweep{search}. --minutes M sets the total."


def allowance_line(config: RunConfig, seconds: float, for_sweep: float, is_capped: bool) -> str:
    """For a run that is given `seconds` in all."""
    sweep = (
        f"about {format_seconds(for_sweep)} of it for the sweep" if config.sweep.enabled else "with no sweep"
    )
    if not is_capped:
        return f"Time: {format_seconds(seconds)}, {sweep}."
    return (
        f"Time: at most {format_seconds(seconds)}, {sweep}. It may end sooner, "
        "since more epochs on so few pictures would only teach it to copy them."
    )

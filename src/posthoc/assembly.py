"""From a checked config and a task to the parts of a `Trainer`."""

from functools import partial

import torch

from posthoc import distributed
from posthoc.config.run import RunConfig
from posthoc.config.targets import Importer
from posthoc.ema.tracking.averager import Averager
from posthoc.errors import PosthocError
from posthoc.tasks.base import Task
from posthoc.training.optimizers import ScheduledOptimizer
from posthoc.training.parallel import Layout
from posthoc.training.patterns import select
from posthoc.training.stepper import Stepper


def build_stepper(config: RunConfig, task: Task, importer: Importer, device: torch.device) -> Stepper:
    if config.train.batch % distributed.world_size():
        raise PosthocError(
            f"train.batch is {config.train.batch}, which {distributed.world_size()} ranks cannot share."
        )
    layout = Layout(task, config.train, device)
    if not layout.trained:
        raise PosthocError("there is nothing to train: every parameter is frozen.")
    _check_groups(config, layout)
    optimizers = {}
    for name, network in layout.trained.items():
        settings = task.adjust_optimizer(name, config.optimizer_for(name))
        factory = partial(_own_optimizer, importer, settings.target) if settings.target else None
        schedule = config.network(name).schedule or config.schedule
        optimizers[name] = ScheduledOptimizer(name, network, settings, schedule, factory)
    return Stepper(task, layout, optimizers, config.train)


def _own_optimizer(
    importer: Importer, target: str, groups: list[object], **params: object
) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = importer.build(target, params, groups)
    return optimizer


def _check_groups(config: RunConfig, layout: Layout) -> None:
    names = {
        name: [f"{name}.{key}" for key, parameter in network.named_parameters() if parameter.requires_grad]
        for name, network in layout.trained.items()
    }
    for group in config.optimizer.groups:
        select(group.match, [key for keys in names.values() for key in keys], "optimizer.groups")
    for name, keys in names.items():
        for group in config.optimizer_for(name).groups if "groups" in config.network(name).optimizer else ():
            select(group.match, keys, f"networks.{name}.optimizer.groups")


def build_averagers(config: RunConfig, task: Task, layout: Layout) -> dict[str, Averager]:
    """One for each trained network that sampling needs or that has `stds` of its own."""
    averagers = {}
    for name, network in layout.trained.items():
        stds = config.network(name).stds
        if stds is None and name not in task.sampled_names:
            continue
        averagers[name] = Averager(
            network,
            stds=() if task.snapshot_plain else config.ema.stds if stds is None else stds,
            every=config.ema.every,
            device="cpu" if config.ema.offload else None,
            buffers="average" if task.average_buffers else "auto",
        )
    return averagers

"""A network's optimizer, its parameter groups and its schedule."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from posthoc.errors import PosthocError
from posthoc.schema import Section
from posthoc.training.muon import Muon, matrices
from posthoc.training.patterns import matches
from posthoc.training.schedules import Schedule

Beta = Annotated[float, Field(ge=0, lt=1)]
Factory = Callable[..., torch.optim.Optimizer]
_BUILT_IN: dict[str, Factory] = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
# These follow the config and the device, so a checkpoint neither stores nor restores them.
_NOT_STORED = ("params", "lr", "fused", "foreach", "capturable")


class _Options(Section):
    lr: NonNegativeFloat | None = None
    betas: tuple[Beta, Beta] | None = None
    eps: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of the optimizer."""

    def arguments(self) -> dict[str, Any]:
        return (
            self.model_dump(include={"lr", "betas", "eps", "weight_decay"}, exclude_none=True) | self.params
        )


class GroupConfig(_Options):
    match: str


class OptimizerConfig(_Options):
    name: Literal["adam", "adamw", "sgd", "muon"] = "adam"
    target: str | None = None
    groups: tuple[GroupConfig, ...] = ()
    """A parameter joins the first group that matches `NETWORK.PARAMETER`."""

    @property
    def is_plain_adam(self) -> bool:
        """Whether it is Adam or AdamW, with no settings but those that this section checks."""
        has_own_arguments = any(options.params for options in (self, *self.groups))
        return self.name in ("adam", "adamw") and not self.target and not has_own_arguments


def _built_in(config: OptimizerConfig, network: nn.Module, device: torch.device) -> Factory:
    if config.name == "muon":
        return partial(Muon, matrices=matrices(network))
    dampened = any("dampening" in options.params for options in (config, *config.groups))
    can_fuse = config.name != "sgd" or not (dampened or device.type == "cpu")
    return partial(_BUILT_IN[config.name], fused=(can_fuse and "foreach" not in config.params) or None)


class ScheduledOptimizer:
    """Its state is kept by parameter name, so it does not depend on how the network is laid out."""

    def __init__(
        self,
        name: str,
        network: nn.Module,
        config: OptimizerConfig,
        schedule: Schedule,
        factory: Factory | None = None,
    ) -> None:
        self.schedule = schedule
        self.parameters: dict[str, Tensor] = {k: p for k, p in network.named_parameters() if p.requires_grad}
        groups: list[dict[str, Any]] = [{**group.arguments(), "params": []} for group in config.groups]
        rest: dict[str, Any] = {"params": []}
        for key, parameter in self.parameters.items():
            found = (
                g for g, c in zip(groups, config.groups, strict=True) if matches(c.match, f"{name}.{key}")
            )
            next(found, rest)["params"].append(parameter)
        device = next(iter(self.parameters.values())).device
        build = factory or _built_in(config, network, device)
        self._name, self._base_rates = name, list[float]()
        self._build = partial(
            build, [group for group in (rest, *groups) if group["params"]], **config.arguments()
        )
        self._ignores_flag = device.type == "mps" and torch.__version__ < "2.13"
        if not config.is_plain_adam:
            # It may refuse its settings, which must come before any work.
            _ = self.optimizer

    @cached_property
    def optimizer(self) -> torch.optim.Optimizer:
        """Built when first used, since that makes torch import its compiler, for most of a second."""
        try:
            optimizer = self._build()
        except (TypeError, ValueError) as error:
            raise PosthocError(f"the optimizer of '{self._name}' refused its settings: {error}") from error
        self._base_rates = [group["lr"] for group in optimizer.param_groups]
        return optimizer

    @property
    def rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def step(self, time: int, end: int, skip: Tensor) -> None:
        """Update unless `skip` is 1, then drop the gradients."""
        factor = self.schedule.factor(time, end)
        for group, rate in zip(self.optimizer.param_groups, self._base_rates, strict=True):
            group["lr"] = rate * factor
        # Fused optimizers read the flag on the device, so the host need not wait for it.
        reads_flag = getattr(self.optimizer, "_step_supports_amp_scaling", False)
        if reads_flag:
            self._start_momentum()
            self.optimizer.found_inf = skip  # type: ignore[attr-defined]
        if (reads_flag and not self._ignores_flag) or not skip.item():
            self.optimizer.step()
        for parameter in self.parameters.values():
            parameter.grad = None

    def _start_momentum(self) -> None:
        """Fused SGD leaves its buffers uninitialised if the first step is skipped. Zeros are equivalent."""
        if not isinstance(self.optimizer, torch.optim.SGD):
            return
        for group in self.optimizer.param_groups:
            for parameter in group["params"] if group["momentum"] and not group["dampening"] else ():
                state = self.optimizer.state[parameter]
                if state.get("momentum_buffer") is None:
                    state["momentum_buffer"] = torch.zeros_like(parameter)

    def state_dict(self) -> dict[str, Any]:
        state, groups = self.optimizer.state, self.optimizer.param_groups
        return {
            "state": {
                key: state[parameter] for key, parameter in self.parameters.items() if parameter in state
            },
            "groups": [{k: v for k, v in group.items() if k not in _NOT_STORED} for group in groups],
        }

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        names = {id(parameter): key for key, parameter in self.parameters.items()}
        order = [
            names[id(parameter)] for group in self.optimizer.param_groups for parameter in group["params"]
        ]
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict(
            {
                "state": {i: stored["state"][key] for i, key in enumerate(order) if key in stored["state"]},
                "param_groups": [
                    ours | theirs for ours, theirs in zip(groups, stored["groups"], strict=True)
                ],
            }
        )

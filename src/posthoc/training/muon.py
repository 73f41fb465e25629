"""Muon (Jordan et al. 2024) for matrices and kernels, and AdamW for the other parameters."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from posthoc.devices import local_part, sharded_like, whole

_QUINTIC = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_SMALLEST_NORM = 1e-7
_NUMBERS_AT_ONCE = 2**22
# The root mean square of AdamW's updates, so that one rate serves both (Liu et al. 2025, equation 4).
_ADAM_RMS = 0.2


def orthogonalise(stack: Tensor) -> Tensor:
    """About U V^T of each matrix's singular value decomposition, by a Newton-Schulz iteration."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalise(stack.mT).mT
    x = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=_SMALLEST_NORM)
    if x.is_cuda:
        x = x.bfloat16()
    a, b, c = _QUINTIC
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.to(stack.dtype)


def matrices(network: nn.Module) -> list[Tensor]:
    """The parameters that suit Muon: all but embedding tables and what has only one row or column."""
    tables = {layer.weight for layer in network.modules() if isinstance(layer, nn.Embedding)}
    return [p for p in network.parameters() if p.ndim >= 2 and 1 < len(p) < p.numel() and p not in tables]


class Muon(torch.optim.Optimizer):
    """A kernel counts as a matrix with a row for each output. A group with `muon=False` takes AdamW alone."""

    # As for torch's fused optimizers, the caller sets `found_inf` to 1 on the device to skip a step.
    _step_supports_amp_scaling = True
    found_inf: Tensor

    def __init__(
        self,
        groups: list[dict[str, Any]],
        matrices: Iterable[Tensor],
        lr: float = 1e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # With `fused`, loading a state puts the step counts on the device.
        super().__init__(groups, defaults | {"muon": True, "fused": True})
        self._matrices = set(matrices)
        for group in self.param_groups:
            if unknown := group.keys() - self.defaults.keys() - {"params"}:
                raise ValueError(f"muon has no setting '{min(unknown)}'")
            if not 0 <= group["momentum"] < 1:
                raise ValueError(f"momentum must be at least 0 and below 1, not {group['momentum']}")

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            others: list[Tensor] = []
            # Small matrices of one shape take their step together, in far fewer operations.
            by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if group["muon"] and parameter in self._matrices:
                    by_shape[parameter.shape].append(parameter)
                else:
                    others.append(parameter)
            for shape, alike in by_shape.items():
                count = max(1, _NUMBERS_AT_ONCE // shape.numel())
                for start in range(0, len(alike), count):
                    self._muon_step(alike[start : start + count], group)
            if others:
                self._adamw_step(others, group)

    def _muon_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        taken, is_skipped = 1 - self.found_inf, self.found_inf.bool()
        blend = taken * (1 - group["momentum"])
        directions = []
        for parameter in parameters:
            state, gradient = self.state[parameter], parameter.grad
            if not state:
                state["momentum_buffer"] = torch.zeros_like(parameter)
            velocity = state["momentum_buffer"]
            local_part(gradient).masked_fill_(is_skipped, 0)
            local_part(velocity).lerp_(local_part(gradient), blend)
            # Nesterov's look ahead. Under FSDP2 each rank orthogonalises whole matrices, and keeps its rows.
            directions.append(whole(gradient.lerp(velocity, group["momentum"])).flatten(1))
        rate = taken * group["lr"]
        scale = rate * (_ADAM_RMS * math.sqrt(max(directions[0].shape)))
        updates = orthogonalise(torch.stack(directions)) * scale
        for parameter, update in zip(parameters, updates, strict=True):
            weight = local_part(parameter)
            if group["weight_decay"]:
                weight.mul_(1 - rate * group["weight_decay"])
            weight.sub_(local_part(sharded_like(update.reshape(parameter.shape), parameter)))

    def _adamw_step(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), device=parameter.device)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adam(
            params=[local_part(parameter) for parameter in parameters],
            grads=[local_part(parameter.grad) for parameter in parameters],
            exp_avgs=[local_part(state["exp_avg"]) for state in states],
            exp_avg_sqs=[local_part(state["exp_avg_sq"]) for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            found_inf=self.found_inf,
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

"""The adversarial loss, for any task that makes pictures: non-saturating, with lazy R1."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from posthoc import distributed
from posthoc.data.types import Batch, DataSpec
from posthoc.families.gan.adaptive import Adaptive, augment_adaptively, first_state, next_state
from posthoc.families.gan.augment import DiffAugmentConfig, augment
from posthoc.methods.pixels import from_pixels
from posthoc.schema import Extended
from posthoc.seeding import Noise
from posthoc.tasks.labels import label_vectors
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step

DISCRIMINATOR = "discriminator"
"""The name of the network, and of its main phase."""
_DISCRIMINATOR_RATE = 0.002
_ADAPTIVE_STATE = "adaptive_augmentation"
"""A buffer of the discriminator, and so a part of every checkpoint."""
Fakes = Callable[[Batch, Step], Tensor]


class AdversarialLoss(Extended):
    added: ClassVar[tuple[str, ...]] = ("adaptive",)

    r1_gamma: NonNegativeFloat = 1.0
    r1_every: PositiveInt = 16
    """In steps. The penalty is weighted by as much."""
    augment: DiffAugmentConfig = DiffAugmentConfig()
    adaptive: Adaptive = None
    """Adaptive augmentation, in the place of `augment`."""


@dataclass(frozen=True)
class Adversary:
    """A discriminator and its phases. Pictures are in [-1, 1]."""

    network: nn.Module
    config: AdversarialLoss
    spec: DataSpec
    _real_signs: list[Tensor] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if self.config.adaptive:
            self.network.register_buffer(_ADAPTIVE_STATE, first_state(self.config.adaptive))

    @property
    def _probability(self) -> Tensor:
        return self.network.get_buffer(_ADAPTIVE_STATE)[0]

    def shown(self, pictures: Tensor, batch: Batch, noise: Noise) -> Tensor:
        """What the discriminator gets to see of `pictures`."""
        if self.config.adaptive:
            return augment_adaptively(pictures, noise, self._probability, self.config.adaptive)
        return augment(pictures, noise, self.config.augment)

    def _logits(self, pictures: Tensor, batch: Batch, noise: Noise) -> Tensor:
        """(N, logits of a picture). `pictures` may go through the batch's labels several times."""
        label = label_vectors(self.spec, batch, len(batch["image"]), pictures.device)
        if label is not None:
            label = label.repeat(len(pictures) // len(label), 1)
        return self.network(self.shown(pictures, batch, noise), label).float().reshape(len(pictures), -1)

    def generator_loss(self, fakes: Tensor, batch: Batch, noise: Noise) -> Tensor:
        return F.softplus(-self._logits(fakes, batch, noise)).mean(1)

    def phases(self, fakes: Fakes, start: int = 0) -> list[Phase]:
        config, own = self.config, (DISCRIMINATOR,)
        main = Phase(DISCRIMINATOR, own, partial(self._discriminator_loss, fakes), start=start)
        every = config.r1_every
        r1 = Phase("r1", own, self._r1_loss, every=every, weight=every, start=start, fresh_batch=True)
        return [main, r1] if config.r1_gamma else [main]

    def _discriminator_loss(self, fakes: Fakes, batch: Batch, step: Step) -> Tensor:
        with torch.no_grad():
            made = fakes(batch, step)
        # One pass over both halves is quicker than two.
        noise = Noise(torch.cat([step.noise.keys, step.noise.fork("real").keys]))
        fake, real = self._logits(torch.cat([made, from_pixels(batch["image"])]), batch, noise).chunk(2)
        step.log("logit/fake", fake)
        step.log("logit/real", real)
        if self.config.adaptive:
            self._real_signs.append(real.detach().sign().mean(1))
            step.log("augment/real_sign", self._real_signs[-1])
            step.log("augment/probability", self._probability)
        return (F.softplus(fake) + F.softplus(-real)).mean(1)

    def after_step(self) -> None:
        """The augmentation's probability follows the real logits of the whole batch, on all ranks."""
        if not (self._real_signs and self.config.adaptive):
            return
        signs, state = torch.cat(self._real_signs), self.network.get_buffer(_ADAPTIVE_STATE)
        self._real_signs.clear()
        batch = len(signs) * distributed.world_size()
        state.copy_(next_state(state, distributed.total(signs.sum()) / batch, batch, self.config.adaptive))

    def _r1_loss(self, batch: Batch, step: Step) -> Tensor:
        real = from_pixels(batch["image"]).requires_grad_()
        logits = self._logits(real, batch, step.noise)
        (gradient,) = torch.autograd.grad(logits.mean(1).sum(), real, create_graph=True)
        return gradient.square().flatten(1).sum(1) * (self.config.r1_gamma / 2)

    def optimizer(self, optimizer: OptimizerConfig) -> OptimizerConfig:
        """The discriminator's settings, slowed to make up for R1's extra steps (Karras et al. 2020)."""
        optimizer = with_gan_defaults(optimizer, _DISCRIMINATOR_RATE)
        if not self.config.r1_gamma:
            return optimizer
        ratio = self.config.r1_every / (self.config.r1_every + 1)

        def slowed(options: Any) -> dict[str, Any]:
            betas = options.betas and tuple(beta**ratio for beta in options.betas)
            return {"lr": options.lr and options.lr * ratio, "betas": betas}

        groups = [group.replace(**slowed(group)) for group in optimizer.groups]
        return optimizer.replace(**slowed(optimizer), groups=groups)


def with_gan_defaults(optimizer: OptimizerConfig, lr: float) -> OptimizerConfig:
    """Unless told otherwise, Adam runs at `lr` without momentum."""
    if optimizer.target or optimizer.name == "sgd":
        return optimizer
    return optimizer.replace(
        lr=lr if optimizer.lr is None else optimizer.lr, betas=optimizer.betas or (0, 0.99)
    )

"""Training a VQ autoencoder (van den Oord et al. 2017), whose codes a masked model then predicts."""

import math
from collections.abc import Sequence

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from posthoc import distributed
from posthoc.data.encoded import encode_images
from posthoc.data.sources import Data
from posthoc.data.types import Batch, Dataset
from posthoc.errors import PosthocError
from posthoc.families.gan.adversary import DISCRIMINATOR, AdversarialLoss, Adversary
from posthoc.families.gan.networks import Discriminator, PyramidConfig
from posthoc.families.masked.vq import Autoencoder, AutoencoderConfig
from posthoc.metrics.reference import shuffled
from posthoc.schema import Count, Section
from posthoc.seeding import Noise
from posthoc.storage.hashing import weights_fingerprint
from posthoc.tasks.base import Setup, Task
from posthoc.tasks.model import Model
from posthoc.training.optimizers import OptimizerConfig
from posthoc.training.phase import Phase, Step

_DIAGNOSED = 512


class TokenizerAdversary(AdversarialLoss):
    start: Count = 0
    """The sample from which the discriminator trains and the tokenizer tries to fool it."""
    weight: PositiveFloat = 0.02
    """Against the mean squared error."""
    discriminator: PyramidConfig = PyramidConfig()


class TokenizerLoss(Section):
    commitment: NonNegativeFloat = 0.25
    """The pull of the encoder toward its codes. The codes' pull toward the encoder has weight 1."""
    revive_after: Count = 1000
    """Samples for which a code may go unused before it is moved to where it is needed; 0 is never."""
    adversarial: TokenizerAdversary | None = None


class Tokenizer(Task):
    ModelConfig = AutoencoderConfig
    LossConfig = TokenizerLoss
    sampled = ("autoencoder",)
    # Revival writes single rows of the codebook, so it stays whole on every rank.
    eager = ("autoencoder", DISCRIMINATOR)

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        spec = setup.spec
        self.objective: TokenizerLoss = setup.loss
        setup.require_images("a tokenizer", "pixels")
        setup.allow_targets(*([DISCRIMINATOR] if self.objective.adversarial else []))
        self.image_shape = (spec.channels, spec.height, spec.width)
        self.autoencoder = self.networks["autoencoder"] = Autoencoder(setup.model, spec.channels)
        self.autoencoder.check_images(*self.image_shape)
        # Samples since each code was last used. As a buffer, it is part of every checkpoint.
        self.autoencoder.register_buffer("idle", torch.zeros(setup.model.codes, dtype=torch.int64))
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._examples: Dataset | None = None
        self.adversary: Adversary | None = None
        if config := self.objective.adversarial:
            # Labels say nothing on how well an image is reconstructed.
            unlabelled = spec.replace(classes=(), label_dim=0)
            if DISCRIMINATOR not in self.networks:
                self.networks[DISCRIMINATOR] = Discriminator(config.discriminator, unlabelled)
            self.adversary = Adversary(self.networks[DISCRIMINATOR], config, unlabelled)
            # Held-out error alone would favour the blurrier weights from before the adversary.
            self.earliest_stop = config.start

    def phases(self) -> list[Phase]:
        phases = [Phase("tokenizer", ("autoencoder",), self._loss)]
        if self.adversary and self.objective.adversarial:
            phases += self.adversary.phases(self._fakes, self.objective.adversarial.start)
        return phases

    def adjust_optimizer(self, network: str, config: OptimizerConfig) -> OptimizerConfig:
        return self.adversary.optimizer(config) if self.adversary and network == DISCRIMINATOR else config

    def _centred(self, pixels: Tensor) -> Tensor:
        """From the autoencoder's range to the discriminator's."""
        return pixels.float() if self.autoencoder.config.black else pixels.float() * 2 - 1

    def _fakes(self, batch: Batch, step: Step) -> Tensor:
        network = self.autoencoder
        return self._centred(network.pixels(network.codebook[network.encode(batch["image"])]))

    def _loss(self, batch: Batch, step: Step) -> Tensor:
        network = self.autoencoder
        pixels = network.scaled(batch["image"])
        latents = network.latents(pixels)
        tokens = network.nearest(latents)
        codes = network.vq.quantize.embedding(tokens)
        decoded = network.pixels(latents + (codes - latents).detach())
        error = (decoded.float() - pixels).square().flatten(1).mean(1)
        to_encoder = (codes - latents.detach()).square().mean(-1).flatten(1)
        to_codes = (latents - codes.detach()).square().flatten(1).mean(1)
        images = torch.arange(len(tokens), device=tokens.device)
        worst = latents.detach().flatten(1, 2)[images, to_encoder.argmax(1)]
        self._seen.append((tokens.flatten(), worst))
        step.log("reconstruction", error)
        loss = error + to_encoder.mean(1) + self.objective.commitment * to_codes
        if self.adversary and (config := self.objective.adversarial) and step.time >= config.start:
            fooling = self.adversary.generator_loss(self._centred(decoded), batch, step.noise)
            step.log("adversarial", fooling)
            return loss + config.weight * fooling
        return loss

    def after_step(self, phase: Phase, time: int) -> None:
        """Move codes that have long been unused onto the batch's worst-served latents, one an image."""
        if self.adversary and DISCRIMINATOR in phase.networks:
            self.adversary.after_step()
            return
        tokens, worst = (torch.cat(parts) for parts in zip(*self._seen, strict=True))
        self._seen.clear()
        idle, codebook = self.autoencoder.get_buffer("idle"), self.autoencoder.codebook
        used = distributed.total(torch.zeros_like(idle).index_fill_(0, tokens, 1)) > 0
        # A sum of zero-padded rows, since gathering asks the ranks for their lengths and so waits.
        rows = worst.new_zeros(distributed.world_size(), *worst.shape)
        rows[distributed.rank()] = worst
        latents = distributed.total(rows).flatten(0, 1)
        idle.add_(len(latents)).masked_fill_(used, 0)
        if not self.objective.revive_after:
            return
        # The k-th dead code takes the k-th finite latent. With fixed shapes, the host need not wait.
        finite, dead = latents.isfinite().all(1), idle >= self.objective.revive_after
        finite_first = latents[(~finite).byte().argsort(stable=True)]
        turn = dead.cumsum(0) - 1
        revived = dead & (turn < finite.sum())
        codebook.copy_(torch.where(revived[:, None], finite_first[turn.clamp(0, len(latents) - 1)], codebook))
        idle.masked_fill_(revived, 0)

    def held_out_loss(self, batch: Batch, noise: Noise) -> Tensor:
        """The mean squared error of the 8-bit reconstruction, with white at 1."""
        tokens = self.autoencoder.encode(batch["image"])
        return _squared_error(batch["image"], self.autoencoder.decode(tokens))

    def prepare(self, data: Data) -> Data:
        self._examples = data.held_out or data.reference
        return data

    def _real(self, places: Sequence[int]) -> Tensor:
        """The examples at these places of a fixed shuffle, which repeats."""
        assert self._examples, "prepare() comes first"
        order = shuffled(len(self._examples))
        return self._examples.load([order[place % len(order)] for place in places])["image"].to(self.device)

    def diagnose(self) -> dict[str, float]:
        images = self._real(range(min(_DIAGNOSED, len(self._examples or ()))))
        network = self.autoencoder
        tokens, errors = [], []
        for part in images.split(32):
            tokens.append(network.encode(part))
            errors.append(_squared_error(part, network.decode(tokens[-1])))
        counts = torch.cat(tokens).flatten().bincount(minlength=network.config.codes)
        return {
            "psnr": -10 * math.log10(max(float(torch.cat(errors).mean()), 1e-10)),
            "codebook_use": float((counts > 0).float().mean()),
            "perplexity": float(torch.special.entr(counts / counts.sum()).sum().exp()),
        }

    def condition(self, seeds: Sequence[int]) -> Batch:
        return {}

    def sample(self, seeds: Sequence[int], condition: Batch, settings: Section) -> Tensor:
        """The reconstruction of `image`, or without one the decoding of random codes."""
        network = self.autoencoder
        if "mask" in condition:
            raise PosthocError("a tokenizer only reconstructs. Filling in a mask takes a masked model.")
        if "image" in condition:
            return network.decode(network.encode(condition["image"]))
        grid = (side // network.config.factor for side in (self.spec.height, self.spec.width))
        return network.decode(self.noise(seeds).integers("tokens", network.config.codes, *grid))

    def preview(self, seeds: Sequence[int], settings: Section) -> Tensor:
        """Each real image, with its reconstruction to the right."""
        images = self._real(seeds)
        return torch.cat([images, self.sample(seeds, {"image": images}, settings)], dim=-1)


def _squared_error(images: Tensor, decoded: Tensor) -> Tensor:
    return ((decoded.float() - images.float()) / 255).square().flatten(1).mean(1)


def autoencoder_of(model: Model, name: str) -> Autoencoder:
    """The tokenizer that `model` is, or that it was trained with."""
    found = [network for network in model.task.networks.values() if isinstance(network, Autoencoder)]
    if not found:
        raise PosthocError(f"{name} is a {model.blueprint['task']} model, not a tokenizer.")
    # Only training the tokenizer itself counts how long its codes were idle.
    if hasattr(found[0], "idle"):
        del found[0].idle
    return found[0].requires_grad_(False)


def tokenizer_hash(network: Autoencoder) -> Tensor:
    """16 bytes that change with whatever changes the tokens."""
    fingerprint = weights_fingerprint(network.vq, "tokenizer", network.config.black, network.config.groups)
    return torch.tensor(list(bytes.fromhex(fingerprint)), dtype=torch.uint8)


def as_tokens(dataset: Dataset, network: Autoencoder, batch: int | None = None) -> Dataset:
    """`dataset` as tokens, from the cache."""
    fingerprint = tokenizer_hash(network).numpy().tobytes().hex()
    dtype = torch.int16 if network.config.codes <= 2**15 else torch.int32
    return encode_images(dataset, fingerprint, lambda x: {"tokens": network.encode(x).to(dtype)}, batch)

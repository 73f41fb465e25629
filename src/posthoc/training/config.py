"""The sections that steer the loop. Durations count samples."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from posthoc.devices import Precision
from posthoc.limits import MAX_IN_PREVIEW
from posthoc.schema import Count, PositiveCount, Seconds, Section

Std = Annotated[float, Field(gt=0, lt=12**-0.5)]
_LARGEST_BATCH = 2**22


class TrainConfig(Section):
    samples: PositiveCount
    batch: PositiveCount = 64
    """Over all ranks."""
    micro_batch: PositiveCount | None = None
    """The most that one rank takes in one pass. The rest of its share is accumulated."""
    seed: int = Field(0, ge=0)
    device: str = "auto"
    precision: Precision = "fp32"
    tf32: bool | None = None
    """Whether float32 products may use TF32 on CUDA. Unset, convolutions do and matrix products do not."""
    cudnn_benchmark: bool = True
    """Whether cuDNN times its algorithms for each new shape, and keeps the fastest."""
    deterministic: bool = False
    """Whether to use only kernels that repeat bit for bit. They are slower, and some layers have none."""
    parallel: Literal["ddp", "fsdp"] = "ddp"
    gather_precision: Literal["fp32", "bf16"] = "fp32"
    """In which FSDP2 gathers the blocks' weights. Stored weights and gradients stay float32."""
    compile: bool = False
    activation_checkpointing: bool = False
    clip_norm: PositiveFloat | None = None
    max_skipped: PositiveInt = 40
    """Steps in a row with non-finite gradients after which the run stops."""
    time_limit: Seconds | None = None
    timeout: Seconds = 1800.0
    """How long ranks wait for one another."""

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.batch > _LARGEST_BATCH:
            raise ValueError(
                f"train.batch is {self.batch:,}, but one step takes at most {_LARGEST_BATCH:,} samples. "
                "The length of the run is train.samples."
            )
        if self.gather_precision != "fp32" and (self.parallel, self.precision) != ("fsdp", "bf16"):
            raise ValueError(
                "train.gather_precision=bf16 needs train.parallel=fsdp and train.precision=bf16."
            )
        return self


class Periodic(Section):
    every: Count | None = None
    """0 is never; unset is a share of the run."""

    def interval(self, train: TrainConfig, times: int, fewest_steps: int = 1) -> int:
        """`every`, or the whole number of steps that gives about `times` events in the run."""
        if self.every is not None:
            return self.every
        return max(round(train.samples / times / train.batch), fewest_steps) * train.batch


class CheckpointConfig(Periodic):
    keep: PositiveInt = 2
    max_gap: Seconds = 1800.0
    """The most wall-clock time between checkpoints."""


class SnapshotConfig(Periodic):
    dtype: Literal["float32", "float16", "bfloat16"] = "float16"
    plain: bool = False
    """Keep the plain weights at every snapshot time, not only at the end."""


class EmaConfig(Section):
    stds: tuple[Std, ...] = (0.05, 0.10)
    every: PositiveInt = 1
    """In steps."""
    offload: bool = False


class PreviewConfig(Periodic):
    count: int = Field(40, gt=0, le=MAX_IN_PREVIEW)


class LogConfig(Periodic):
    tensorboard: bool = False
    wandb: bool = False
    project: str = "posthoc"


class LoopConfig(Section):
    train: TrainConfig
    checkpoint: CheckpointConfig = CheckpointConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    ema: EmaConfig = EmaConfig()
    log: LogConfig = LogConfig()

"""Profiles: how an average weights the training time before it."""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from posthoc.errors import PosthocError

__all__ = [
    "ExponentialProfile",
    "InstantProfile",
    "MixedProfile",
    "PowerProfile",
    "Profile",
    "UniformProfile",
]

MAX_STD = 12**-0.5


def _is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def format_number(value: float, decimals: int = 0) -> str:
    """At least `decimals` places, and more only where those would lose the value."""
    whole, _, fraction = np.format_float_positional(float(f"{value:.12g}"), trim="-").partition(".")
    return f"{whole}.{fraction.ljust(decimals, '0')}".rstrip(".")


@dataclass(frozen=True)
class PowerProfile:
    """Weights the model at time t by t**exponent (Karras et al. 2024)."""

    exponent: float

    def __post_init__(self) -> None:
        if not -0.5 < self.exponent < math.inf:
            raise PosthocError(f"a power profile's exponent must be above -0.5, not {self.exponent}.")

    @classmethod
    def from_std(cls, std: float) -> "PowerProfile":
        """The profile whose standard deviation is `std` times the length of the run."""
        if not _is_positive(std) or not 1e-9 <= std < MAX_STD:
            raise PosthocError(
                f"std {std} is out of range: it must be above 0 and below 1/sqrt(12) = {MAX_STD:.4f}."
            )
        # The formula of `std` below, solved for the exponent: a cubic, whose largest root is the one.
        precision = float(std) ** -2
        return cls(float(np.roots([1, 7, 16 - precision, 12 - precision]).real.max()))

    @property
    def std(self) -> float:
        gamma = self.exponent
        exact = math.sqrt((gamma + 1) / (gamma + 3)) / (gamma + 2)
        return float(f"{exact:.12g}")  # So that 0.05 comes back as 0.05.

    @property
    def tag(self) -> str:
        return format_number(self.std, 3)

    def __str__(self) -> str:
        return f"std {format_number(round(self.std, 6), 3)}"

    def blend(self, now: int, elapsed: int) -> float:
        """The share of the average that the last `elapsed` samples take."""
        if elapsed >= now:
            return 1.0
        # expm1 and log1p keep their digits late in a run, when elapsed / now is about 1e-7.
        return -math.expm1((self.exponent + 1) * math.log1p(-elapsed / now))

    def tail(self, times: np.ndarray, end: float) -> np.ndarray:
        """The share of the average at `end` that lies after each of `times`."""
        return 1 - np.minimum(times / end, 1) ** (self.exponent + 1)


@dataclass(frozen=True)
class ExponentialProfile:
    """The classic EMA. With `warmup`, the half-life is at most that share of the time so far."""

    half_life: float
    warmup: float | None = None
    decay: float | None = field(default=None, compare=False)  # as it was asked for; only names the profile

    def __post_init__(self) -> None:
        if not _is_positive(self.half_life):
            raise PosthocError(f"a half-life must be a number above 0, not {self.half_life!r}.")
        if self.warmup is not None and not (_is_positive(self.warmup) and self.warmup <= 1):
            raise PosthocError(f"warmup must be above 0 and at most 1, not {self.warmup!r}. EDM2 uses 0.09.")

    @classmethod
    def from_decay(cls, decay: float, batch: float = 1, warmup: float | None = None) -> "ExponentialProfile":
        """The profile that keeps `decay` of the average at each step of `batch` samples."""
        if not _is_positive(decay) or decay >= 1:
            raise PosthocError(f"decay {decay} is out of range: it must be above 0 and below 1.")
        return cls(batch * math.log(0.5) / math.log(decay), warmup, float(decay))

    @property
    def warm_until(self) -> float:
        return self.half_life / self.warmup if self.warmup else 0.0

    @property
    def tag(self) -> str:
        if self.decay:
            return f"decay{format_number(self.decay)}"
        return f"halflife{format_number(self.half_life)}"

    def __str__(self) -> str:
        return f"decay {self.decay}" if self.decay else f"half-life {format_number(self.half_life)}"

    def blend(self, now: int, elapsed: int) -> float:
        return float(self.tail(np.array(float(now - elapsed)), now))

    def tail(self, times: np.ndarray, end: float) -> np.ndarray:
        times, turn = np.minimum(times, end), min(self.warm_until, end)
        halvings = (end - np.maximum(times, turn)) / self.half_life
        if self.warmup:
            with np.errstate(divide="ignore"):
                halvings = halvings - np.log(np.minimum(times, turn) / turn) / self.warmup
        return -np.expm1(math.log(0.5) * halvings)


@dataclass(frozen=True)
class UniformProfile:
    """Weights the last `window` of the run evenly, or all of a shorter run."""

    window: float

    def __post_init__(self) -> None:
        if not _is_positive(self.window):
            raise PosthocError(f"a window must be a number above 0, not {self.window!r}.")

    @property
    def tag(self) -> str:
        return f"window{format_number(self.window)}"

    def __str__(self) -> str:
        return f"window {format_number(self.window)}"

    def tail(self, times: np.ndarray, end: float) -> np.ndarray:
        return np.clip((end - times) / min(self.window, end), 0, 1)


@dataclass(frozen=True)
class InstantProfile:
    """The plain weights."""

    tag = "plain"

    def __str__(self) -> str:
        return "plain"

    def tail(self, times: np.ndarray, end: float) -> np.ndarray:
        return (times < end).astype(float)


@dataclass(frozen=True)
class MixedProfile:
    """Given coefficients of whole checkpoints, as pairs of a time and a coefficient. Nothing is solved."""

    coefficients: tuple[tuple[int, float], ...]
    name: str = field(default="mix", compare=False)

    def __post_init__(self) -> None:
        pairs = tuple(sorted((int(time), float(share)) for time, share in self.coefficients if share))
        object.__setattr__(self, "coefficients", pairs)
        total = sum(share for _, share in pairs)
        if not math.isclose(total, 1, abs_tol=1e-6):
            raise PosthocError(f"the coefficients of an average must sum to 1, not {total:g}.")

    @classmethod
    def even(cls, times: Collection[int], name: str) -> "MixedProfile":
        return cls(tuple((time, 1 / len(times)) for time in times), name)

    @property
    def tag(self) -> str:
        """A mixture without a name of its own is told from others by a hash."""
        unnamed = f"{zlib.crc32(repr(self.coefficients).encode()):08x}" if self.name == "mix" else ""
        return self.name.replace(" ", "") + unnamed

    def __str__(self) -> str:
        return self.name

    def tail(self, times: np.ndarray, end: float) -> np.ndarray:
        return np.sum([share * (times < time) for time, share in self.coefficients], 0)


Profile = PowerProfile | ExponentialProfile | UniformProfile | InstantProfile | MixedProfile
PLAIN = InstantProfile()
_KINDS: dict[str, Any] = {
    "power": PowerProfile,
    "exponential": ExponentialProfile,
    "uniform": UniformProfile,
    "instant": InstantProfile,
    "mixed": MixedProfile,
}


def as_profile(length: float | Profile | Mapping[int, float] | None) -> Profile:
    """A number is a power profile's std, a mapping is {time: coefficient}, and None is the plain weights."""
    if length is None:
        return PLAIN
    if isinstance(length, Mapping):
        return MixedProfile(tuple(length.items()))
    return length if isinstance(length, Profile) else PowerProfile.from_std(length)


def to_record(profile: Profile) -> dict[str, Any]:
    kind = next(name for name, cls in _KINDS.items() if isinstance(profile, cls))
    readable = {"std": profile.std} if isinstance(profile, PowerProfile) else {}
    return {"kind": kind, **asdict(profile), **readable}


def from_record(record: dict[str, Any]) -> Profile:
    return _KINDS[record["kind"]](**{key: record[key] for key in record if key not in ("kind", "std")})


def same(first: Profile, second: Profile) -> bool:
    """Equal but for the last digits, in which two machines' roots and logarithms may differ."""
    if isinstance(first, ExponentialProfile) and isinstance(second, ExponentialProfile):
        return math.isclose(first.half_life, second.half_life) and first.warmup == second.warmup
    if isinstance(first, PowerProfile) and isinstance(second, PowerProfile):
        return math.isclose(first.exponent, second.exponent)
    return first == second

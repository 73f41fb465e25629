"""Random numbers that are a function of what they are for, not of what was drawn before."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from posthoc.devices import to_device

# SplitMix64's constants (Steele et al. 2014), as the signed integers that torch holds.
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that differs whenever any part does."""
    text = "\0".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def _mix_(state: Tensor) -> Tensor:
    for shift, factor in _ROUNDS:
        # The mask turns torch's arithmetic shift into a logical one.
        state ^= (state >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        if factor != 1:
            state *= factor
    return state


@dataclass(frozen=True)
class Noise:
    """One random stream for each item of a batch.

    A draw depends only on the item's key and the draw's name: not on the batch, the rank, the device
    or earlier draws. The same name gives the same numbers again. Results have shape (items, *shape).
    """

    keys: Tensor

    @classmethod
    def of(cls, items: Sequence[int] | Tensor, *salt: int | str, device: torch.device | str = "cpu") -> Self:
        """Streams for image seeds or stream positions; `salt` tells apart their uses."""
        numbers = torch.as_tensor(items, dtype=torch.int64).cpu()
        return cls(to_device(_mix_(numbers * _GOLDEN + derive_seed(*salt)), device))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, items: slice | Tensor) -> Self:
        return type(self)(self.keys[items])

    def fork(self, name: int | str) -> Self:
        """Independent streams for the same items."""
        return type(self)(_mix_(self.keys ^ derive_seed("fork", name)))

    def uniform(self, name: int | str, *shape: int) -> Tensor:
        """float32, strictly between 0 and 1."""
        count = math.prod(shape)
        counters = torch.arange((count + 1) // 2, device=self.keys.device) * _GOLDEN + derive_seed(name)
        words = _mix_(self.keys[:, None] + counters).view(torch.int32)[:, :count]
        return (words & (2**23 - 1)).float().add_(0.5).mul_(2.0**-23).reshape(len(self), *shape)

    def normal(self, name: int | str, *shape: int) -> Tensor:
        return self.uniform(name, *shape).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

    def gumbel(self, name: int | str, *shape: int) -> Tensor:
        return self.uniform(name, *shape).log_().neg_().log_().neg_()

    def integers(self, name: int | str, below: int, *shape: int) -> Tensor:
        """int64 from 0 to `below` - 1."""
        return (self.uniform(name, *shape) * below).long().clamp_(max=below - 1)


def numpy_normal(function: str, salt: str, name: str, shape: Sequence[int]) -> str:
    """The source of a `function` of a seed that gives `Noise.of([seed], salt).normal(name, *shape)`.

    It is for programs without posthoc, and needs `np` and `statistics.NormalDist`.
    """
    count = math.prod(shape)
    (_, first), (_, second), _ = _ROUNDS
    return f'''def mix(state):
    """SplitMix64."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64({first % 2**64:#x})
    state = (state ^ (state >> np.uint64(27))) * np.uint64({second % 2**64:#x})
    return state ^ (state >> np.uint64(31))


def {function}(seed):
    """The noise that posthoc draws for this seed. Any other standard normal noise serves too."""
    golden = np.uint64({_GOLDEN % 2**64:#x})
    key = mix(np.array([seed], np.uint64) * golden + np.uint64({derive_seed(salt):#x}))
    counters = np.arange({(count + 1) // 2}, dtype=np.uint64) * golden + np.uint64({derive_seed(name):#x})
    words = mix(key + counters).view(np.uint32)[:{count}]
    shares = (words % 2**23 + 0.5) / 2**23
    return np.array([NormalDist().inv_cdf(share) for share in shares], np.float32).reshape({tuple(shape)})'''

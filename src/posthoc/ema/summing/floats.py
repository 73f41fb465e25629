"""Between a tensor's stored bits and its numbers.

numpy and ml_dtypes cast 16-bit floats in software. NumKong uses the processor's own instructions, and is
10 to 20 times as quick.
"""

import numkong
import numpy as np

from posthoc.errors import PosthocError
from posthoc.weights.layout import ITEM_SIZES

_SIGN = 0x8000
_INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80}


def bits_type(dtype: str) -> np.dtype:
    return np.dtype(f"u{ITEM_SIZES[dtype]}")


def decode(bits: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(dtype)


def widen(bits: np.ndarray, dtype: str, into: np.ndarray) -> None:
    """`decode` into a contiguous array of a wider type."""
    if into.dtype == np.float32 and dtype == "bfloat16":
        np.left_shift(bits, 16, out=into.view(np.uint32), dtype=np.uint32)
    elif into.dtype == np.float32 and dtype == "float16":
        numkong.astype(bits.view(np.float16), "float32", out=into)
    else:
        np.copyto(into, decode(bits, dtype))


@np.errstate(all="ignore")
def narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    """The bits of the nearest numbers in `dtype`, with ties to even."""
    if dtype == "bfloat16" and np.isnan(values.max(initial=0)):
        # Rounding carries from some NaNs' bits, such as CUDA's 0x7FFFFFFF, and would make them 0.
        values = np.where(np.isnan(values), np.nan, values)
    if values.size and (dtype == "bfloat16" or (dtype == "float16" and values.dtype == np.float32)):
        halves = numkong.astype(values.astype(np.float32, copy=False), dtype)  # type: ignore[arg-type]
        return np.frombuffer(halves, np.uint16).reshape(values.shape)
    kind = bits_type(dtype)
    return values.astype(dtype, copy=False).view(kind) if values.size else np.empty(values.shape, kind)


def all_finite(bits: np.ndarray, dtype: str) -> bool:
    if dtype not in _INFINITIES:
        return bool(np.isfinite(bits.view(dtype)).all())
    # As integers, inf and NaN are the largest of either sign.
    largest_positive, largest_negative = bits.view(np.int16).max(initial=0), bits.max(initial=0)
    return bool(largest_positive < _INFINITIES[dtype] and largest_negative < _SIGN | _INFINITIES[dtype])


def encode(values: np.ndarray, dtype: str, name: str) -> np.ndarray:
    """`narrow`, but a value that would overflow float16 is an error. `name` is the tensor's."""
    bits = narrow(values, dtype)
    if dtype == "float16" and (np.isinf(decode(bits, dtype)) & np.isfinite(values)).any():
        raise PosthocError(f"'{name}' has values too large for float16. Choose float32 as the dtype.")
    return bits


def convert(bits: np.ndarray, stored: str, dtype: str, name: str) -> np.ndarray:
    return bits if stored == dtype else encode(decode(bits, stored), dtype, name)

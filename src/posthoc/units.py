"""Counts, sizes and durations as people write them."""

import re
from decimal import Decimal

from posthoc.errors import PosthocError

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_TERA = {"t": 10**12, "ti": 2**40}
_BYTES = {prefix + unit: scale for prefix, scale in (_COUNTS | _TERA).items() for unit in ("", "b")}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_QUANTITY = re.compile(r"(-?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?) ?([a-z]*)")


def _scaled(value: object, scales: dict[str, int]) -> Decimal | None:
    match = _QUANTITY.fullmatch(str(value).strip().replace("_", "").lower())
    return Decimal(match[1]) * scales[match[2]] if match and match[2] in scales else None


def parse_count(value: object) -> int:
    """`50k`, `2M`, `8Mi` or a plain whole number."""
    count = _scaled(value, _COUNTS)
    if count is None or count != count.to_integral_value():
        raise PosthocError(f"{value!r} is not a whole number of samples. Write it like 4096, 50k, 2M or 8Mi.")
    return int(count)


def parse_bytes(value: object) -> int:
    """`2GB`, `512MiB`, `2G` or a plain number of bytes."""
    size = _scaled(value, _BYTES)
    if size is None:
        raise PosthocError(f"{value!r} is not a size in bytes. Write it like 500MB, 2GB or 4GiB.")
    return int(size)


def parse_seconds(value: object) -> float:
    """`90s`, `30m`, `4h`, `2d` or a plain number of seconds."""
    seconds = _scaled(value, _SECONDS)
    if seconds is None:
        raise PosthocError(f"{value!r} is not a length of time. Write it like 90s, 30m, 4h or 2d.")
    return float(seconds)


def format_count(count: float) -> str:
    """Three digits and a suffix, for display."""
    for scale, suffix in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= scale * 0.9995:
            return f"{count / scale:.3g}{suffix}"
    return f"{count:.3g}"


def format_calls(calls: int | None) -> str:
    return "1 call" if calls == 1 else f"{calls} calls"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02d}m"
    return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"

"""Counts far above real use, past which a request is refused before it can exhaust the machine."""

from posthoc.errors import PosthocError

MAX_SAMPLES = 10**7
"""Drawn by one command, and each written to the disk."""
MAX_HELD = 10**6
"""Samples of one score, whose features are all in memory at once."""
MAX_IN_PREVIEW = 4096
"""Pictures in a grid of training or of a report."""
MAX_IN_GRID = 2**16
MAX_GRID_PIXELS = 2**28
MAX_FRAMES = 10**6
"""Of a clip that is written as it is drawn."""
MAX_CLIP_FRAMES = 4096
"""Of a clip that is whole in memory, to be scored or trained on."""
MAX_CALLS = 10_000
"""Of the network, for one sample."""
MAX_FEATURE_SIZE = 2048
MAX_TEXT_LENGTH = 4096
"""Tokens of a prompt."""


def check_count(what: str, count: int | None, limit: int, advice: str = "") -> None:
    """`what` is the flag or key, or says what is counted."""
    if count is not None and count > limit:
        raise PosthocError(f"{what} is {count:,}, and the limit is {limit:,}. {advice}".strip())

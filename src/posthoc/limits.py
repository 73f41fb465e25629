"""Counts and sizes far above real use. Past them, input is refused before it can exhaust the machine."""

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

# Of files.
MAX_PIXELS = 2**27
"""Per image or video frame: 134 million, above a 100-megapixel camera's."""
MAX_IMAGE_BYTES = 2**30
MAX_PROFILE_BYTES = 2**25
"""A PNG's colour profile, or one of its comments, unpacked."""
MAX_ARCHIVE_MEMBERS = 20_000_000
MAX_METADATA_BYTES = 2**30
MAX_CAPTION_BYTES = 2**20
MAX_ARRAY_BYTES = 2**34
"""For IDX and .npz files, which are unpacked into memory; .npy files are mapped and have no limit."""
MAX_INFLATION = 1000
"""How many times its size a .tar.gz may unpack to, once that is over 1 GiB."""
SLOWEST_FPS, FASTEST_FPS = 0.01, 1000


def check_count(what: str, count: int | None, limit: int, advice: str = "") -> None:
    """`what` is the flag or key, or says what is counted."""
    if count is not None and count > limit:
        raise PosthocError(f"{what} is {count:,}, and the limit is {limit:,}. {advice}".strip())

"""Sizes far above real use, past which a file is refused before it can exhaust the machine."""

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

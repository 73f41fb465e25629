"""Tell what kind of data a path holds, and hand it to its reader."""

from pathlib import Path

from posthoc.data import arrays
from posthoc.data.config import SetConfig
from posthoc.data.decoding import IMAGE_SUFFIXES
from posthoc.data.listing import Listing
from posthoc.data.stores import Folder, suffix_of
from posthoc.errors import PosthocError


def list_path(options: SetConfig, clips: bool) -> Listing:
    if options.path == "digits":
        return arrays.list_digits()
    path = arrays.fashion_folder(options.split) if options.path == "fashion-mnist" else Path(options.path)
    if not path.exists():
        raise PosthocError(f"{path} does not exist.")
    if path.is_file():
        return arrays.list_numpy(path)
    store = Folder(path)
    if idx := [path / name for name in store.names if arrays.IDX_IMAGES.search(name)]:
        return arrays.list_idx(idx, options.split)
    names = [name for name in store.names if suffix_of(name) in IMAGE_SUFFIXES]
    if not names:
        raise PosthocError(f"{path} has no images.")
    listing = Listing(str(path), names, store)
    if all("/" in name for name in names):
        listing.set_labels([name.partition("/")[0] for name in names])
    return listing

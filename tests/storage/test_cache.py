import os
import time

import pytest

from posthoc.errors import PosthocWarning
from posthoc.storage.atomic import write_text
from posthoc.storage.cache import CacheEntry
from posthoc.storage.stamps import stamp


def test_a_folders_stamp_follows_the_files_inside_it(tmp_path):
    write_text(tmp_path / "unet/weights", "old")
    first, before = stamp(tmp_path), (tmp_path / "unet/weights").stat()
    (tmp_path / ".lock").touch()
    (tmp_path / "unet/loop").symlink_to(tmp_path)
    assert stamp(tmp_path) == first
    time.sleep(0.02)
    (tmp_path / "unet/weights").write_text("new")
    os.utime(tmp_path / "unet/weights", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stamp(tmp_path) != first


@pytest.mark.parametrize("inner", [".", "part/file"])
def test_an_entry_is_made_once_and_again_after_damage(tmp_path, inner):
    entry, made = CacheEntry(tmp_path / "entry"), []

    def write(path):
        made.append(path)
        write_text(path / inner, "whole")

    entry.made(write)
    entry.made(write)
    assert len(made) == 1
    (entry.path / inner).write_text("wrong")
    with pytest.warns(PosthocWarning, match="damaged"):
        assert (entry.made(write) / inner).read_text() == "whole"
    entry.seal.unlink()
    assert not entry.is_whole()

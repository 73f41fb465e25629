import pytest

from posthoc.errors import PosthocError
from posthoc.storage.atomic import atomic_path, write_text


def test_a_failed_write_leaves_the_old_content_and_no_litter(tmp_path):
    write_text(tmp_path / "a.txt", "old")
    with pytest.raises(PosthocError, match=r"a\.txt: No space"), atomic_path(tmp_path / "a.txt") as partial:
        partial.write_text("ne")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.txt", "old")]


def test_a_folder_is_replaced_whole(tmp_path):
    for name in ("first", "second"):
        with atomic_path(tmp_path / "best") as partial:
            write_text(partial / name, name)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["best", "second"]

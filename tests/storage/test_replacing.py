import os
import shutil

import pytest

from posthoc.errors import PosthocError, PosthocWarning
from posthoc.storage.atomic import write_text
from posthoc.storage.copying import copy_inside
from posthoc.storage.replacing import replacing

pytestmark = pytest.mark.filterwarnings("error::posthoc.errors.PosthocWarning")


def contents(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*") if file.is_file()
    }


def save(path, *names, text="ours", **options):
    with replacing(path, lambda old: (old / "mark").read_text(), **options) as draft:
        for name in ("mark", *names):
            write_text(draft / name, text)


def test_what_we_wrote_is_replaced_and_leaves_no_trace(tmp_path):
    save(tmp_path / "best", "guide/weights")
    save(tmp_path / "best", text="newer")
    assert contents(tmp_path) == {"best/mark": "newer"}


@pytest.mark.parametrize("name", ["notes", "weights", ".hidden"])
@pytest.mark.parametrize("size", [4, 5_000_000])
def test_an_added_or_edited_file_is_set_aside_even_with_its_old_size_and_time(tmp_path, name, size):
    save(tmp_path / "best", "weights", text="o" * size)
    before = (tmp_path / "best/weights").stat()
    while (tmp_path / "best" / name).write_text("m" * size):  # Until the file system's clock has moved.
        if (tmp_path / "best" / name).stat().st_ctime_ns != before.st_ctime_ns:
            break
    os.utime(tmp_path / "best" / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(PosthocWarning, match=rf"such as {name}, so it was moved to .*set-aside"):
        save(tmp_path / "best", "weights")
    assert contents(tmp_path)[f"set-aside/000/best/{name}"] == "m" * size


def test_an_output_without_a_record_is_set_aside_unless_the_new_one_is_the_same(tmp_path):
    save(tmp_path / "best")
    for name in ("same", "other"):
        shutil.copytree(tmp_path / "best", tmp_path / name)
    save(tmp_path / "same", "more")
    with pytest.warns(PosthocWarning, match="not on posthoc's record"):
        save(tmp_path / "other", text="newer")
    assert contents(tmp_path / "set-aside") == {"000/other/mark": "ours"}


def test_a_foreign_folder_is_refused_or_set_aside(tmp_path):
    write_text(tmp_path / "theirs/notes", "mine")
    with pytest.raises(PosthocError, match=r"theirs holds other files.*--out"):
        save(tmp_path / "theirs")
    with pytest.warns(PosthocWarning, match="not written by this command"):
        save(tmp_path / "theirs", flag=None)
    assert contents(tmp_path)["set-aside/000/theirs/notes"] == "mine"


def test_without_a_recogniser_the_record_alone_decides(tmp_path):
    def write(name, text):
        with replacing(tmp_path / name) as draft:
            draft.write_text(text)

    write("model", "first")
    write("model", "second")
    (tmp_path / "model").write_text("edited")
    with pytest.warns(PosthocWarning, match="has changed since"):
        write("model", "third")
    (tmp_path / "theirs").write_text("mine")
    with pytest.raises(PosthocError, match="posthoc did not write it"):
        write("theirs", "first")
    assert contents(tmp_path) == {"model": "third", "set-aside/000/model": "edited", "theirs": "mine"}


@pytest.mark.parametrize(("out", "relation"), [("link", "is"), ("link/a/b", "lies inside"), ("a", "holds")])
def test_an_output_keeps_apart_from_the_inputs(tmp_path, out, relation):
    save(tmp_path / "a/in")
    (tmp_path / "link").symlink_to(tmp_path / "a/in")
    with pytest.raises(PosthocError, match=f"{relation} the input"):
        save(tmp_path / out, inputs=[None, "owner/name", tmp_path / "a/in"])


def test_only_what_lies_inside_an_input_is_copied(tmp_path):
    model = tmp_path / "models--me--model/snapshots/abc"
    write_text(tmp_path / "private", "secret")
    write_text(tmp_path / "models--me--model/blobs/123", "blob")
    write_text(model / "part/config", "own")
    links = {"blob": "../../blobs/123", "near": "part/config", "far": tmp_path / "private", "up": tmp_path}
    for name, target in (links | {"zero": "/dev/zero", "part/loop": "..", "broken": "gone"}).items():
        (model / name).symlink_to(target)
    with pytest.warns(PosthocWarning, match="left out") as warned:
        copy_inside(model, tmp_path / "copy")
    assert contents(tmp_path / "copy") == {"blob": "blob", "near": "own", "part/config": "own"}
    assert len(warned) == 5

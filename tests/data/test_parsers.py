"""Properties of the parsers, on inputs that Hypothesis derives from a fixed seed."""

import csv
import io
import json
import os
import posixpath
import re
import struct
from contextlib import suppress

import numpy as np
import pytest
import yaml
from datafiles import flat, opened, write
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from posthoc.data.files.stores import inside_name
from posthoc.data.files.tables import parse_table
from posthoc.data.prompts import read_prompts
from posthoc.data.readers.arrays import parse_idx
from posthoc.errors import PosthocError
from posthoc.storage.text import decode_text, guess_encoding

# POSTHOC_EXAMPLES=5000 fuzzes for longer.
examples = int(os.environ.get("POSTHOC_EXAMPLES", "60"))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=examples)
awkward = st.text('ab é,;\t|"\n\\', max_size=8)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a.png", "../a.png", "", "1"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["labels", "a.png", "posthoc"]), inner)
    ),
    max_leaves=5,
)


@seeded
@given(
    st.lists(awkward, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.booleans(),
)
def test_whatever_csv_writes_is_read_back(captions, delimiter, quoting, titled):
    rows = [["My set"], []] * titled + [["File_Name", "text"]] + [["a.png", caption] for caption in captions]
    csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(
        rows
    )
    table = parse_table(file.getvalue(), "a.csv", ["file_name"])
    # Blanks between a quote and the end of a line go, also inside a cell. Stored fingerprints rest on that.
    expected = [re.sub('" +\n', '"\n', caption).strip() for caption in captions]
    assert [row.get("text", "") for _, row in table.rows] == expected


@seeded
@given(
    st.lists(awkward | st.sampled_from(["file_name", "{", "}", "[]"])), st.sampled_from(["a.csv", "a.jsonl"])
)
def test_any_text_is_a_table_or_a_clear_error(pieces, name):
    with suppress(PosthocError):
        table = parse_table("".join(pieces), name, ["file_name"])
        assert all(row.keys() <= set(table.columns) for _, row in table.rows)


@seeded
@given(st.lists(st.sampled_from(["..", ".", "/", "\\", "a", "C:"]), max_size=9), st.sampled_from(["", "sub"]))
def test_no_path_leaves_the_data_set(pieces, folder):
    if (name := inside_name("".join(pieces), folder)) is not None:
        assert posixpath.normpath(posixpath.join("/set", name)) == f"/set/{name}".rstrip("/")


@seeded
@given(arrays.arrays(">i2", arrays.array_shapes(max_dims=4, max_side=3)), st.integers(1, 40))
def test_idx_is_read_back_and_any_cut_is_noticed(values, cut):
    content = struct.pack(f">HBB{values.ndim}I", 0, 0x0B, values.ndim, *values.shape) + values.tobytes()
    assert np.array_equal(parse_idx(io.BytesIO(content), "a"), values)
    for damaged in (content[:-cut], content + bytes(cut), content[:4] + b"\xff" + content[5:]):
        with pytest.raises(PosthocError):
            parse_idx(io.BytesIO(damaged), "a")


@pytest.mark.filterwarnings("ignore::posthoc.errors.PosthocWarning")
@seeded
@given(documents, st.sampled_from(["dataset.json", "style.json"]), st.booleans())
def test_any_json_is_metadata_or_a_clear_error(tmp_path_factory, document, name, as_label):
    document = {"labels": [["a.png", document]]} if as_label else document
    folder = write(tmp_path_factory.getbasetemp() / name, {"a.png": flat(1), name: json.dumps(document)})
    with suppress(PosthocError):
        assert len(opened(folder / name).reference.load([0])["image"]) == 1


cells = st.sampled_from(
    [
        "a.png",
        "set/b.png",
        "",
        "1",
        "-1",
        "2020",
        "1,5",
        "1e+99",
        "n/a",
        "thé",
        "猫",
        '"',
        "\0",
        "²",
        "9" * 19,
    ]
)
rows = st.lists(st.lists(cells, max_size=4), max_size=3)
json_rows = st.lists(
    st.fixed_dictionaries(
        {"file_name": st.sampled_from(["a.png", "b.png", "\ud800", 1])},
        optional={"text": documents | cells, "label": documents | cells},
    ),
    max_size=3,
)


@st.composite
def table_files(draw):
    if draw(st.booleans()):
        name, text = "metadata.jsonl", "\n".join(map(json.dumps, draw(json_rows)))
    else:
        delimiter = draw(st.sampled_from(",;\t"))
        table = [["file_name", "label", "text"], ["b.png", draw(cells)], *draw(rows)]
        name, text = "metadata.csv", draw(st.sampled_from(["\n", "\r"])).join(map(delimiter.join, table))
    encoding = draw(st.sampled_from(["utf-8", "utf-16", "gbk", "cp1252"]))
    return name, text.encode(encoding, "replace") + draw(st.just(b"") | st.binary(max_size=3))


@pytest.mark.filterwarnings("ignore::posthoc.errors.PosthocWarning")
@seeded
@given(table_files(), st.booleans())
def test_any_table_gives_labels_that_fit_or_a_clear_error(tmp_path_factory, table, direct):
    name, content = table
    folder = write(tmp_path_factory.getbasetemp() / name / "set", {"a.png": 1, "b.png": 2, name: content})
    with suppress(PosthocError):
        assert all(read_prompts(folder / name))
    with suppress(PosthocError):
        dataset = opened(folder / name if direct else folder, skip_bad=True).reference
        batch, classes = dataset.load(range(len(dataset))), dataset.spec.classes
        assert all(isinstance(caption, str) for caption in batch.get("caption", ()))
        assert not classes or all(0 <= label < len(classes) for label in batch["label"])


card_keys = st.sampled_from(["config_name", "data_files", "data_dir", "default", "split", "path"])
cards = st.recursive(
    st.sampled_from([None, True, 1, "default", "train", "a*", "**", "[", "../a.png"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(card_keys, inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(cards | st.lists(st.dictionaries(card_keys, cards), max_size=2), st.sampled_from([None, "default"]))
def test_any_data_set_card_gives_files_or_a_clear_error(tmp_path_factory, configs, subset):
    card = f"---\n{yaml.safe_dump({'configs': configs})}---\n"
    folder = write(tmp_path_factory.getbasetemp() / "card", {"a.png": 1, "b.png": 2, "README.md": card})
    with suppress(PosthocError):
        assert len(opened(folder, subset=subset).reference) in (1, 2)


@seeded
@given(st.text(st.characters(exclude_categories=["C"])), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_unicode_text_is_never_misread(text, encoding):
    data = text.encode(encoding)
    assert decode_text(data, "a", guess_encoding(data).encoding) == text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'a café, dim\n# "one"\n'),
        ("a.txt", '"a café, dim"\r\n\r\n # "one"\t\r\n'.encode("utf-16")),
        ("a.csv", 'Prompts\n\nID;Prompt\n1;a café, dim\n;\n2;"# ""one"""\n'.encode("cp1252")),
        ("a.csv", '\ufeffprompt\n"a café, dim"\n"# ""one"""'),
        ("a.csv", 'prompt\na café, dim\n"# ""one"""'),
        ("a.json", json.dumps(["a café, dim", '# "one"'])),
        ("a.jsonl", '{"text": "a café, dim"}\n{"text": "# \\"one\\""}'),
    ],
)
def test_prompt_files(tmp_path, name, content):
    assert read_prompts(write(tmp_path, {name: content}) / name) == ["a café, dim", '# "one"']


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.txt", " \n", "no prompts"), ("a.csv", "a cat", "no header"), ("a.json", "{}", "list")],
)
def test_faulty_prompt_files(tmp_path, name, content, cause):
    with pytest.raises(PosthocError, match=cause):
        read_prompts(write(tmp_path, {name: content}) / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "id,prompt\n1,a cat\n2,\n"), ("a.jsonl", '{"prompt": "a"}\n\n{"promt": "b"}\n')],
)
def test_a_row_without_a_prompt_is_named(tmp_path, name, content):
    with pytest.raises(PosthocError, match="no prompt on line 3"):
        read_prompts(write(tmp_path, {name: content}) / name)

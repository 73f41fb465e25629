import pytest
from datafiles import everything, flat, levels, opened, write

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.errors import PosthocError

arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


def test_what_hugging_face_datasets_writes(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["z", "a"]),
        "text": datasets.Value("string"),
    }
    rows = {
        "image": [{"bytes": flat(n), "path": None} for n in (1, 2, 3)],
        "label": [1, 0, 1],
        "text": list("xyz"),
    }
    train = datasets.Dataset.from_dict(rows, datasets.Features(features))
    datasets.DatasetDict(train=train, test=train.select([1])).save_to_disk(tmp_path / "saved")
    train.select([0, 1]).to_parquet(tmp_path / "repo/data/train-00000-of-00002.parquet")
    train.select([2]).to_parquet(tmp_path / "repo/data/train-00001-of-00002.parquet")
    train.select([1]).to_parquet(tmp_path / "repo/data/test-00000-of-00001.parquet")
    own = open_data(DataConfig(target="datasets.load_dataset"), lambda target, params: train)
    for data in (opened(tmp_path / "saved"), opened(tmp_path / "repo"), own):
        batch = data.reference.load(range(len(data.reference)))
        assert data.spec.classes == ("z", "a")
        assert (levels(batch), batch["label"].tolist(), batch["caption"]) == (
            [1, 2, 3],
            [1, 0, 1],
            list("xyz"),
        )
    assert levels(everything(tmp_path / "repo", split="test")) == [2]


def test_plain_parquet_is_read_afresh_when_it_changes(tmp_path):
    for level in (1, 200):
        parquet.write_table(arrow.table({"picture": [flat(level)], "Class": ["cat"]}), tmp_path / "a.parquet")
        assert levels(everything(tmp_path / "a.parquet")) == [level]
    assert opened(tmp_path).spec.classes == ("cat",)


def test_faults_are_named_and_paths_are_not_followed(tmp_path):
    write(tmp_path, {"outside.png": 1, "cut.parquet": "PAR1"})
    parquet.write_table(arrow.table({"text": ["a"]}), tmp_path / "text.parquet")
    rows = [{"bytes": flat(1), "path": ""}, {"bytes": None, "path": str(tmp_path / "outside.png")}]
    parquet.write_table(arrow.table({"image": rows}), tmp_path / "paths.parquet")
    for name, cause in {
        "cut": "damaged",
        "text": "no column of encoded",
        "paths": "row 1: holds a path",
    }.items():
        with pytest.raises(PosthocError, match=cause):
            opened(tmp_path / f"{name}.parquet")

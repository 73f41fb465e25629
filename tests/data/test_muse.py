import io
import tarfile

import numpy as np
import pytest
from tiny import checkpoint, train

from posthoc.data.config import DataConfig
from posthoc.data.sources import open_data
from posthoc.errors import PosthocError

TOKENS = np.random.default_rng(0).integers(1024, size=(5, 256))


def opened(path, **options):
    return open_data(DataConfig(path=path, **options)).reference


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def test_the_feature_array_gives_labels_and_grids(cli, tmp_path):
    np.save(tmp_path / "train.npy", np.column_stack([[3, 0, 1, 1, 2], TOKENS]))
    dataset = opened(tmp_path, resolution=256)
    batch = dataset.load([4, 0])
    assert (dataset.spec.kind, dataset.spec.height, len(dataset.spec.classes)) == ("tokens", 16, 4)
    assert batch["label"].tolist() == [2, 3]
    assert np.array_equal(batch["tokens"], TOKENS[[4, 0]].reshape(2, 16, 16))
    assert "5 usable" in cli("data", "check", tmp_path).ok().out
    with pytest.raises(PosthocError, match="tokens, which cannot be flipped"):
        opened(tmp_path, flip=True)


@pytest.mark.parametrize("dtype", ["<i8", "<i4", "<i2"])
def test_shards_hold_raw_tokens_and_captions(tmp_path, dtype):
    for shard, rows in enumerate([range(3), range(3, 5)]):
        members = {}
        for key, row in enumerate(rows):
            members[f"{key:08d}.image.npy"] = TOKENS[row].astype(dtype).tobytes()
            members[f"{key:08d}.text.npy"] = f"café {row}".encode()
        write_tar(tmp_path / f"{shard:05d}.tar", members)
    batch = opened(tmp_path).load(range(5))
    assert np.array_equal(batch["tokens"].flatten(1), TOKENS)
    assert batch["caption"] == [f"café {row}" for row in range(5)]


def test_shards_may_hold_text_features_in_place_of_captions(tmp_path):
    features = np.random.default_rng(0).normal(size=(3, 77, 1280)).astype(np.float16)
    members = {f"{n}.image.npy": TOKENS[n].tobytes() for n in range(3)}
    write_tar(tmp_path / "0.tar", members | {f"{n}.text.npy": features[n].tobytes() for n in range(3)})
    dataset = opened(tmp_path)
    assert dataset.spec.captioned and np.array_equal(dataset.load([2, 0])["text"], features[[2, 0]])
    write_tar(tmp_path / "0.tar", members | {f"{n}.text.npy": features[0].tobytes() for n in range(3)})
    assert opened(tmp_path).fingerprint() != dataset.fingerprint()


def test_a_damaged_member_is_named(tmp_path):
    write_tar(
        tmp_path / "0.tar", {"0.image.npy": TOKENS[0].tobytes(), "1.image.npy": TOKENS[1].tobytes()[:-3]}
    )
    with pytest.raises(PosthocError, match=r"1\.image\.npy: is not the raw bytes"):
        opened(tmp_path)


def test_a_masked_model_trains_on_text_features(runs, tmp_path):
    arguments = [*runs.text_arguments(), "data.captions=null", "data.flip=false"]

    def weights(name, length):
        features = np.random.default_rng(len(name)).normal(size=(77, 12)).astype(np.float16).tobytes()
        write_tar(
            tmp_path / "0.tar", {"0.image.npy": (TOKENS[0, :16] % 16).tobytes(), "0.text.npy": features}
        )
        changes = [f"data.path={tmp_path / '0.tar'}", f"model.text_length={length}", "train.samples=16"]
        return checkpoint(train(tmp_path / name, *arguments, *changes))["networks/transformer/text.weight"]

    assert not weights("one", 77).equal(weights("other", 77))
    with pytest.raises(PosthocError, match=r"features of 77 x 12, and .* gives 6 x 12"):
        weights("short", 6)

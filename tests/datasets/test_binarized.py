import os
import pickle
import struct

import numpy as np
import pytest
import torch

from fairseq_ext import BinarizedDataset, ZipDataset, transforms
from fairseq_ext.core.indexed import IndexedWriter
from support.corpora import sentences, write_rows


@pytest.mark.parametrize("vocabulary", [100, 70_000])
def test_reads_and_writes_what_fairseq_does(tmp_path, vocabulary):
    rows = [
        *sentences(9),
        torch.tensor([vocabulary - 1, 2]),
        torch.tensor([], dtype=int),
    ]
    dataset = BinarizedDataset(write_rows(tmp_path / "a", rows, vocabulary=vocabulary))
    assert [row.tolist() for row in dataset] == [row.tolist() for row in rows]
    assert dataset[0].dtype == torch.int64
    with IndexedWriter(tmp_path / "b", vocabulary) as writer:
        writer.write(torch.cat(rows).numpy(), dataset.sizes)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"a{suffix}").read_bytes() == (
            tmp_path / f"b{suffix}"
        ).read_bytes()


def test_a_tag_beyond_the_files_type_is_not_wrapped_round(tmp_path):
    dataset = BinarizedDataset(write_rows(tmp_path / "a", sentences(2)))
    assert dataset.map(transforms.Prepend(70_000))[0][0] == 70_000


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_truncated_or_missing_file_is_named(tmp_path, suffix):
    prefix = write_rows(tmp_path / "a", sentences(9))
    os.truncate(prefix + suffix, 40)
    with pytest.raises(ValueError, match=rf"a\{suffix} is truncated: it has 40 bytes"):
        BinarizedDataset(prefix)
    os.remove(prefix + suffix)
    with pytest.raises(FileNotFoundError, match=rf"a\{suffix} does not exist"):
        BinarizedDataset(prefix)


def test_the_old_format_says_how_to_convert(tmp_path):
    with pytest.raises(ValueError, match="--dataset-impl mmap"):
        BinarizedDataset(write_rows(tmp_path / "a", sentences(3), impl="cached"))


def test_rows_beyond_four_gigabytes(tmp_path):
    lengths = np.array([2**30, 2**30, 2**30, 3], "<i4")
    pointers = np.cumsum([0, *lengths[:-1]], dtype="<i8") * 2
    header = struct.pack("<9sQBQ", b"MMIDIDX", 1, 8, 4)
    (tmp_path / "a.idx").write_bytes(header + lengths.tobytes() + pointers.tobytes())
    with open(tmp_path / "a.bin", "wb") as file:  # Sparse, so it takes no room.
        file.seek(pointers[-1])
        file.write(np.array([7, 8, 2], "<u2").tobytes())
    pairs = ZipDataset({"source": BinarizedDataset(tmp_path / "a")})
    assert (
        pairs.collater(pairs.__getitems__([3, 3]))["source"].tolist() == [[7, 8, 2]] * 2
    )


def test_scattered_reads_of_many_large_files_give_true_lengths(tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 3, 300_000)
    lengths[7] = 300
    with IndexedWriter(tmp_path / "a", 100) as writer:
        writer.write(np.zeros(lengths.sum()), lengths)
    rows = np.r_[7, rng.permutation(300_000)[:20_000]]
    for dataset in [BinarizedDataset(tmp_path / "a") for _ in range(6)] * 2:
        assert np.array_equal(dataset.num_tokens_vec(rows), lengths[rows])


def test_it_pickles_as_a_path_and_rows_are_private(tmp_path):
    dataset = BinarizedDataset(write_rows(tmp_path / "a", sentences(3000)))
    assert len(pickle.dumps(dataset)) < 600
    dataset[0].zero_()
    assert torch.equal(dataset[0], sentences(3000)[0])


def test_the_old_format_is_told_from_a_damaged_file(tmp_path):
    with pytest.raises(ValueError, match="older index format.*`task: FOLDER`") as old:
        BinarizedDataset(write_rows(tmp_path / "old", sentences(3), impl="cached"))
    assert "damaged" not in str(old.value)
    prefix = write_rows(tmp_path / "a", sentences(3))
    with open(f"{prefix}.idx", "r+b") as index:
        index.write(bytes(9))
    with pytest.raises(ValueError, match=r"a\.idx is damaged"):
        BinarizedDataset(prefix)

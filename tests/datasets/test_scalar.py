import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.corpus.sources.scalar import ScalarDataset
from fairseq_ext.testing import check_dataset


@pytest.fixture
def load(tmp_path):
    def load(text, dtype=int, **options):
        (tmp_path / "in.txt").write_bytes(text.encode())
        return ScalarDataset(tmp_path / "in.txt", dtype, **options)

    return load


def values(dataset):
    return [row.item() for row in dataset]


@given(st.lists(st.integers(-(2**31), 2**31 - 1)))
def test_integers_keep_their_value(load, numbers):
    assert values(load("".join(f"{n}\n" for n in numbers))) == numbers


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_floats_keep_their_value(load, numbers):
    assert values(load("\n".join(map(repr, numbers)), float)) == numbers


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(int, torch.int32), (float, torch.float32), (np.float32, torch.float32)],
)
def test_rows_are_32_bit_scalars(load, dtype, expected):
    row = pickle.loads(pickle.dumps(load("5\n", dtype)))[0]
    assert (row.dtype, row.shape, row.item()) == (expected, (), 5)


@pytest.mark.parametrize("dtype", [str, bool, np.int64, "double", None])
def test_another_type_is_refused(load, dtype):
    with pytest.raises(ValueError, match="must be int .* or float"):
        load("1\n", dtype)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff+1234.5\r\n -2 \r\n\r\n",
        "1234,5\n\u22122",
        "1.234,5\n-2,0",
        "1\u00a0234,5\n-2",
        "1,234.5\n-2",
        "1.2345E3\r-2e0\r",
    ],
)
def test_numbers_as_people_write_them(load, text):
    assert values(load(text, float)) == [1234.5, -2]


@pytest.mark.parametrize(
    ("text", "dtype", "message"),
    [
        ("1\n\n2\n", int, "the line is blank"),
        ("1\n2.5\n", int, "'2.5' is not an integer"),
        ("1\n2147483648\n", int, "out of range for int32"),
        ("1\n" + "9" * 30, int, "out of range"),
        ("1\n1e39\n", float, "out of range for float32"),
        ("1\nnan\n", float, "'nan' is not a number"),
        ("1\n2 3\n", int, "not a number"),
        ("1\n1,234\n", float, "decimals or thousands"),
        ("0.5\n0,5\n0.1\n", float, "another decimal mark"),
    ],
)
def test_bad_values_name_their_line(load, text, dtype, message):
    with pytest.raises(ValueError, match=f"in.txt, line 2: .*{message}"):
        load(text, dtype)


def test_the_decimal_mark_can_be_named(load):
    assert values(load("1,250", float, decimal=",")) == [1.25]
    assert values(load("1,250", int, decimal=".")) == [1250]


def test_it_keeps_fairseqs_contract(load):
    check_dataset(load("1\n2\n3\n"))


def test_several_files(tmp_path):
    (tmp_path / "a").write_text("1\n2")
    (tmp_path / "b").write_text("3.0\n")
    rows = ScalarDataset([tmp_path / "a", tmp_path / "b"])
    assert values(rows) == [1, 2, 3]
    assert rows.locate(2, 1) == f"{tmp_path / 'b'}, line 1"

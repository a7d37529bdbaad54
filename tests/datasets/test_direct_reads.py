"""A mix of plain token files is read in one step, and gives what the long way gives."""

import mmap
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fairseq_ext as fx
from fairseq_ext.core.gather import TokenFiles
from fairseq_ext.core.indexed import IndexedWriter
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.corpus.routed import Routed
from fairseq_ext.corpus.uses import Uses
from support.corpora import assert_same, make_dictionary, write_pairs

FORMS = {
    "plain": lambda rows: rows,
    "filtered": lambda rows: rows.filter(max_length=9),
    "sliced": lambda rows: fx.SubsetDataset(rows, 3, 31, shuffle=True),
    "mapped": lambda rows: rows.filter(max_length=9).map(fx.transforms.Join(0.5)),
    "collated": lambda rows: rows.collate(fx.TranslationCollator(make_dictionary())),
}


def pairs(folder):
    sides = {"source": "de", "target": "en"}
    return fx.ZipDataset(
        {k: fx.BinarizedDataset(folder / f"train.de-en.{v}") for k, v in sides.items()}
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("in_fairseqs_iterator", [False, True])
def test_it_gives_the_rows_of_the_long_way(folder, form, in_fairseqs_iterator):
    corpora = [FORMS[form](pairs(folder / name)) for name in "abc"]
    dataset = fx.ConcatDataset(corpora, [0.4, 2.5, 1])
    for epoch in 1, 2:
        dataset.set_epoch(epoch)
        if in_fairseqs_iterator:
            dataset.batch_by_size(dataset.ordered_indices(), max_tokens=100)
        indices = np.random.default_rng(epoch).integers(len(dataset), size=500)
        for mix in dataset.source, pickle.loads(pickle.dumps(dataset)).source:
            assert mix._token_files
            expected = list(Routed.fetch_uses(mix, indices, Uses(epoch)))
            assert_same(list(mix.fetch(indices, epoch)), expected)


def test_a_subclass_that_fetches_otherwise_is_not_passed_by(folder):
    class Reversed(fx.BinarizedDataset):
        def fetch(self, indices, epoch):
            return [row.flip(0) for row in super().fetch(indices, epoch)]

    own = Reversed(folder / "a/train.de-en.de")
    mix = fx.ConcatDataset([own, fx.BinarizedDataset(folder / "b/train.de-en.de")])
    assert mix[0].tolist() == own[0].tolist()
    assert mix[0][0] == make_dictionary().eos()


@pytest.mark.parametrize("pointer", [-8, 1 << 40])
def test_a_damaged_index_cannot_read_outside_its_file(tmp_path, pointer):
    write_pairs(tmp_path, 5, 0)
    prefix = tmp_path / "train.de-en.de"
    with open(f"{prefix}.idx", "r+b") as file:
        file.seek(26 + 4 * 5 + 8)
        file.write(pointer.to_bytes(8, "little", signed=True))
    files = TokenFiles.open([prefix] * 2)
    assert len(files.read(np.array([5]))) == 1
    with pytest.raises(ValueError, match=r"train\.de-en\.de\.idx is damaged"):
        files.read(np.array([6]))
    for row in 10, -1:
        with pytest.raises(IndexError):
            files.read(np.array([row]))


@given(
    st.data(), st.booleans(), st.integers(0, 12), st.sampled_from(["u2", "i8", "f4"])
)
def test_padding_equals_that_of_each_row_alone(data, left, width, dtype):
    tokens = np.arange(2, 2 + data.draw(st.integers(1, 30)), dtype=dtype)
    edges = st.lists(st.integers(0, len(tokens)), min_size=2, max_size=2).map(sorted)
    starts, stops = np.array(data.draw(st.lists(edges, min_size=1, max_size=5))).T
    matrix = Ragged(tokens, stops - starts, starts).pad(1, left=left, width=width)
    for row, start, stop in zip(matrix.tolist(), starts, stops, strict=True):
        gap = [1] * (max(width, (stops - starts).max()) - (stop - start))
        own = tokens[start:stop].tolist()
        assert row == (gap + own if left else own + gap)


@pytest.mark.parametrize("symbols", [100, 70_000])
@pytest.mark.parametrize("spare", [-17, -1, 0, 1])
def test_rows_at_the_edges_of_pages_are_read_whole(tmp_path, symbols, spare):
    rng, expected = np.random.default_rng(1), []
    for name in "abcde":
        total = 0 if name == "b" else mmap.PAGESIZE + spare
        cuts = np.sort(rng.integers(total + 1, size=300))
        with IndexedWriter(tmp_path / name, symbols) as writer:
            lengths = np.diff([0, 0, *cuts, total, total])  # Both ends are empty rows.
            tokens = rng.integers(symbols, size=total)
            if name != "d":
                writer.write(tokens, lengths)
                expected += np.split(tokens, lengths.cumsum()[:-1])
    rows = rng.permutation(len(expected))
    found = TokenFiles.open([tmp_path / name for name in "abcde"]).read(rows)
    for at, row in enumerate(rows):
        assert found.row(at).tolist() == expected[row].tolist()

"""Maps and filters give the same over columns as over a list of the same samples."""

import numpy as np
import pytest
import torch

import fairseq_ext as fx
from fairseq_ext.core.ragged import Ragged
from fairseq_ext.samples.rows import Rows
from fairseq_ext.samples.trees import measure


class Columns(fx.DatasetView):
    def __init__(self):
        lengths = np.array([2, 0, 3, 1])
        self.rows = Rows(
            {
                "source": Ragged(np.arange(6, dtype=np.uint16), lengths),
                "scores": Ragged(np.arange(6, dtype=np.float32), lengths),
                "label": np.arange(4),
                "notes": [["a"], [], ["b"], ["c"]],
            }
        )

    def __len__(self):
        return 4

    def fetch(self, indices, epoch):
        return self.rows[indices]


def edit(sample):
    sample["source"] += 1
    sample["label"] += 1
    sample["notes"].append("seen")
    return sample


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (edit, {}),
        (lambda s: s["source"], {}),
        (lambda s: {"a": s["source"].int(), "b": s["source"][None]}, {}),
        (lambda s: {"a": s["source"]} if s["label"] else {"b": s["source"]}, {}),
        (lambda s: {"a": s["source"] if s["label"] else None, "b": s["scores"]}, {}),
        (lambda s: (s["source"], {"inner": s["scores"]}), {}),
        (lambda t: t.add_(1), {"input_col": "source"}),
        (lambda t: t.tolist(), {"input_col": "source", "output_col": "list"}),
        (lambda t, n: t + n, {"input_col": ["source", "label"]}),
        (lambda t, rng: t + int(rng.integers(9)), {"input_col": "source", "seed": 1}),
        (lambda ts: [t[:1] for t in ts], {"input_col": "source", "batched": True}),
    ],
)
def test_columns_and_lists_are_mapped_alike(fn, options):
    source, rows = Columns(), np.array([2, 1, 2, 0, 3])
    before = repr(list(source))
    found = fx.MappedDataset(source, fn, **options).fetch(rows, 1)
    expected = fx.MappedDataset(list(source), fn, **options).fetch(rows, 1)
    assert repr(list(found)) == repr(expected)
    assert repr(measure(found)) == repr(measure(expected))
    assert repr(list(source)) == before


def test_a_filter_may_edit_its_copy():
    source = Columns()
    kept = source.filter(lambda sample: edit(sample)["label"] % 2)
    assert repr(list(kept)) == repr(list(Columns())[::2])


def test_growing_a_tensor_in_place_cannot_change_the_next_row():
    def grow(tokens):
        return tokens.resize_(3).fill_(9) if len(tokens) == 2 else tokens

    with pytest.raises(ValueError, match="longer in place"):
        Columns().map(grow, "source").fetch(np.arange(4), 1)


def test_a_collate_fn_gets_a_list_of_a_maps_results():
    def collate(samples):
        samples.sort(key=lambda sample: len(sample["source"]))
        return [len(sample["source"]) for sample in samples]

    mapped = Columns().map(edit)
    loader = torch.utils.data.DataLoader(mapped, batch_size=4, collate_fn=collate)
    assert list(loader) == [[0, 1, 2, 3]]


def test_fields_are_measured_in_the_order_in_which_they_first_occur():
    samples = [{"a": None, "b": None}, {"a": None, "b": [1]}, {"a": [1, 2], "b": [1]}]
    found = [(field, column.tolist()) for field, column in measure(samples).items()]
    assert found == [("row", [1, 0, 0]), ("b", [0, 1, 1]), ("a", [0, 0, 2])]


def test_torchs_own_collation_takes_bare_tensors(tmp_path):
    (tmp_path / "numbers").write_text("1\n2\n3\n")
    numbers = fx.ScalarDataset(tmp_path / "numbers")
    for rows in numbers, numbers.collate(), fx.ConcatDataset([numbers]):
        rows.batch_by_size(np.arange(3), max_sentences=3)
        assert next(iter(torch.utils.data.DataLoader(rows, 3))).tolist() == [1, 2, 3]


def test_a_collate_fn_keeps_its_edits_of_unmapped_samples():
    def collate(samples):
        for sample in samples:
            sample["label"] += 1
        return [int(sample["label"]) for sample in samples]

    loader = torch.utils.data.DataLoader(Columns(), batch_size=4, collate_fn=collate)
    assert list(loader) == [[1, 2, 3, 4]]

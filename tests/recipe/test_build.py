import gzip
import os
import pickle
import resource
from collections import Counter

import pytest
import torch
from fairseq.data import Dictionary

from fairseq_ext.testing import check_dataset
from support.corpora import (
    batches,
    iterator,
    make_dictionary,
    origin,
    origins,
    sentences,
    write_pairs,
    write_rows,
)


def texts(task, split="train"):
    string = task.source_dictionary.string
    return [
        (string(s["source"]), string(s["target"])) for s in task.load_dataset(split)
    ]


def write_text(folder, source, target, prefix="raw"):
    (folder / f"{prefix}.de").write_bytes(source)
    (folder / f"{prefix}.en").write_bytes(target)


def test_every_kind_of_node_and_map_in_one_mix(folder, task_for):
    write_text(folder, b"w1 w2\nw3\n", b"w4\nw5 w6\n")
    (folder / "table.csv").write_text("de,en\nw7,w8\n")
    (folder / "made.py").write_text(
        "def rows(task, split, count):\n"
        "    return [{'source': 'w9 w9', 'target': [5, 2]}] * count\n"
        "def twice(tokens):\n"
        "    return tokens.repeat(2)\n"
    )
    task = task_for("""
train:
  corpora:
    bin:
      binarized: b
      ratio: 1.5
      map:
        - word_shuffle: {max_distance: 2}
        - word_mask: {p: 0.2}
        - word_dropout: {field: target, p: 0.2}
        - truncate: {max_length: 6}
        - swap
        - append: {token: <BT>}
    raw: {text: raw}
    table: {records: table.csv, fields: {source: de, target: 1}}
    copy: {synthetic: {rows: 7, length: [2, 5], kind: reverse}}
    fresh: {synthetic: {length: [3, 9], kind: random}, epoch_size: 5}
    stock: {task: b, split: valid}
    own:
      python: made:rows
      args: {count: 3}
      map: [python: {function: "made:twice", field: source, lengths: measure}]
""")
    found, dataset = batches(task, max_tokens=40), task.dataset("train")
    counts = Counter(
        dataset.corpus_names[c] for b in found for c in b["corpus"].tolist()
    )
    assert counts == {
        "bin": 60,
        "raw": 2,
        "table": 1,
        "copy": 7,
        "fresh": 5,
        "stock": 20,
        "own": 3,
    }
    assert dataset.sizes.tolist() == [
        [len(s["source"]), len(s["target"])] for s in dataset
    ]
    rows = texts(task)
    assert all(source.endswith("<BT>") for source, _ in rows[:60])
    assert rows[60:63] == [("w1 w2", "w4"), ("w3", "w5 w6"), ("w7", "w8")]
    assert all(source.split() == target.split()[::-1] for source, target in rows[63:70])
    assert rows[-1] == ("w9 w9 w9 w9", "w1")
    check_dataset(dataset)


def test_a_ratio_is_of_the_rows_kept_by_slice_filter_and_length_limit(task_for):
    task = task_for("""
train:
  filter: {min_length: 6}
  corpora:
    a: {binarized: a, slice: {stop: 100}, ratio: 0.5}
""")
    rows = list(task_for("train: {binarized: a}").load_dataset("train"))[:100]
    kept = [
        r for r in rows if all(6 <= len(r[side]) <= 12 for side in ("source", "target"))
    ]
    seen = [origins(batches(task, max_tokens=12, epoch=epoch)) for epoch in (1, 2)]
    assert [len(found) for found in seen] == [len(kept) // 2] * 2
    assert (
        len({*seen[0], *seen[1]} & {origin(r["target"]) for r in kept})
        == len(kept) // 2 * 2
    )


def test_slices_of_a_mix_are_disjoint(task_for):
    task = task_for("""
train: &both
  corpora: {a: {binarized: a, split: train}, b: {binarized: b, split: train}}
  slice: {stop: 0.75, shuffle: true}
valid: {<<: *both, slice: {start: 0.75, shuffle: true}}
""")
    train, valid = (origins(batches(task, split)) for split in ("train", "valid"))
    assert (len(train), len({*train, *valid})) == (120, 160)


def test_epoch_size_on_one_corpus_is_a_window(task_for):
    task = task_for("train: {binarized: a, epoch_size: 40}")
    seen = [row for epoch in (1, 2, 3) for row in origins(batches(task, epoch=epoch))]
    assert sorted(seen) == [(0, row) for row in range(120)]
    assert task.dataset("train").corpus_names == ["train"]


def test_a_ratio_on_a_whole_split_keeps_the_corporas_names(task_for):
    task = task_for("train: {ratio: 0.5, corpora: {a: {binarized: a}}}")
    assert len(origins(batches(task))) == 60
    assert task.dataset("train").corpus_names == ["a"]


def test_another_dictionary_is_an_error_unless_remapped(folder, task_for):
    other = Dictionary()
    for symbol in ["w1", "w0", "strange"]:
        other.add_symbol(symbol)
    for language in ("de", "en"):
        write_rows(folder / f"x/train.de-en.{language}", [torch.tensor([4, 5, 6, 2])])
        other.save(str(folder / f"x/dict.{language}.txt"))
    with pytest.raises(
        ValueError, match=r"x/dict.de.txt.*a/dict.de.txt: id 4 is 'w1'.*remap"
    ):
        task_for("train: {binarized: x}").load_dataset("train")
    assert texts(task_for("train: {binarized: x, remap: true}")) == [
        ("w1 w0 <unk>",) * 2
    ]


def test_symbols_added_to_the_tasks_dictionary_are_no_difference(folder, task_for):
    older = make_dictionary(tags=["madeupword0000"])
    for language in ("de", "en"):
        older.save(str(folder / f"b/dict.{language}.txt"))
    assert len(task_for("train: {binarized: b}").load_dataset("train")) == 40


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("binarized: absent", "folder .*absent does not exist"),
        ("binarized: b, pair: fr-en", "train.fr-en.fr.idx does not exist"),
        ("text: absent", "absent.de does not exist"),
        ("python: 'absent:rows'", "cannot load absent:rows"),
        ("binarized: b, map: [prepend: <news>]", "Add the line `<news> 1`"),
        (
            "binarized: b, map: [prepend: {field: sorce, token: <BT>}]",
            "Did you mean `source`",
        ),
        (
            "binarized: b, filter: {max_length: 2}",
            r"is empty \(max_length dropped 40\)",
        ),
        ("binarized: b, slice: {stop: 41}", "outside the 40 rows"),
    ],
)
def test_a_corpus_that_cannot_be_read_is_named(task_for, node, message):
    task = task_for(f"train:\n  corpora:\n    news: {{{node}}}")
    with pytest.raises(
        (ValueError, OSError, ImportError), match=f"line 3: corpus 'news'.*{message}"
    ):
        task.load_dataset("train")


def test_damaged_or_partly_read_folders_are_refused(folder, task_for):
    os.truncate(folder / "b/train.de-en.en.bin", 100)
    with pytest.raises(ValueError, match="train.de-en.en.bin is truncated"):
        task_for("train: {binarized: b}").load_dataset("train")
    write_rows(folder / "b/train.de-en.en", sentences(39))
    with pytest.raises(ValueError, match=r"40 rows.*de-en.de\).*39 rows.*de-en.en\)"):
        task_for("train: {binarized: b}").load_dataset("train")
    write_rows(folder / "c/train1.de-en.de", sentences(3))
    with pytest.raises(ValueError, match="holds train1 as well"):
        task_for("train: {binarized: c}").load_dataset("train")


def test_a_stray_carriage_return_misaligns_nothing(folder, task_for):
    write_text(folder, b"w1\rw2\nw3\n", b"w4\nw5\rw6\n")
    assert texts(task_for("train: {text: raw}")) == [("w1 w2", "w4"), ("w3", "w5 w6")]


def test_unequal_files_are_named_even_if_the_totals_agree(folder, task_for):
    write_text(folder, b"w1\nw2\nw3\n", b"w1\nw2\n", "raw1")
    write_text(folder, b"w1\nw2\n", b"w1\nw2\nw3\n", "raw2")
    with pytest.raises(ValueError, match=r"raw1.de has 3 lines, but .*raw1.en has 2"):
        task_for("train: {text: raw*}").load_dataset("train")


def test_compressed_text_and_other_encodings(folder, task_for):
    (folder / "raw.de.gz").write_bytes(gzip.compress(b"w1\nw2 \xff\n"))
    (folder / "raw.en").write_bytes(b"w3\nw4\n")
    with pytest.raises(ValueError, match=r"raw.de.gz, line 2.*encoding"):
        task_for("train: {text: raw}").load_dataset("train")
    assert texts(task_for("train: {text: raw, encoding: latin-1}"))[1] == (
        "w2 <unk>",
        "w4",
    )


def test_filters_drop_whole_pairs_and_keep_line_numbers(folder, task_for):
    write_text(folder, b" w1  w2 \n\nw3\n" + b"w4 " * 11, b"w5\nw6\nw7\nw8")
    task = task_for("valid: {text: raw, filter: {min_length: 2}}")
    assert texts(task, "valid")[:2] == [("w1 w2", "w5"), ("w3", "w7")]
    with pytest.raises(
        ValueError, match=r"corpus 'valid', .*line 4.* 12, over the limit of 10"
    ):
        iterator(task, "valid", max_tokens=10)
    task.load_dataset("valid", task_cfg=task.cfg)  # As fairseq-generate does.
    assert sorted(batches(task, "valid")[0]["id"].tolist()) == [0, 2, 3]


@pytest.mark.slow
def test_a_thousand_corpora_hold_no_files_open_and_pickle_small(folder, task_for):
    for number in range(1000):
        os.symlink(folder / "b", folder / f"b{number}")
    lines = [f"    c{n}: {{binarized: b{n}, ratio: 0.1}}" for n in range(1000)]
    task = task_for("\n".join(["train:", "  corpora:", *lines]))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        found = batches(task, max_tokens=4000, num_workers=2)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (
        torch.cat([batch["corpus"] for batch in found]).bincount().tolist()
        == [4] * 1000
    )
    assert len(pickle.dumps(task.dataset("train"))) < 1_000_000


@pytest.mark.slow
def test_rows_of_a_hundred_thousand_tokens(folder, task_for):
    write_pairs(folder / "long", 6, 5, lengths=(99_990, 100_000), held_out=1)
    task = task_for(
        "train: {corpora: {a: {binarized: a}, long: {binarized: long, map: "
        "[word_dropout: 0.001]}}}",
        "--max-source-positions 100000 --max-target-positions 100000",
    )
    found = batches(task, max_tokens=200_000)
    assert len(set(origins(found))) == 126
    assert max(batch["target"].numel() for batch in found) <= 200_000


def test_recipes_in_different_folders_get_their_own_modules(folder, task_for):
    from fairseq_ext.recipe.functions import resolve
    from fairseq_ext.recipe.nodes import Function

    for name in "ab":
        (folder / name / "local.py").write_text(f"def name(): return {name!r}")
    assert [resolve(Function("local:name", folder / name))() for name in "aba"] == list(
        "aba"
    )

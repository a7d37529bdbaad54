"""``slice: {by}`` keeps each row on its side, however the corpus grows or is saved."""

import json
import random

import pytest

from fairseq_ext.cli import vocab
from support.corpora import (
    make_dictionary,
    origin,
    sentences,
    set_up,
    write_pairs,
    write_recipe,
)

WORDS = make_dictionary()
PAIRS = [
    (WORDS.string(source), WORDS.string(target))
    for source, target in zip(sentences(600, 0), sentences(600, 60), strict=True)
]
LANGUAGES = "-s de -t en"


def write_text(folder, pairs):
    for language, lines in zip(("de", "en"), zip(*pairs, strict=True), strict=True):
        (folder / f"all.{language}").write_text("".join(f"{s}\n" for s in lines))


def write_table(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def halves(corpus, by="content"):
    return (
        f"train: {{{corpus}, slice: {{start: 0.1, by: {by}}}}}\n"
        f"valid: {{{corpus}, slice: {{stop: 0.1, by: {by}}}}}\n"
    )


def sides(task):
    splits = (task.load_dataset(split) for split in ("train", "valid"))
    return [{origin(sample["target"])[1] for sample in rows} for rows in splits]


def test_a_row_keeps_its_side_when_the_corpus_grows_and_is_shuffled(folder, task_for):
    write_text(folder, PAIRS[:400])
    train, valid = sides(task_for(halves("text: all"), LANGUAGES))
    assert sorted([*train, *valid]) == list(range(400))
    # Users' splits follow from these hashes, in every later release.
    assert sorted(valid)[:6] == [5, 6, 11, 15, 23, 32]
    write_text(folder, random.Random(1).sample(PAIRS, 600))
    more_train, more_valid = sides(task_for(halves("text: all"), LANGUAGES))
    assert train < more_train
    assert valid < more_valid
    assert 40 < len(more_valid) < 80


def test_content_is_the_rows_texts_in_any_order_and_format(folder, task_for):
    write_text(folder, PAIRS)
    write_table(folder / "all.jsonl", [{"de": de, "en": en} for de, en in PAIRS])
    expected = sides(task_for(halves("text: all"), LANGUAGES))
    for corpus in (
        "text: all, pair: en-de",
        "records: all.jsonl, fields: {source: de, target: en}",
        "corpora: {a: {text: all, ratio: 2}}",
    ):
        assert sides(task_for(halves(corpus), LANGUAGES)) == expected


def test_binarized_rows_keep_their_side_too(folder, task_for):
    write_pairs(folder / "x", 300)
    train, valid = sides(task_for(halves("binarized: x, split: train")))
    assert sorted([*train, *valid]) == list(range(300))
    assert 15 < len(valid) < 45


@pytest.mark.parametrize("name", [str, int, lambda n: f"話者{n}"])
def test_a_column_keeps_its_values_together(folder, task_for, name):
    rows = [
        {"source": de, "target": en, "speaker": name(number % 100)}
        for number, (de, en) in enumerate(PAIRS)
    ]
    write_table(folder / "all.jsonl", rows)
    train, valid = sides(task_for(halves("records: all.jsonl", "speaker"), LANGUAGES))
    assert len(train) + len(valid) == 600
    assert 0 < len(valid) < 120
    assert {n % 100 for n in train}.isdisjoint(n % 100 for n in valid)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("text: all, slice: {stop: 0.1, by: speaker}", "needs `records`"),
        ("text: all, slice: {stop: 50, by: content}", "fraction"),
        ("records: all.jsonl, slice: {stop: 0.1, by: speeker}", "speeker"),
        ("task: a, slice: {stop: 0.1, by: content}", "is `task`"),
    ],
)
def test_a_slice_that_has_nothing_to_hash_is_refused(folder, task_for, node, message):
    write_text(folder, PAIRS[:9])
    write_table(folder / "all.jsonl", [{"source": "w1", "target": "w2", "speaker": 1}])
    with pytest.raises(ValueError, match=message):
        task_for(f"train: {{{node}}}", LANGUAGES).load_dataset("train")


def test_the_dictionary_and_the_classes_come_from_trainings_side(tmp_path):
    rows = [
        {"input0": f"a own{n}", "label": "xy"[n % 2], "user": n} for n in range(200)
    ]
    write_table(tmp_path / "all.jsonl", rows)
    recipe = write_recipe(tmp_path, halves("records: all.jsonl", "user"))
    flags = f"--recipe {recipe} --task ext_sentence_prediction"
    vocab.main(f"{flags} --dest {tmp_path / 'v'}".split())
    task = set_up(f"{tmp_path / 'v'} {flags} --arch roberta --num-classes 2")
    words = {word for word in task.source_dictionary.symbols if word[:3] == "own"}
    assert len(words) == len(task.load_dataset("train")) < 200
    assert len(words) + len(task.load_dataset("valid")) == 200

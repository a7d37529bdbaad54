"""Nobody trains on <unk> unawares."""

import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.cli import preview
from fairseq_ext.tasks.unknowns import in_stretches
from support.commands import ROBERTA
from support.corpora import batches, set_up, write_lines, write_recipe
from support.labelled_speech import CTC, hubert_task, write_dictionary, write_folder
from support.speech import WAV2VEC, write_speech


@pytest.fixture
def trained_on(caplog):
    """Begins an epoch, and returns its table's unknown column and its warnings."""

    def begin(task, split="train"):
        caplog.clear()
        with caplog.at_level(logging.INFO):
            batches(task, split, max_tokens=9000)
        [table] = [text for text in caplog.messages if "passes" in text]
        head, *rows = (re.split(r" {2,}", row) for row in table.splitlines()[1:])
        column = {r[0]: r[head.index("unknown")] for r in rows if "unknown" in head}
        return column, [text for text in caplog.messages if "is <unk>" in text]

    return begin


def text_task(folder, symbols, flags="--task ext_translation -s de -t en", node=""):
    """Each line has one token that is not w1, which makes a quarter with its end."""
    for name in ("dict.txt", "dict.de.txt", "dict.en.txt"):
        write_dictionary(folder / name, ["w1", *symbols])
    for name, line in {"bad": "w1 lower w1", "good": "w1 w1 w1"}.items():
        for suffix in ("", ".de", ".en"):
            (folder / f"{name}{suffix}").write_text(f"{line}\n" * 12)
    recipe = write_recipe(
        folder,
        f"train: {{corpora: {{good: {{text: good}}, bad: {{text: bad{node}}}}}}}",
    )
    return set_up(f"{folder} --recipe {recipe} {flags}")


@pytest.mark.parametrize(
    ("symbols", "cause"),
    [
        (["low@@", "er"], "holds BPE pieces.*`tokenizer: {bpe: CODES}`"),
        (["13", "262"], "holds GPT-2's ids.*`tokenizer: {gpt2: FOLDER}`"),
        (["▁low", "er"], "holds SentencePiece's pieces"),
        (["Ġlow", "er"], "`tokenizer: tokenizer.json`"),
        (["LOWER"], "another language, case or tokenizer"),
    ],
)
def test_raw_text_against_a_dictionary_of_pieces(tmp_path, trained_on, symbols, cause):
    column, [warning] = trained_on(text_task(tmp_path, symbols))
    assert column == {"good": "0.00%", "bad": "25.00%"}
    assert re.match(f"train, corpus 'bad': 25.0% of its .* is <unk>.*{cause}", warning)


def test_text_with_a_tokenizer_is_told_to_check_that(tmp_path, trained_on):
    task = text_task(tmp_path, ["low@@"], node=", tokenizer: {delimiter: ' '}")
    assert "its `tokenizer` is the one" in trained_on(task)[1][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--task ext_language_modeling --sample-break-mode eos",
        f"--task ext_masked_lm --sample-break-mode eos --mask-prob 0.01 {ROBERTA}",
        "--task ext_denoising --sample-break-mode eos --arch bart_base "
        "--replace-length 1 --rotate 0",
    ],
)
def test_every_text_task_has_the_column(tmp_path, trained_on, flags):
    column, [warning] = trained_on(text_task(tmp_path, [], flags))
    assert column["good"] == "0.00%" and 15 < float(column["bad"][:-1]) <= 25
    assert "corpus 'bad'" in warning


@pytest.mark.slow
def test_a_classifier_has_the_column(tmp_path, trained_on):
    write_dictionary(tmp_path / "input0/dict.txt", ["w1"])
    write_dictionary(tmp_path / "dict.txt", ["w1"])
    (tmp_path / "rows.csv").write_text("t,y\n" + "w1 w1 x,a\nw1 w1 x,b\n" * 4)
    recipe = write_recipe(
        tmp_path, "train: {records: rows.csv, fields: {input0: t, label: y}}"
    )
    task = set_up(
        f"{tmp_path} --task ext_sentence_prediction --recipe {recipe} {ROBERTA}"
    )
    assert trained_on(task)[0] == {"train": "25.00%"}


def test_a_data_folder_with_no_recipe_has_the_column(tmp_path, trained_on):
    task = set_up(f"{write_lines(tmp_path, 30)} --task ext_language_modeling")
    assert trained_on(task) == ({"train": "0.00%"}, [])


@pytest.mark.slow
def test_speech_has_the_column_if_it_has_a_dictionary(tmp_path, trained_on):
    write_speech(tmp_path / "a", "audio_pretraining", 3)
    task = set_up(f"{tmp_path / 'a'} --task ext_audio_pretraining {WAV2VEC}")
    assert trained_on(task) == ({}, [])
    write_speech(tmp_path / "b", "speech_to_text", 9)
    write_dictionary(tmp_path / "b/dict.txt", ["w1"])
    task = set_up(f"{tmp_path / 'b'} --task ext_speech_to_text")
    assert trained_on(task)[0] == {"train": f"{8 / 27:.2%}"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "rate", "cause"),
    [
        ("A É B |", "25.00%", "lacks: É. Add them"),
        ("a b | a |", "60.00%", "lacks: a b. .*other case"),
        ("ABBA CAB", "100.00%", "lacks: ABBA CAB. .*spell words out"),
        ("A <unk>", "50.00%", "the text <unk> itself"),
    ],
)
@pytest.mark.parametrize("recipe", ["", "valid: {task: ., slice: {stop: 3}}"])
def test_letters_that_the_dictionary_lacks(
    tmp_path, trained_on, line, rate, cause, recipe
):
    write_folder(tmp_path, 2)
    (tmp_path / "valid.ltr").write_text(f"{line}\n" * 4, "utf-8")
    flags = recipe and f"--recipe {write_recipe(tmp_path, recipe)}"
    task = set_up(f"{tmp_path} --task ext_audio_finetuning {CTC} {flags}")
    assert trained_on(task) == ({"train": "0.00%"}, [])
    column, [warning] = trained_on(task, "valid")
    assert column == {"valid": rate}
    assert re.search(f"of its label is <unk>. .*valid.ltr has .*{cause}", warning)


def test_each_of_huberts_label_files_is_held_to_its_dictionary(tmp_path, trained_on):
    write_folder(tmp_path, 6)
    write_dictionary(tmp_path / "dict.ltr.txt", "|AB")
    labels = {"labels": ["km", "ltr"], "label_rate": -1}  # Letters have no rate.
    task = hubert_task("ext_hubert_pretraining", tmp_path, **labels)
    assert re.search("its label2 is <unk>.*lacks: C", trained_on(task)[1][0])


def test_a_corpus_is_warned_of_once(tmp_path, trained_on, caplog):
    task = text_task(tmp_path, [])
    trained_on(task)
    batches(task, epoch=2, max_tokens=9000)
    assert caplog.text.count("is <unk>") == 1


@pytest.mark.slow
def test_the_preview_warns_too(tmp_path, capsys):
    text_task(tmp_path, ["low@@"])
    line = f"{tmp_path} --recipe {tmp_path / 'mix.yaml'} -s de -t en --max-tokens 99"
    preview.main([*line.split(), "--disable-validation"])
    assert re.search("corpus 'bad': 25.0% .* BPE pieces", capsys.readouterr().out)


@given(st.integers(1, 10**6), st.sampled_from([10, 100, 200, 666, 2000]))
def test_the_rows_read_are_distinct_and_reach_both_ends(size, most):
    rows = in_stretches(size, most).tolist()
    assert rows == sorted(set(rows))
    assert min(size, most) * 0.7 <= len(rows) <= most
    assert rows[0] == 0
    assert size - 50 <= rows[-1] < size

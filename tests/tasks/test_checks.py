"""A doubt that would spoil a run stops it before training, on every rank."""

import json
import logging
import re

import pytest
from fairseq.trainer import Trainer
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.cli import prepare, preview, vocab
from fairseq_ext.tasks.checks import leaks, verdict
from support.commands import OPTIMIZER, PLUGIN, ROBERTA, TRANSFORMER, run, train
from support.corpora import config, set_up, write_pairs, write_recipe

TRANSLATION = "--task ext_translation -s de -t en"
LM = "--task ext_language_modeling --sample-break-mode eos"
#: A word for each language, so that the rows are in several scripts.
WORDS = {"de": "Tür", "en": "door", "fr": "门"}


def write(folder, name, numbers, *, languages=WORDS, lead=""):
    for language in languages:
        lines = "".join(f"{lead}{WORDS[language]} n{n}\n" for n in numbers)
        (folder / f"{name}.{language}").write_text(lines, "utf-8")


@pytest.fixture
def project(tmp_path):
    """Files `a` with rows 0 to 19, and `b` with 20 to 29, and their dictionaries."""
    write(tmp_path, "a", range(20))
    write(tmp_path, "b", range(20, 30))
    tags = ["<BT>", "<mask>", "<2de>", "<2fr>", ">>de<<", ">>fr<<", "to_fr"]
    tags += ["__de__", "__en__", "__fr__"]
    symbols = [*WORDS.values(), *(f"n{n}" for n in range(30)), *tags]
    for name in ("dict", "dict.de", "dict.en", "dict.fr"):
        (tmp_path / f"{name}.txt").write_text(" 1\n".join([*symbols, ""]), "utf-8")
    return tmp_path


def start(folder, recipe, flags=TRANSLATION, model=TRANSFORMER):
    """Do what fairseq-train does before its first batch."""
    path = write_recipe(folder, recipe)
    line = f"{folder} --recipe {path} {flags} {model} --batch-size 8 --optimizer adam"
    line += " --cpu --distributed-world-size 1"
    cfg, task = config(line), set_up(line)
    built = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    for split in task.ext_splits.validation_names:
        task.load_dataset(split)
    return Trainer(cfg, task, *built).get_train_iterator(epoch=1)


def stops(folder, recipe, *args):
    """Return the error of a start, or "" if there is none."""
    try:
        start(folder, recipe, *args)
    except ValueError as error:
        assert "would spoil the run" in str(error)
        return str(error)
    return ""


# Blank sides.


def blank(file, lines):
    rows = file.read_text("utf-8").splitlines()
    kept = (" " if number in lines else row for number, row in enumerate(rows, 1))
    file.write_text("\n".join([*kept, ""]), "utf-8")


@pytest.mark.parametrize("side", ["de", "en"])
@pytest.mark.parametrize(
    "keys",
    [
        "",
        ", pair: en-de",
        ", map: [prepend: <BT>, swap, join: 0.5]",
        ", augment: [upper_case: 0.1]",
        ", slice: {stop: 20, shuffle: true}, ratio: 0.5",
    ],
)
def test_pairs_with_one_side_blank_are_an_error(project, side, keys):
    blank(project / f"a.{side}", {4, 9})
    flags = f"{TRANSLATION} --disable-validation"
    recipe = f"train: {{corpora: {{b: {{text: b}}, back: {{text: a{keys}}}}}}}"
    error = stops(project, recipe, flags)
    assert "blank_sides: corpus 'back': 10.00% of its pairs" in error
    assert re.search(r"a\.(de|en), line [49]\b", error)
    assert not stops(project, f"allow: blank_sides\n{recipe}", flags)
    mended = recipe.replace("text: a", "text: a, filter: {min_length: 2}")
    assert not stops(project, mended, flags)


def test_a_few_blank_sides_are_logged_and_wholly_blank_pairs_pass(project, caplog):
    write(project, "a", [*range(20)] * 5)
    blank(project / "a.de", {1, 2, 3, 4})
    blank(project / "a.en", {2, 3, 4})
    with caplog.at_level(logging.INFO):
        assert not stops(project, "train: {text: a}\nvalid: {text: b}")
    assert "1.00% of its pairs have one side blank" in caplog.text


# Leaks.


@pytest.mark.parametrize(
    "training",
    [
        "{text: a}",
        "{text: a, pair: en-de}",
        "{text: a, map: [swap]}",
        "{text: a, augment: [upper_case: 0.1], map: [word_dropout: 0.5, join: 0.5]}",
        "{corpora: {x: {text: a, slice: {stop: 2}}, y: {text: a, slice: {start: 2}}}}",
        "{records: a.jsonl, fields: {source: de, target: en}}",
    ],
)
def test_validating_on_training_rows_is_an_error(project, training):
    rows = ({"de": f"Tu\u0308r  n{n}", "en": f"door n{n}"} for n in range(20))
    (project / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = f"train: {training}\nvalid: {{text: a, slice: {{stop: 5}}}}\n"
    error = stops(project, f"allow: unknown_words\n{recipe}")
    assert "leaks: valid: 5 of its 5 rows occur whole in training" in error
    assert "`allow: [unknown_words, leaks]`" in error
    assert not stops(project, f"allow: [unknown_words, leaks]\n{recipe}")


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("train: {text: a, filter: {not_in: valid}}", ""),
        ("train: {text: a, slice: {start: 5}}", ""),
        ("train: {text: a, pair: fr-en}", ""),  # Only the targets are shared.
        ("train: {corpora: {a: {text: a, ratio: 0}, b: {text: b}}}", ""),
        ("train: {text: a}", "--valid-subset train"),
        ("train: {text: a}", "--disable-validation"),
    ],
)
def test_what_is_no_leak(project, recipe, flags):
    recipe += "\nvalid: {text: a, slice: {stop: 5}}"
    assert not stops(project, recipe, f"{TRANSLATION} {flags}")


def test_each_held_out_corpus_is_judged_alone_and_half_is_logged(project, caplog):
    write(project, "half", [0, 1, 20, 21])
    write(project, "most", [0, 1, 20])
    recipe = (
        "train: {text: a}\nvalid_x: {corpora: "
        "{clean: {text: b}, half: {text: half}, most: {text: most}}}"
    )
    with caplog.at_level(logging.INFO):
        error = stops(project, recipe)
    assert re.findall("leaks: (.*?) rows", error) == [
        "valid_x, corpus 'most': 2 of its 3"
    ]
    assert "corpus 'half': 2 of its 4 rows occur whole in training" in caplog.text


def test_the_count_is_that_of_plain_sets(project):
    pair = st.tuples(st.sampled_from("wx "), st.sampled_from("wx "))
    corpus = st.tuples(
        st.sampled_from([("de", "en"), ("en", "de"), ("fr", "en")]),
        st.lists(pair, min_size=1, max_size=6),
    )

    @given(st.lists(corpus, min_size=1, max_size=3), corpus)
    def check(training, held_out):
        nodes, sets = [], []
        for number, (languages, rows) in enumerate([*training, held_out]):
            for language, side in zip(languages, zip(*rows, strict=True), strict=True):
                (project / f"r{number}.{language}").write_text("\n".join([*side, ""]))
            nodes.append({"text": f"r{number}", "pair": "-".join(languages)})
            filled = [row for row in rows if row != (" ", " ")]
            sets.append([sorted(row) for row in filled])
        mix = {"corpora": {f"c{n}": node for n, node in enumerate(nodes[:-1])}}
        path = write_recipe(project, json.dumps({"train": mix, "valid": nodes[-1]}))
        task = set_up(f"{project} --recipe {path} {TRANSLATION}")
        splits = map(task.ext_splits.corpora, ("train", "valid"))
        leaked = sum(any(row in own for own in sets[:-1]) for row in sets[-1])
        assert leaks.find_leaks(*splits, task.ext_schema) == [(leaked, len(sets[-1]))]

    check()


def test_the_data_folders_split_is_checked_by_its_ids(tmp_path):
    write_pairs(tmp_path, 30)
    assert not stops(tmp_path, "train: {binarized: .}")
    assert "20 of its 20" in stops(tmp_path, "train: {binarized: ., split: valid}")


def test_a_language_models_lines_leak_from_documents_and_blanks_do_not_count(project):
    model = "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 8"
    (project / "docs.jsonl").write_text('{"source": "n1 n2\\nn3\\n\\nn4"}\n')
    (project / "reordered.jsonl").write_text('{"source": "n4\\nn3"}\n')
    (project / "lines").write_text("n1 n2\n\n\n\nn4\nn5\n")
    (project / "others").write_text("n6\n\n\n\n")
    for training, valid, count in [
        ("records: docs.jsonl", "text: lines", "2 of its 3"),
        ("records: docs.jsonl", "records: reordered.jsonl", "1 of its 1"),
        ("text: lines", "records: docs.jsonl", None),
        ("text: lines", "text: others", None),
    ]:
        error = stops(project, f"train: {{{training}}}\nvalid: {{{valid}}}", LM, model)
        assert count in error if count else not error


def test_a_classifiers_rows_leak_with_their_labels(project):
    (project / "rows.csv").write_text("t,y,z\nn1,a,b\nn2,b,a\n")
    flags = "--task ext_sentence_prediction --criterion sentence_prediction"
    node = "{records: rows.csv, fields: {input0: t, label: %s}}"
    for label, leaked in ("y", True), ("z", False):
        recipe = f"train: {node % 'y'}\nvalid: {node % label}"
        assert bool(stops(project, recipe, flags, ROBERTA)) == leaked


def test_a_warm_start_compares_no_rows_until_a_file_changes(project, monkeypatch):
    write(project, "v", [27, 29])
    recipe, counts, count = "train: {text: a}\nvalid: {text: v}", [], leaks._count
    monkeypatch.setattr(
        leaks, "_count", lambda *a, **more: counts.append(1) or count(*a, **more)
    )
    assert not stops(project, recipe) and not stops(project, recipe)
    assert len(counts) == 1
    write(project, "v", [17, 19])
    assert "2 of its 2" in stops(project, recipe)


def test_a_huge_corpus_is_left_to_prepare_and_preview(
    project, monkeypatch, caplog, capsys
):
    monkeypatch.setattr(verdict, "MOST_COMPARED_ROWS", 15)
    with caplog.at_level(logging.INFO):
        assert not stops(
            project, "train: {text: a}\nvalid: {text: a, slice: {stop: 5}}"
        )
    assert (
        "train has not been checked for leaks in 'train', with over 15" in caplog.text
    )
    line = f"{project} --recipe {project / 'mix.yaml'} {TRANSLATION} --batch-size 8"
    with pytest.raises(ValueError, match="5 of its 5 rows occur whole"):
        prepare.main(line.split())
    assert preview.main(line.split()) == 0
    assert "leaks: valid: 5 of its 5 rows" in capsys.readouterr().out


# Unknown words.


@pytest.mark.parametrize(
    ("recipe", "where"),
    [
        ("train: {text: odd}\nvalid: {text: b}", "corpus 'train'"),
        ("train: {text: a}\nvalid: {text: odd}", "corpus 'valid'"),
        (
            "train: {corpora: {a: {text: a, weight: 1}, "
            "late: {text: odd, weight: {1: 0, 5: 1}}}}\nvalid: {text: b}",
            "train, corpus 'late'",
        ),
    ],
)
def test_a_field_of_unknown_words_is_an_error(project, capsys, recipe, where):
    write(project, "odd", range(20))
    (project / "odd.de").write_text("eins zwei drei vier fünf\n" * 20, "utf-8")
    assert f"{where}: 83.3% of its source is <unk>" in stops(project, recipe)
    line = f"{project} --recipe {project / 'mix.yaml'} {TRANSLATION} --batch-size 8"
    assert preview.main(line.split()) == 0
    assert re.search("(?s)passes +unknown.*unknown_words: ", capsys.readouterr().out)
    assert not stops(project, f"allow: [unknown_words]\n{recipe}")


def test_a_third_of_unknown_words_and_an_unused_corpus_stop_nothing(project):
    write(project, "third", range(100, 110))
    write(project, "off", range(100, 110), lead="x y z ")
    mix = "{corpora: {third: {text: third}, off: {text: off, ratio: 0}}}"
    assert not stops(project, f"train: {mix}\nvalid: {{text: b}}")


# Directions.


@pytest.mark.parametrize(
    ("top", "german", "french", "is_untagged"),
    [
        ("", "", "pair: en-fr", True),
        ("language_tags: [source]", "", "pair: en-fr", True),
        ("", "", "pair: en-fr, map: [prepend: <BT>]", True),
        ("", "", "pair: fr-en, map: [swap]", True),
        ("", "", "pair: en-en, map: [span_mask: 0.9]", True),
        ("", "map: [prepend: <2de>]", "pair: en-fr, map: [prepend: <2de>]", True),
        ("allow: [untagged_directions]", "", "pair: en-fr", False),
        ("language_tags: [target]", "", "pair: en-fr", False),
        ("language_tags: m2m", "", "pair: en-fr", False),
        ("", "map: [prepend: <2de>]", "pair: en-fr, map: [prepend: <2fr>]", False),
        ("", "", "pair: en-fr, map: [append: to_fr]", False),
        ("", "", "pair: en-fr, map: [prepend: {token: __fr__, field: target}]", False),
        ("", "", "pair: en-fr, map: [swap]", False),
        ("", "", "pair: en-fr, ratio: 0", False),
        ("", "", "pair: fr-en", False),
    ],
)
def test_one_language_into_several_needs_a_tag(
    project, top, german, french, is_untagged
):
    mix = f"g: {{text: a, pair: en-de, {german}}}, f: {{text: a, {french}}}"
    error = stops(project, f"{top}\ntrain: {{corpora: {{{mix}}}}}\nvalid: {{text: b}}")
    assert ("it trains en into both de and" in error) == bool(error) == is_untagged


def test_a_tag_in_the_text_tells_directions_apart(project):
    for language in ("de", "fr"):
        write(project, f"to_{language}", range(9), languages=[language])
        lead = f">>{language}<< "
        write(project, f"to_{language}", range(9), languages=["en"], lead=lead)
    recipe = 'train: {text: "to_{target}", pairs: [en-de, en-fr]}\nvalid: {text: b}'
    assert not stops(project, recipe)


# The key, and the ranks.


def test_allow_takes_only_the_checks_names(project):
    with pytest.raises(ValueError, match=r"mix.yaml, line 2: .*leaks"):
        start(project, "train: {text: a}\nallow: [leak]")


def test_adding_allow_changes_no_position(project):
    recipe = "train: {text: a}\nvalid: {text: b}\n"
    before = start(project, recipe)
    batches = before.next_epoch_itr()
    next(batches)
    position, rest = before.state_dict(), [batch["id"].tolist() for batch in batches]
    after = start(project, f"{recipe}allow: [leaks, unknown_words]")
    after.load_state_dict(position)
    assert [batch["id"].tolist() for batch in after.next_epoch_itr()] == rest


@pytest.mark.slow
def test_all_ranks_stop_together(project):
    recipe = write_recipe(project, "train: {text: a}\nvalid: {text: a}")
    line = f"{project} --recipe {recipe} {TRANSLATION} {TRANSFORMER} --batch-size 8"
    assert train(line, project / "model", ranks=2, fails=True) == []
    log = (project / "model/log").read_text()
    assert log.count("20 of its 20 rows occur whole") == 2
    assert not list(project.glob("model/*.pt"))


IMPATIENT = """
import datetime, os, time
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

def read(line):
    if line.endswith("n0") and dist.get_rank() == 1 and line.startswith("door"):
        time.sleep(6)
    return line

_set_pg_timeout(datetime.timedelta(seconds=3))
"""


@pytest.mark.slow
def test_a_rank_waits_for_a_slow_one_beyond_the_collectives_time_limit(project):
    (project / "impatient.py").write_text(IMPATIENT)
    recipe = "train: {text: a, preprocess: 'impatient:read'}\nvalid: {text: b}"
    line = (
        f"fairseq-train {project} --recipe {write_recipe(project, recipe)} "
        f"{TRANSLATION} {TRANSFORMER} --batch-size 8 --user-dir {PLUGIN} {OPTIMIZER} "
        "--max-update 1 --no-save --num-workers 0"
    )
    assert "done training" in run(line, ranks=2, cwd=project)


def test_a_split_that_the_recipe_only_resembles_is_refused(task_for):
    task = task_for("train_b: {binarized: b}\ntest_b: {binarized: b}")
    for split, flag in ("train", "--train-subset"), ("test", "--gen-subset"):
        with pytest.raises(ValueError, match=f"Give `{flag} {split}_b`"):
            task.load_dataset(split)


# The dictionary.


def words_of(folder, recipe, flags="-s de -t en"):
    path = write_recipe(folder, recipe)
    vocab.main(f"--recipe {path} --dest {folder / 'v'} --force {flags}".split())
    lines = next(folder.glob("v/dict*.txt")).read_text("utf-8").splitlines()
    return {line.split()[0] for line in lines if not line.endswith(" 0")}


@pytest.mark.parametrize("direction", ["de-en", "en-de"])
def test_vocab_counts_no_row_that_not_in_drops(tmp_path, direction):
    (tmp_path / "t.de").write_text("Hund\nTÜR!\nKatze\n", "utf-8")
    (tmp_path / "t.en").write_text("dog\nsecret\ncat\n")
    (tmp_path / "v.de").write_text("Tür\n", "utf-8")
    (tmp_path / "v.en").write_text("door\n")
    recipe = f"""
    train:
      slice: {{stop: 2}}
      corpora:
        t: {{text: t, filter: {{not_in: valid, ignore: [case, punctuation]}}}}
    valid: {{text: v, pair: {direction}}}
    """
    assert words_of(tmp_path, recipe) == {"Hund", "dog", "Katze", "cat"}


def test_vocab_counts_no_document_with_a_held_out_line(tmp_path):
    (tmp_path / "t.jsonl").write_text(
        '{"source": "秘密\\nheld"}\n{"source": "kept"}', "utf-8"
    )
    (tmp_path / "lines").write_text("held\n")
    recipe = "train: {records: t.jsonl, filter: {not_in: valid}}\nvalid: {text: lines}"
    assert words_of(tmp_path, recipe, "--task ext_language_modeling") == {"kept"}


def test_chats_are_compared_whole(project):
    def chat(*texts):
        roles = ("user", "assistant")
        turns = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]
        return json.dumps({"messages": turns}) + "\n"

    (project / "t.jsonl").write_text(chat("n1", "n2") + chat("n1", "n3"))
    (project / "v.jsonl").write_text(chat("n1", "n2"))
    node = "records: %s.jsonl, fields: {messages: messages}"
    recipe = f"valid: {{{node % 'v'}}}\ntrain: {{{node % 't'}%s}}"
    model = "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 8"
    assert "1 of its 1 rows" in stops(project, recipe % "", LM, model)
    cleaned = recipe % ", filter: {not_in: valid}"
    assert words_of(project, cleaned, "--task ext_language_modeling") == {"n1", "n3"}

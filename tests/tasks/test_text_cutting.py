"""Released models' tokenizers, named by a recipe or by fairseq's own flags."""

import logging
import pickle
import re
import shutil

import pytest
from fairseq.data import Dictionary

from fairseq_ext.cli import prepare, vocab
from fairseq_ext.recipe.nodes.parse import load_recipe
from support.corpora import batches, set_up, write_recipe
from support.tiny_tokenizers import (
    sentences,
    stock_encoder,
    stock_gpt2,
    write_codes,
    write_gpt2,
    write_json,
    write_sentencepiece,
)

pytestmark = pytest.mark.slow

LINES = {"de": sentences(30, 1), "en": sentences(30, 2), "fr": sentences(30, 3)}
TRANSLATION = "--task ext_translation -s de -t en"
SUBWORD = "--bpe subword_nmt --bpe-codes codes"
GPT2 = "--bpe gpt2 --gpt2-encoder-json g/encoder.json --gpt2-vocab-bpe g/vocab.bpe"
PIECES = "--bpe sentencepiece --sentencepiece-model spm.model"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_codes(folder / "codes")
    write_codes(folder / "few", merges=5)
    write_gpt2(folder / "g")
    write_json(folder / "tokenizer.json")
    write_sentencepiece(folder / "spm.model")
    return folder


@pytest.fixture
def here(models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "here"))
    folder = tmp_path / "here"
    for language, lines in LINES.items():
        write_lines(folder / f"raw.{language}", lines)
    return folder


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def stock(name, folder, language):
    codes = {"bpe": "subword_nmt", "bpe_codes": str(folder / "codes")}
    if name == "gpt2":
        return stock_gpt2(folder / "g")
    return stock_encoder(
        **{
            "codes": codes,
            "moses": {"moses": language},
            "both": {**codes, "moses": language},
            "bare": {
                **codes,
                "moses": language,
                "moses_no_escape": True,
                "moses_no_dash_splits": True,
            },
            "pieces": {
                "bpe": "sentencepiece",
                "sentencepiece_model": str(folder / "spm.model"),
            },
        }[name]
    )


def binarized(folder, source, target=None):
    """Write cut.de, cut.en and their dictionaries; return fairseq's ids."""
    rows = {}
    for language, name in ("de", source), ("en", target or source):
        cut = list(map(stock(name, folder, language), LINES[language]))
        write_lines(folder / f"cut.{language}", cut)
        words = Dictionary()
        rows[language] = [words.encode_line(line).tolist() for line in cut]
        words.save(str(folder / f"dict.{language}.txt"))
    return list(zip(*rows.values(), strict=True))


def task_of(folder, recipe, flags=""):
    path = write_recipe(folder, recipe)
    return set_up(f"{folder} --recipe {path} {TRANSLATION} {flags}")


def loaded(folder, recipe, flags=""):
    rows = task_of(folder, recipe, flags).load_dataset("train")
    return [(row["source"].tolist(), row["target"].tolist()) for row in rows]


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        ("{bpe: codes}", ["codes"]),
        ("{bpe: codes, moses: false}", ["codes"]),
        ("{bpe: codes, moses: true}", ["both"]),
        ("{bpe: codes, moses: {escape: false, split_dashes: no}}", ["bare"]),
        ("{moses: yes}", ["moses"]),
        ("{gpt2: g}", ["gpt2"]),
        ("{gpt2: [g/encoder.json, g/vocab.bpe]}", ["gpt2"]),
        ("{sentencepiece: spm.model, keep_unk: false}", ["pieces"]),
        ("{source: spm.model, target: {bpe: codes, moses: en}}", ["pieces", "both"]),
    ],
)
def test_a_recipe_gives_fairseqs_ids(here, monkeypatch, setting, names):
    expected = binarized(here, *names)
    monkeypatch.chdir("/")  # Paths are relative to the recipe.
    assert loaded(here, f"tokenizer: {setting}\ntrain: {{text: raw}}") == expected


def test_moses_follows_each_corpus_language(here):
    recipe = "tokenizer: {moses: true}\ntrain: {text: raw, pair: fr-en}"
    vocab.main(f"--recipe {write_recipe(here, recipe)} --dest . -s de -t en".split())
    words = Dictionary.load("dict.de.txt")
    french = [words.string(source) for source, _ in loaded(here, recipe)]
    assert french == list(map(stock("moses", here, "fr"), LINES["fr"]))
    assert "l&apos; eau" in " ".join(french)


FLAGS = {
    "codes": SUBWORD,
    "both": f"{SUBWORD} --tokenizer moses",
    "bare": f"{SUBWORD} --tokenizer moses --moses-no-escape --moses-no-dash-splits",
    "moses": "--tokenizer moses",
    "gpt2": GPT2,
    "pieces": PIECES,
}
ROWS = """
def rows(task, split, prefix):
    sides = [open(f"{prefix}.{x}", encoding="utf-8").readlines() for x in ("de", "en")]
    return [{"source": s.strip(), "target": t.strip()} for s, t in zip(*sides)]
"""


@pytest.mark.parametrize("text", ["raw", "cut"])
@pytest.mark.parametrize(
    ("name", "node"),
    [
        *((name, "text: TEXT") for name in FLAGS),
        ("both", "records: t.tsv"),
        ("gpt2", "python: 'own:rows', args: TEXT"),
    ],
)
def test_flags_cut_raw_text_and_leave_cut_text(here, name, text, node):
    expected = binarized(here, name)
    sides = [(here / f"{text}.{x}").read_text().splitlines() for x in ("de", "en")]
    rows = map("\t".join, zip(*sides, strict=True))
    write_lines(here / "t.tsv", ["source\ttarget", *rows])
    (here / "own.py").write_text(ROWS)
    node = node.replace("TEXT", text).replace("t.tsv", "t.tsv, quoting: false")
    assert loaded(here, f"train: {{{node}}}", FLAGS[name]) == expected


def test_fastbpe_is_honoured_without_its_library(here):
    expected = binarized(here, "codes")
    _, *codes = (here / "codes").read_text().splitlines()
    write_lines(here / "fast", [f"{code} 9" for code in codes])
    flags = "--bpe fastbpe --bpe-codes fast"
    assert loaded(here, "train: {text: raw}", flags) == expected


def test_one_odd_line_or_an_empty_file_does_not_make_text_cut(here):
    expected = binarized(here, "codes")
    for language in LINES:
        write_lines(here / f"a.{language}", [])
        write_lines(here / f"b.{language}", ["to@@ you", *LINES[language] * 5])
    assert loaded(here, "train: {text: [a, b]}", SUBWORD)[1:] == expected * 5


@pytest.mark.parametrize(
    "flags",
    [
        f"--task ext_language_modeling {GPT2}",
        f"--task ext_language_modeling {SUBWORD} --tokenizer moses",
        f"--task ext_denoising --arch bart_base --replace-length 1 --rotate 0 {GPT2}",
    ],
)
def test_flags_serve_tasks_with_one_language(here, caplog, flags):
    binarized(here, "gpt2" if GPT2 in flags else "both")
    shutil.copy("dict.en.txt", "dict.txt")
    task = set_up(f". --recipe {write_recipe(here, 'train: {text: raw.en}')} {flags}")
    with caplog.at_level(logging.INFO):
        batches(task, max_tokens=9000)
    [table] = [text for text in caplog.messages if "unknown" in text]
    assert " 0.00%" in table


def test_the_wrong_codes_show_in_the_table_and_a_warning(here, caplog):
    binarized(here, "codes")
    task = task_of(here, "train: {text: raw}", "--bpe subword_nmt --bpe-codes few")
    with caplog.at_level(logging.INFO):
        batches(task, max_tokens=9000)
    assert re.search("is <unk>. Check that --bpe subword_nmt", caplog.text)


def test_prepare_fills_the_cache_that_the_flags_need(here, monkeypatch):
    binarized(here, "codes")
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(here / "cache"))
    recipe = write_recipe(here, "train: {text: raw}")
    prepare.main(f". --recipe {recipe} {TRANSLATION} {SUBWORD}".split())
    entries = set(here.glob("cache/*/tokens/*/tokens0.bin"))
    loaded(here, "train: {text: raw}", SUBWORD)
    assert len(entries) == 2
    assert set(here.glob("cache/*/tokens/*/tokens0.bin")) == entries


@pytest.mark.parametrize(
    ("setting", "flags", "message"),
    [
        (None, "--bpe bert", "--bpe bert cannot be honoured.*`tokenizer: space`"),
        (None, "--tokenizer nltk", "--tokenizer nltk cannot be honoured"),
        (None, f"{SUBWORD} --bpe-separator ++", "--bpe-separator cannot be"),
        (None, "--bpe subword_nmt", "--bpe subword_nmt needs --bpe-codes"),
        (None, "--bpe fastbpe --bpe-codes lost", "lost does not exist"),
        ("{bpe: few}", SUBWORD, "--bpe subword_nmt cannot be.*cuts the line"),
        ("spm.model", "--tokenizer moses", "--tokenizer moses cannot be"),
        ("spm.model", "--tokenizer nltk", "--tokenizer nltk cannot be.*its own"),
    ],
)
def test_other_flags_are_refused_by_name(here, setting, flags, message):
    binarized(here, "codes")
    top = f"tokenizer: {setting}\n" if setting else ""
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        loaded(here, top + "train: {text: raw}", flags)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("tokenizer: {bpe: codes}\ntrain: {text: raw}", SUBWORD),
        ("tokenizer: space\ntrain: {text: cut}", "--bpe bert"),
        ("train: {text: cut}", "--tokenizer space"),
    ],
)
def test_flags_that_change_nothing_are_accepted(here, recipe, flags):
    expected = binarized(here, "codes")
    assert loaded(here, recipe, flags) == expected


@pytest.mark.parametrize(
    ("flags", "line"), [("--bpe bert", "un ##do it"), ("--tokenizer nltk", "Do it .")]
)
def test_a_refused_flag_may_still_serve_decoding_if_the_text_is_cut(here, flags, line):
    binarized(here, "codes")
    for language in ("de", "en"):
        (here / f"done.{language}").write_text(f"{line}\n")
    recipe = "train: {text: done}"
    assert loaded(here, recipe, flags) == loaded(here, recipe, "")


@pytest.mark.parametrize(
    "setting", ["{bpe: codes}", "{gpt2: g}", "tokenizer.json", "spm.model"]
)
def test_noise_moves_whole_words(here, setting):
    # Byte-level models spell a line's first word with no space, so it is set aside.
    words = ["runningdog", "Mädchenhund", "verschläft", "oversleeps"]
    for language in LINES:
        write_lines(here / f"raw.{language}", [f". {' '.join(words)}"] * 20)
    recipe = f"tokenizer: {setting}\ntrain: {{text: raw, map: [word_shuffle]}}"
    vocab.main(f"--recipe {write_recipe(here, recipe)} --dest . -s de -t en".split())
    task = task_of(here, recipe)
    rows = pickle.loads(pickle.dumps(task.load_dataset("train")))
    found = {
        task.ext_card.codec.decode(task.src_dict.string(r["source"])) for r in rows
    }
    assert len(rows[0]["source"]) > 7 and len(found) > 2
    assert all(
        sorted(line.replace(".", " ").split()) == sorted(words) for line in found
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("{}", "takes one of"),
        ("{bpe: codes, gpt2: g}", "takes one of"),
        ("{bep: codes}", "`bpe`"),
        ("{source: spm.model}", "`source` and `target`"),
        ("{source: space, target: space, moses: true}", "no other key"),
        ("{source: {source: a, target: b}, target: c}", "within a side"),
        ("{bpe: codes, keep_unk: true}", "goes with `sentencepiece`"),
        ("{gpt2: [a, b, c]}", "a folder, or"),
        ("{moses: {dashes: true}}", "split_dashes"),
        ("{moses: ture}", "true, false or a language"),
    ],
)
def test_a_wrong_setting_is_named_with_its_line(tmp_path, setting, message):
    path = write_recipe(tmp_path, f"train: {{text: raw}}\ntokenizer: {setting}")
    with pytest.raises(ValueError, match=f"mix.yaml.*2.*{message}"):
        load_recipe(path)


def test_two_tokenizers_need_two_sides_that_stay_apart(here):
    top = "tokenizer: {source: {bpe: codes}, target: {bpe: few}}\n"
    binarized(here, "codes")
    shutil.copy("dict.de.txt", "dict.en.txt")
    shutil.copy("dict.de.txt", "dict.txt")
    with pytest.raises(ValueError, match="`swap` would give each side the other's"):
        loaded(here, top + "train: {text: raw, map: [swap]}")
    recipe = write_recipe(here, top + "train: {text: raw.en}")
    task = set_up(f". --recipe {recipe} --task ext_language_modeling")
    with pytest.raises(ValueError, match="for each side is for translation"):
        task.load_dataset("train")

"""Every change, word map, ``join`` and BLEU, in nine languages, through recipes."""

import contextlib
import importlib.util
import io
import re
import shlex
import unicodedata
from typing import NamedTuple

import numpy as np
import pytest
import sacrebleu
import torch
from fairseq import options, tasks
from fairseq.logging import metrics
from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks.translation import TranslationTask
from fairseq_cli import generate

from fairseq_ext import open_recipe
from fairseq_ext.cli import vocab
from fairseq_ext.core.languages import language_by_script, language_of
from fairseq_ext.tokenizers import make_tokenizer
from support.commands import TRANSFORMER, train
from support.corpora import batches, config, write_recipe
from support.tiny_tokenizers import write_sentencepiece

pytestmark = pytest.mark.xdist_group("languages")
HAS_MECAB = importlib.util.find_spec("MeCab") is not None


class Row(NamedTuple):
    text: str
    #: Without punctuation, and, where the script has case, in capitals and title case.
    bare: str
    upper: str | None = None
    title: str | None = None
    between_sentences: str = " "
    bleu: str = "13a"


ROWS = {
    "de_DE": Row(
        "Die große Straße ist leer, sagt er.",
        "Die große Straße ist leer sagt er",
        "DIE GROSSE STRASSE IST LEER, SAGT ER.",
        "Die Große Straße Ist Leer, Sagt Er.",
    ),
    "tur_Latn": Row(
        "Bugün ılık bir iş günü, değil mi?",
        "Bugün ılık bir iş günü değil mi",
        "BUGÜN ILIK BİR İŞ GÜNÜ, DEĞİL Mİ?",
        "Bugün Ilık Bir İş Günü, Değil Mi?",
    ),
    "el": Row(
        "Αυτός δρόμος είναι άδειος, λέει πάλι.",
        "Αυτός δρόμος είναι άδειος λέει πάλι",
        "ΑΥΤΟΣ ΔΡΟΜΟΣ ΕΙΝΑΙ ΑΔΕΙΟΣ, ΛΕΕΙ ΠΑΛΙ.",
        "Αυτός Δρόμος Είναι Άδειος, Λέει Πάλι.",
    ),
    "he": Row("הילד הולך לבית־ספר, ליד צה״ל.", "הילד הולך לבית־ספר ליד צה״ל"),
    "pes_Arab": Row("من به خانه میروم، تو چطور؟", "من به خانه میروم تو چطور"),
    "hi": Row("लड़की घर में किताब पढ़ती है।", "लड़की घर में किताब पढ़ती है"),
    "th": Row("วันนี้อากาศดีมากเราไปทะเลกัน!", "วันนี้อากาศดีมากเราไปทะเลกัน", bleu="char"),
    "zho_Hans": Row(
        "我们今天下午在北京的大学里学习中文。",
        "我们今天下午在北京的大学里学习中文",
        between_sentences="",
        bleu="zh",
    ),
    "ja_XX": Row(
        "私は毎朝コーヒーを飲んでから学校へ行きます。",
        "私は毎朝コーヒーを飲んでから学校へ行きます",
        between_sentences="",
        bleu="ja-mecab",
    ),
}
FRENCH = "L'homme n'est pas là, dit-il."
COPIES = 40
each_language = pytest.mark.parametrize("language", ROWS)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    texts = {code: row.text for code, row in ROWS.items()}
    texts |= {"en": "The man is not there.", "fr": FRENCH, "tgt": texts["zho_Hans"]}
    for code, text in texts.items():
        (folder / f"a.{code}").write_text(f"{text}\n" * COPIES, encoding="utf-8")
    lines = [*texts.values(), *(row.upper or "&;@" for row in ROWS.values())]
    # As in a real model, a piece is much shorter than a sentence.
    write_sentencepiece(
        folder / "spm.model",
        lines * 5,
        vocab_size=600,
        model_type="bpe",
        max_sentencepiece_length=2,
        character_coverage=1,
        byte_fallback=True,
    )
    recipe = write_recipe(folder, "tokenizer: spm.model\ntrain: {text: a}")
    vocab.main(shlex.split(f"--recipe {recipe} --dest {folder}/vocab -s en -t fr"))
    return folder


def sources(project, language, keys):
    """Return the text of the sources of a corpus that has these keys."""
    corpus = f"{{text: a, pair: {language}-en, {keys}}}"
    recipe = write_recipe(project, f"tokenizer: spm.model\ntrain: {corpus}")
    rows = open_recipe(
        recipe, data=project / "vocab", source_lang="en", target_lang="fr"
    )
    indices = np.arange(COPIES)
    tokens = [sample["source"] for sample in rows.fetch(indices, 1)]
    assert rows.lengths(indices, 1)["source"].tolist() == list(map(len, tokens))
    words = TranslationTask.load_dictionary(str(project / "vocab" / "dict.en.txt"))
    tokenizer = make_tokenizer(project / "spm.model")
    return [tokenizer.join([words[token] for token in row[:-1]]) for row in tokens]


@each_language
def test_changes(project, language):
    def after(*changes):
        return set(sources(project, language, f"augment: [{', '.join(changes)}]"))

    row = ROWS[language]
    assert after("upper_case: 1") == {row.upper or row.text}
    assert after("title_case: 1") == {row.title or row.text}
    assert after("title_case: 1", "lower_case: 1") == {row.text.lower()}
    assert after("strip_punctuation: 1") == {row.bare}
    mistyped = after("typos: {p: 1, words: 0.3}")
    assert len(mistyped) > COPIES / 2
    assert set("".join(mistyped)) <= set(row.text)


@each_language
@pytest.mark.parametrize("name", ["word_dropout", "word_mask", "span_mask"])
def test_word_maps_remove_their_share_of_each_row(project, language, name):
    text = ROWS[language].text
    found = sources(project, language, f"map: [{name}: 0.35]")
    kept = [row.replace("<mask>", " ").split() for row in found]
    share = len("".join(map("".join, kept))) / len("".join(text.split())) / COPIES
    assert share == pytest.approx(0.65, abs=0.1)
    assert sum(0 < len("".join(row)) < len("".join(text.split())) for row in kept) > 30
    for part in (part for row in kept for part in row):
        assert not unicodedata.category(part[0]).startswith("M")
        assert " " not in text or part in text.split()


@each_language
def test_word_shuffle_moves_words_and_loses_none(project, language):
    text = ROWS[language].text
    found = sources(project, language, "map: [word_shuffle]")
    assert len(set(found)) > 5
    for row in found:
        assert sorted("".join(row.split())) == sorted("".join(text.split()))
        assert " " not in text or sorted(row.split()) == sorted(text.split())


@pytest.mark.parametrize(
    "name", ["word_dropout: 0.5", "span_mask: 0.5", "word_shuffle"]
)
def test_a_word_map_never_breaks_an_address_or_a_number_in_chinese(project, name):
    (project / "a.zh").write_text("我们在https://a.org/x学习3.25中文。\n" * COPIES)
    for row in sources(project, "zh", f"map: [{name}]"):
        rest = re.sub(r"<mask>|https://a\.org/x|3\.25", "", row)
        assert not re.search("[!-~]", rest)


@pytest.mark.parametrize("language", [*ROWS, "tgt"])
def test_join(project, language):
    row = ROWS.get(language, ROWS["zho_Hans"])
    [first, *_, last] = sources(project, language, "map: [join: {p: 1, rows: 3}]")
    assert (first, last) == (row.between_sentences.join([row.text] * 3), row.text)


def test_truncate_can_keep_the_end_of_a_field(project):
    [row] = set(sources(project, "th", "map: [truncate: {max_length: 5, keep: end}]"))
    assert row and ROWS["th"].text.removesuffix(row) not in ("", ROWS["th"].text)


@each_language
def test_the_script_tells_what_the_code_does(language):
    row = ROWS[language]
    assert language_of(language).bleu == language_by_script([row.text]).bleu == row.bleu


def test_a_language_is_known_by_any_of_its_codes():
    codes = "zh", "zho_Hans", "zh_CN", "ZH-tw", "cmn", "zho_simpl"
    assert {language_of(code).code for code in codes} == {"zh"}
    assert language_of("zh_Latn").spaces_words
    assert language_of("src") is language_of(None) is None


def test_each_of_many_small_files_has_its_own_draws(project):
    for number in range(100):
        for side in ("en", "fr"):
            (project / f"part{number}.{side}").write_text("man\n" * 10)
    corpus = "{text: 'part*', augment: [upper_case: 0.05]}"
    recipe = write_recipe(project, f"tokenizer: spm.model\ntrain: {corpus}")
    rows = open_recipe(
        recipe, data=project / "vocab", source_lang="en", target_lang="fr"
    )
    for epoch in range(1, 5):
        found = [
            tuple(row["source"].tolist()) for row in rows.fetch(np.arange(1000), epoch)
        ]
        assert 30 <= min(map(found.count, set(found))) <= 70


# Scores. In place of a trained model, the search returns each row's reference.


def searching(monkeypatch, dropped=0):
    """Make the hypothesis the reference, without its first ``dropped`` tokens."""

    def search(self, models, sample, **_):
        rows = [row[row != self.pad][dropped:] for row in sample["target"]]
        blank = {"score": torch.zeros(()), "alignment": torch.empty(0)}
        return [
            [{"tokens": row, "positional_scores": torch.zeros(len(row)), **blank}] * 2
            for row in rows
        ]

    monkeypatch.setattr(SequenceGenerator, "generate", search)


def task_flags(project, targets, tokenizer="spm.model"):
    pairs = f"{{text: a, pairs: [{', '.join(f'en-{code}' for code in targets)}]}}"
    text = f"allow: [leaks]\ntokenizer: {tokenizer}\ntrain: {{text: a}}\nvalid: {pairs}"
    recipe = write_recipe(project, text)
    return f"{project}/vocab --task ext_translation --recipe {recipe} -s en -t fr"


def validated(project, targets, flags="", **recipe):
    """Return the BLEU of validation, pooled and by corpus."""
    cfg = config(
        f"{task_flags(project, targets, **recipe)} {TRANSFORMER} --eval-bleu "
        f"--corpus-metrics {flags}"
    )
    task = tasks.setup_task(cfg.task)
    task.load_dataset("valid")
    model, criterion = task.build_model(cfg.model), task.build_criterion(cfg.criterion)
    with metrics.aggregate(new_root=True) as found:
        for batch in batches(task, "valid", max_tokens=2000):
            task.reduce_metrics(
                [task.valid_step(batch, model, criterion)[2]], criterion
            )
    return found.get_smoothed_values()


@pytest.fixture(scope="module")
def checkpoint(project):
    flags = f"{TRANSFORMER} --max-tokens 2000 --max-update 1 --disable-validation"
    recipe = {"tokenizer": "{sentencepiece: spm.model, moses: true}"}
    train(f"{task_flags(project, ['fr'], **recipe)} {flags}", project / "moses")
    train(f"{task_flags(project, ['fr'])} {flags}", project / "model")


def generated(project, targets, flags, model="model", **recipe):
    line = (
        f"{task_flags(project, targets, **recipe)} --gen-subset valid --cpu {flags} "
        f"--path {project}/{model}/checkpoint_last.pt --num-workers 0 --no-progress-bar"
    )
    args = options.parse_args_and_arch(
        options.get_generation_parser(), shlex.split(line)
    )
    with contextlib.redirect_stdout(io.StringIO()) as output:
        generate.main(args)
    return output.getvalue()


def pooled(output):
    return float(re.search(r"BLEU4? = ([\d.]+)", output)[1])


def table(output):
    lines = output.rpartition("\ncorpus ")[2].splitlines()[1:-1]
    return {line.split()[0]: float(line.split()[2]) for line in lines}


SCORED = [*(code for code in ROWS if HAS_MECAB or code != "ja_XX"), "tgt"]


def expected_bleu(project, code, dropped):
    row, tokenizer = (
        ROWS.get(code, ROWS["zho_Hans"]),
        make_tokenizer(project / "spm.model"),
    )
    hypothesis = tokenizer.join(tokenizer.split([row.text])[0][dropped:])
    score = sacrebleu.corpus_bleu([hypothesis], [[row.text]], tokenize=row.bleu).score
    return pytest.approx(score, abs=0.01)


@pytest.mark.parametrize("dropped", [0, 2])
def test_validation_scores_each_corpus_in_its_language(project, monkeypatch, dropped):
    searching(monkeypatch, dropped)
    scores = validated(project, SCORED)
    for code in SCORED:
        assert scores[f"bleu/en-{code}"] == expected_bleu(project, code, dropped)
    assert (scores["bleu"] == 100) == (dropped == 0)


@pytest.mark.slow
@pytest.mark.parametrize("dropped", [0, 2])
def test_the_table_scores_each_corpus_in_its_language(
    project, checkpoint, monkeypatch, dropped
):
    searching(monkeypatch, dropped)
    output = generated(project, SCORED, "--corpus-metrics")
    assert table(output) == {
        f"en-{code}": expected_bleu(project, code, dropped) for code in SCORED
    }
    assert re.search(r"tok:zh\S* for en-zho_Hans, en-tgt", output)


@pytest.mark.slow
@pytest.mark.parametrize("scoring", ["", "--scoring sacrebleu"])
def test_perfect_chinese_scores_100(project, checkpoint, monkeypatch, scoring):
    searching(monkeypatch)
    assert pooled(generated(project, ["zho_Hans", "tgt"], scoring)) == 100


@pytest.mark.slow
def test_the_flag_overrules_the_language(project, checkpoint, monkeypatch):
    searching(monkeypatch)
    flag = "--sacrebleu-tokenizer 13a"
    output = generated(project, ["tgt"], f"--scoring sacrebleu --corpus-metrics {flag}")
    assert pooled(output) == 0 and table(output) == {"en-tgt": 0}
    assert validated(project, ["tgt"], flag)["bleu"] == 0
    assert validated(project, ["ja_XX"], "--sacrebleu-tokenizer char")["bleu"] == 100


@pytest.mark.skipif(HAS_MECAB, reason="MeCab is installed")
def test_a_missing_mecab_stops_the_run_before_it_trains(project):
    cfg = config(f"{task_flags(project, ['ja_XX'])} {TRANSFORMER} --eval-bleu")
    with pytest.raises(ImportError, match=r"pip install 'sacrebleu\[ja\]'"):
        tasks.setup_task(cfg.task).load_dataset("valid")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--nbest 2", "--tokenizer moses"])
def test_moses_joins_each_row_by_its_own_language(
    project, checkpoint, monkeypatch, flags
):
    searching(monkeypatch)
    (project / "a.eng_Latn").write_text("The man's dog isn't there.\n" * COPIES)
    recipe = {"tokenizer": "{sentencepiece: spm.model, moses: true}"}
    flags += " --corpus-metrics"
    output = generated(project, ["eng_Latn", "fr"], flags, "moses", **recipe)
    written = set(re.findall(r"^[DT]-\d+\t(?:[-\d.]+\t)?(.*)", output, re.M))
    assert written == {FRENCH, "The man's dog isn't there."}
    assert set(table(output).values()) == {100}

"""``pairs``: one node for many directions."""

import gzip
import itertools
import shlex
from collections import Counter

import pytest
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.cli import adopt, prepare, vocab
from fairseq_ext.recipe.nodes.parse import load_recipe
from support.commands import PLUGIN, run, train
from support.corpora import (
    assert_same,
    batches,
    origin,
    set_up,
    write_pairs,
    write_recipe,
)
from support.raw import RawFolder
from support.stand_ins import printed, release, sentences

WORDS = {
    "de": [f"Hund{n}" for n in range(10)],
    "en": [f"dog{n}" for n in range(10)],
    "fr": [f"chien{n}" for n in range(10)],
}
ALL = "pairs: [de-en, en-de, fr-en, en-fr]"


def lines(*columns, between="\t"):
    return "".join(between.join(row) + "\n" for row in zip(*columns, strict=True))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The same rows as text, in tables and in a translation memory."""
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path / "cache"))
    folder = tmp_path / "{source}"  # The recipe's own folder has no placeholders.
    for pair in "de-en", "en-fr":
        (folder / pair).mkdir(parents=True)
        first, second = pair.split("-")
        for language in first, second:
            text = lines(WORDS[language]).encode()
            (folder / pair / f"train.{language}").write_bytes(text)
            (folder / pair / f"part0.{language}.gz").write_bytes(gzip.compress(text))
        table = lines(WORDS[first], WORDS[second])
        (folder / f"{pair}.tsv").write_text(f"source\ttarget\n{table}")
    (folder / "all.csv").write_text("de,en,fr\n" + lines(*WORDS.values(), between=","))
    units = "".join(
        "<tu>"
        + "".join(f'<tuv xml:lang="{k}"><seg>{WORDS[k][n]}</seg></tuv>' for k in WORDS)
        + "</tu>"
        for n in range(10)
    )
    (folder / "all.tmx").write_text(f"<tmx><body>{units}</body></tmx>")
    return folder


@pytest.fixture
def raw(tmp_path):
    return RawFolder(tmp_path)


def arguments(folder, recipe, flags=""):
    """Make the dictionaries, and return the arguments of a run."""
    path = write_recipe(folder, recipe)
    vocab.main(shlex.split(f"--recipe {path} --dest {folder}/out --force {flags}"))
    return f"{folder}/out --task ext_translation --recipe {path}"


def rows_by_corpus(task, split="train"):
    string = task.source_dictionary.string
    return {
        name: [(string(row["source"]), string(row["target"])) for row in corpus]
        for name, corpus in task.load_dataset(split).corpora.items()
    }


def token_entries(files):
    return list(files.parent.glob("cache/v2/tokens/*/manifest.json"))


@pytest.mark.parametrize(
    "source",
    [
        'text: "{pair}/train"',
        'text: "{pair}/part*"',
        'records: "{pair}.tsv"',
        'records: "{pair}.tsv", fields: {source: 0, target: 1}',
        'records: all.csv, fields: {source: "{source}", target: "{target}"}',
        "records: all.csv, fields: {source: {source}, target: {target}}",
        "records: all.tmx",
    ],
)
def test_each_direction_is_a_corpus_with_its_own_languages(files, source):
    recipe = f"language_tags: [source, target]\ntrain: {{{source}, {ALL}}}"
    assert rows_by_corpus(set_up(arguments(files, recipe))) == {
        f"{a}-{b}": [
            (f"__{a}__ __{b}__ {x}", y) for x, y in zip(WORDS[a], WORDS[b], strict=True)
        ]
        for a, b in (("de", "en"), ("en", "de"), ("fr", "en"), ("en", "fr"))
    }


@pytest.mark.parametrize(
    "source",
    [
        'text: "{pair}/train"',
        'records: "{pair}.tsv"',
        "records: all.csv, fields: {source: {source}, target: {target}}",
    ],
)
def test_two_directions_tokenise_a_file_once(files, source):
    line = arguments(files, f"train: {{{source}, pairs: [de-en, en-de]}}")
    set_up(line).load_dataset("train")
    assert len(token_entries(files)) == 2


def test_it_gives_the_batches_of_the_mix_that_it_stands_for(files):
    keys = "temperature: 5, epoch_size: 30, map: [word_dropout: 0.3], weight: 2"
    other = "mono: {text: de-en/train, pair: de-de, weight: 1}"
    short = f'real: {{text: "{{pair}}/train", pairs: [en-de, fr-en], {keys}}}'
    long = (
        f"real: {{{keys}, corpora: {{en-de: {{text: de-en/train, pair: en-de}}, "
        "fr-en: {text: en-fr/train, pair: fr-en}}}"
    )
    found = []
    for node in short, long:
        task = set_up(arguments(files, f"train: {{corpora: {{{node}, {other}}}}}"))
        found.append(batches(task, max_tokens=16))
        assert task.dataset("train").corpus_names == [
            "real/en-de",
            "real/fr-en",
            "mono",
        ]
    assert_same(*found, ignore=())


def test_a_slice_holds_out_the_same_rows_in_every_direction(files):
    node = 'text: "{pair}/train", pairs: [de-en, en-de], slice: {shuffle: true, '
    recipe = f"train: {{{node}stop: 0.7}}}}\nvalid: {{{node}start: 0.7}}}}"
    task = set_up(arguments(files, recipe))
    train, valid = (rows_by_corpus(task, split) for split in ("train", "valid"))
    assert len(train["de-en"]) == 7
    assert train["en-de"] == [(y, x) for x, y in train["de-en"]]
    # `vocab` has left out the same rows.
    assert valid == {name: [("<unk>", "<unk>")] * 3 for name in ("de-en", "en-de")}


def test_vocab_counts_a_file_once_and_knows_every_language(files):
    arguments(files, 'train: {text: "{pair}/train", pairs: [de-en, en-de, fr-en]}')
    names = {path.name for path in (files / "out").iterdir()}
    assert names == {"dict.de.txt", "dict.en.txt", "dict.fr.txt"}
    dictionary = Dictionary.load(str(files / "out/dict.fr.txt"))
    counts = dict(zip(dictionary.symbols, dictionary.count, strict=True))
    assert (counts["Hund0"], counts["chien0"], counts["dog0"]) == (1, 1, 2)


@pytest.mark.slow
def test_prepare_gives_both_directions_of_a_file_to_one_shard(files, capsys):
    (files / "en-fr/train.en").write_text(lines(WORDS["en"][::-1]))
    recipe = f'allow: [untagged_directions]\ntrain: {{text: "{{pair}}/train", {ALL}}}'
    line = arguments(files, recipe)
    for shard in 0, 1:
        prepare.main(shlex.split(f"{line} --shard {shard}/2"))
        assert "prepared 2 files; 0 were" in capsys.readouterr().out
        assert len(token_entries(files)) == 2 + 2 * shard


def test_binarized_folders_are_found_in_either_order(tmp_path):
    write_pairs(tmp_path / "de-en", 30, seed=1)
    write_pairs(tmp_path / "en-fr", 20, seed=2, pair="en-fr")
    path = write_recipe(tmp_path, f'train: {{binarized: "{{pair}}", {ALL}}}')
    task = set_up(f"{tmp_path}/de-en --task ext_translation --recipe {path}")
    corpora = task.load_dataset("train").corpora
    seeds = {
        name: Counter(origin(row["source"])[0] for row in corpus)
        for name, corpus in corpora.items()
    }
    assert seeds == {
        "de-en": {1: 30},
        "en-de": {1: 30},
        "fr-en": {2: 20},
        "en-fr": {2: 20},
    }
    assert corpora["de-en"][3]["source"].equal(corpora["en-de"][3]["target"])


def test_a_direction_prefers_files_of_its_own_order(files):
    (files / "en-de").mkdir()
    for language in "de", "en":
        (files / f"en-de/train.{language}").write_text("own\n")
    recipe = 'train: {text: "{pair}/train", pairs: [de-en, en-de]}'
    rows = rows_by_corpus(set_up(arguments(files, recipe)))
    assert (len(rows["de-en"]), rows["en-de"]) == (10, [("own", "own")])


def test_a_glob_gives_each_direction_the_files_of_both_orders(raw):
    for name in "a_de-en", "b_en-de", "c_de-en", "c_en-de":
        raw.write(
            {f"data/{name}/train.{side}": f"{name}.{side}" for side in ("de", "en")}
        )
    task = raw.task('train: {text: "data/*_{pair}/train", pairs: [de-en, en-de]}')
    assert {
        name: [source for source, _ in rows]
        for name, rows in rows_by_corpus(task).items()
    } == {
        "de-en": ["a_de-en.de", "b_en-de.de", "c_de-en.de"],
        "en-de": ["a_de-en.en", "b_en-de.en", "c_en-de.en"],
    }


def test_a_glob_of_tables_in_both_orders_is_read_by_language(raw):
    raw.write({"a_de-en.csv": "de,en\nHund,dog", "b_en-de.csv": "en,de\ncat,Katze"})
    node = 'records: "*_{pair}.csv", pairs: [de-en, en-de]'
    task = raw.task(
        f"train: {{{node}, fields: {{source: {{source}}, target: {{target}}}}}}"
    )
    assert rows_by_corpus(task)["en-de"] == [("dog", "Hund"), ("cat", "Katze")]
    with pytest.raises(ValueError, match="which column has which language"):
        raw.task(f"train: {{{node}}}")


@pytest.mark.parametrize(
    "where",
    ['{"{source}": {not: null}, original: "{source}"}', '{way: ["{pair}", both]}'],
)
def test_where_has_its_placeholders_filled(raw, where):
    raw.write({"a.csv": "de,en,original,way\nHund,dog,de,de-en\nKatze,cat,en,en-de\n"})
    fields = '{source: "{source}", target: "{target}"}'
    node = f"records: a.csv, pairs: [de-en, en-de], fields: {fields}, where: {where}"
    assert rows_by_corpus(raw.task(f"train: {{{node}}}")) == {
        "de-en": [("Hund", "dog")],
        "en-de": [("cat", "Katze")],
    }


def test_an_absurd_ratio_is_named_before_memory_runs_out(raw):
    raw.write({"de-en/a.de": "Hund", "de-en/a.en": "dog"})
    with pytest.raises(ValueError, match="1,000,000,000 passes.*limit.*ratio"):
        raw.task('train: {text: "{pair}/a", pairs: [de-en, en-de], ratio: 1e9}')


def test_placeholders_serve_a_single_pair_and_codes_with_a_hyphen(tmp_path):
    recipe = """
train:
  text: data/{source}_{target}/{pair}
  pairs: [[pt-BR, en]]
valid: {text: "data/{source}/valid", pair: fr-en}
"""
    train, valid = load_recipe(write_recipe(tmp_path, recipe)).corpora()
    assert (train.name, train.pair) == ("pt-BR-en", ("pt-BR", "en"))
    assert train.paths == [tmp_path / "data/pt-BR_en/pt-BR-en"]
    assert valid.paths == [tmp_path / "data/fr/valid"]


@pytest.mark.slow
def test_a_released_model_is_adopted_trained_and_decoded_by_direction(tmp_path, capsys):
    folder = release(tmp_path, "m2m", "--max-update 1")
    recipe = """
tokenizer: spm.model
language_tags: m2m
train: {text: train, pairs: [de-en, en-de, en-fr], map: [span_mask: 0.1]}
valid: {text: valid, pairs: [de-en, en-fr]}
"""
    path, start = write_recipe(folder, recipe), tmp_path / "start"
    line = f"{folder}/checkpoint.pt --dict {folder}/dict.txt --recipe {path}"
    assert adopt.main(f"{line} --dest {start}".split()) == 0
    for language in WORDS:
        assert "<mask>" in Dictionary.load(str(start / f"dict.{language}.txt"))
    flags = capsys.readouterr().out.splitlines()[-1].removeprefix("fairseq-train ")
    flags = flags.replace(' --user-dir "$(fairseq-ext path)"', "")
    train(f"{flags} --max-update 1", tmp_path / "tuned")
    output = run(
        f"fairseq-generate {start} --path {tmp_path}/tuned/checkpoint_last.pt "
        f"--user-dir {PLUGIN} --task ext_translation --recipe {path} "
        "--gen-subset valid --beam 1 --max-len-b 3 --num-workers 0"
    )
    assert printed(output, "T") == sentences("en", "valid") + sentences("fr", "valid")


DIRECTIONS = st.lists(
    st.sampled_from(list(itertools.permutations(WORDS, 2))), min_size=1, unique=True
)


@given(stored=DIRECTIONS, asked=DIRECTIONS)
def test_a_tables_columns_follow_the_order_of_its_name(tmp_path_factory, stored, asked):
    folder = tmp_path_factory.mktemp("tables")
    for first, second in stored:
        (folder / f"{first}-{second}.tsv").touch()
    recipe = (
        'train: {records: "{pair}.tsv", fields: {source: 0, target: 1}, '
        f"pairs: [{', '.join(map('-'.join, asked))}]}}"
    )
    corpora = load_recipe(write_recipe(folder, recipe)).corpora()
    for pair, corpus in zip(asked, corpora, strict=True):
        [path] = corpus.paths
        columns = path.stem.split("-")
        assert (
            columns[corpus.fields["source"]],
            columns[corpus.fields["target"]],
        ) == pair
        assert path.exists() == (pair in stored or pair[::-1] in stored)

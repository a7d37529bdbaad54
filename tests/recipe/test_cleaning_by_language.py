"""Cleaning by language: directions, swaps, documents, Unicode forms and `ignore`."""

import json
import re
import unicodedata

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fairseq_ext.formats.row_hashes import hash_texts
from support.raw import RawFolder

LM = "--task ext_language_modeling --arch lstm_lm --sample-break-mode eos"
DECOMPOSED = unicodedata.normalize("NFD", "Tür")


@pytest.fixture
def raw(tmp_path):
    files = {"a.de": "Hund\nTür\n", "a.en": "dog\ndoor\n"}
    return RawFolder(tmp_path).write({**files, "v.de": "Tür\n", "v.en": "door\n"})


def mix(rule, *corpora, valid="{text: v}"):
    listed = ", ".join(f"c{n}: {{{corpus}}}" for n, corpus in enumerate(corpora))
    return f"train: {{filter: {{{rule}}}, corpora: {{{listed}}}}}\nvalid: {valid}"


def leaks(raw, recipe, *flags):
    return raw.preview(recipe, *flags)["valid"]["rows_in_training"]


def words(task):
    """Return the words of each row of training, both sides together."""
    text = task.source_dictionary.string
    return [
        f"{text(row['source'])} {text(row['target'])}".split()
        for row in task.dataset("train")
    ]


@pytest.mark.parametrize(
    ("other", "kept"),
    [
        ("pair: en-de", ("dog", "Hund")),
        ("pair: en-de, map: [swap]", ("Hund", "dog")),
        ("map: [swap]", ("dog", "Hund")),
        ("pair: de-de", ("Hund", "Hund")),
    ],
)
def test_a_held_out_pair_is_dropped_in_every_direction(raw, other, kept):
    recipe = mix("not_in: valid", "text: a", f"text: a, {other}")
    assert raw.rows(recipe) == [("Hund", "dog"), kept]


def test_the_directions_of_pairs_join_no_held_out_row(raw):
    raw.write({"b.de": "Hund\nTür\nKatze\n", "b.en": "dog\ngate\ncat\n"})
    corpus = "text: b, pairs: [de-en, en-de], map: [join: {p: 1, rows: [2, 2]}]"
    rows = raw.rows(mix("unique: true, not_in: valid", corpus))
    assert len(rows) == 4
    assert rows[::2] == [("Hund Katze", "dog cat"), ("dog cat", "Hund Katze")]


def test_the_same_letters_in_another_language_are_not_held_out(raw):
    raw.write({"b.nl": "door\nTür\n", "b.en": "through\ndoor\n"})
    recipe = mix("not_in: valid", "text: b, pair: nl-en")
    assert raw.rows(recipe) == [("door", "through")]


def test_a_python_corpus_is_compared_before_its_maps(raw):
    rows = [{"source": "Hund", "target": "dog"}, {"source": "Tür", "target": "gate"}]
    raw.write({"two_pairs.py": f"def rows(task, split): return {rows}"}, "<BT>")
    recipe = mix("not_in: valid", "python: 'two_pairs:rows', map: [prepend: <BT>]")
    assert raw.rows(recipe) == [("<BT> Hund", "dog")]


@pytest.mark.parametrize("documents", ["train", "valid"])
@pytest.mark.parametrize("by_ids", [False, True])
def test_the_lines_of_documents_are_held_out(raw, documents, by_ids):
    records = ["a b\r\n\r\nc d", "e\n\nf"][: 1 + (documents == "train")]
    lines = ["a b", "", "c d", "e", "f"][: 3 + 2 * (documents == "valid")]
    raw.write(
        {
            "d.jsonl": "\n".join(json.dumps({"source": text}) for text in records),
            "d.txt": "\n".join(lines) + "\n",
            "one_line.py": "def rows(task, split): return ['filler']",
        }
    )
    train, valid = ["records: d.jsonl", "text: d.txt"][
        :: 1 - 2 * (documents != "train")
    ]
    if by_ids:  # A held-out corpus with no text makes it so.
        valid = f"corpora: {{x: {{{valid}}}, y: {{python: 'one_line:rows'}}}}"
    dirty = f"train: {{{train}}}\nvalid: {{{valid}}}"
    assert leaks(raw, dirty, LM) == (2 if documents == "train" else 1)
    clean = dirty.replace("train: {", "train: {filter: {not_in: valid}, ")
    assert {word for row in words(raw.task(clean, LM)) for word in row} == {"e", "f"}
    figures = raw.preview(clean, LM)
    dropped = figures["train"]["corpora"]["train"]["drops"]["not_in"]["rows"]
    assert dropped == (1 if documents == "train" else 2)
    assert figures["valid"]["rows_in_training"] == 0


def test_prompts_responses_and_plain_text_are_one_language(raw):
    rows = [("Tür", "gate"), ("Hund", "Tür"), ("Hund", "dog"), ("Hund", "hound")]
    raw.write({"p.csv": "".join(f"{a},{b}\n" for a, b in [("q", "a"), *rows])})
    corpus = "records: p.csv, fields: {prompt: q, response: a}"
    for rule, kept in ("not_in: valid", 2), ("unique: prompt", 2), ("unique: true", 4):
        recipe = mix(rule, corpus, valid="{text: v.de}")
        assert raw.counts(recipe, LM)["c0"]["rows"] == kept
    assert leaks(raw, recipe, LM) == 1


def test_augmented_text_is_compared_as_the_file_has_it(raw):
    """The `python` corpus has no text, so the rows are compared by their ids."""
    rows = [{"source": "Tür", "target": "gate"}]
    raw.write({"held.py": f"def rows(task, split): return {rows}"}, "HUND DOG TÜR DOOR")
    corpus = "text: a, augment: [upper_case: 1]"
    for valid in "{text: v}", "{python: 'held:rows'}":
        assert raw.rows(mix("not_in: valid", corpus, valid=valid)) == [("HUND", "DOG")]


def test_the_unicode_form_makes_no_difference(raw):
    raw.write({"b.de": f"{DECOMPOSED}\nHund\nTür\n", "b.en": "gate\ndog\ngate\n"})
    assert raw.rows(mix("not_in: valid", "text: b")) == [("Hund", "dog")]
    assert raw.rows(mix("unique: true", "text: b")) == [
        (DECOMPOSED, "gate"),
        ("Hund", "dog"),
    ]


@pytest.mark.parametrize("rule", ["unique: source", "unique: true"])
def test_unique_compares_within_a_direction(raw, rule):
    raw.write({"b.en": "hotel\n", "b.de": "Hotel\n", "b.nl": "Hotel\n"})
    directions = ["en-de", "en-nl", "de-en, map: [swap], ratio: 0", "en-de"]
    corpora = [f"text: [b, b], pair: {pair}" for pair in directions]
    assert raw.rows(mix(rule, *corpora[:3])) == [("hotel", "Hotel")] * 2
    with pytest.raises(ValueError, match=r"'c3' is empty \(unique dropped 2\)"):
        raw.rows(mix(rule, *corpora))


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("case", "Straße", "STRASSE"),
        ("case", "ısı İzmir", "ISI izmir"),
        ("case", "ΟΔΟΣ", "οδος"),
        ("punctuation", "Hello , „world“!", "Hello world"),
        ("punctuation", "你好。", "你好"),
        ("digits", "page 12 of ३", "page 7 of"),
    ],
)
def test_each_name_ignores_its_own_difference(name, one, other):
    def count(ignore):
        cells = pa.array([one, other, "$", ""], pa.large_string())
        return len({tuple(row) for row in hash_texts(cells, ignore)})

    assert count([name]) == 3
    assert count({"case", "punctuation", "digits"} - {name}) == 4


@given(st.lists(st.text(" \n\x85aAuü\u0308\u0323,1Åक़", max_size=4)), st.booleans())
def test_hashes_are_equal_where_normalised_texts_are(texts, ignores):
    def plain(text):
        text = re.sub("[,1]", "", text.casefold()) if ignores else text
        return unicodedata.normalize("NFC", " ".join(text.split()))

    ignore = ["case", "punctuation", "digits"] * ignores
    hashes = hash_texts(pa.array(texts, pa.large_string()), ignore).tolist()
    normalised = list(map(plain, texts))
    assert list(map(hashes.index, hashes)) == list(map(normalised.index, normalised))


def test_every_character_hashes_alike_in_all_its_forms():
    characters = [c for c in map(chr, range(0x30000)) if unicodedata.decomposition(c)]
    characters += ["한", "글"]
    hashes = [
        hash_texts(pa.array(texts, pa.large_string())).tolist()
        for form in ("NFC", "NFD")
        for texts in ([unicodedata.normalize(form, c) for c in characters], characters)
    ]
    assert hashes == [hashes[0]] * 4


def test_ignore_serves_both_filters_and_the_preview(raw):
    raw.write({"b.de": "TÜR!\nHund\nhund.\n", "b.en": "gate\ndog\nDog\n"})
    rule = "unique: true, not_in: valid"
    assert len(raw.rows(mix(rule, "text: b"))) == 3
    ignore = "ignore: [case, punctuation]"
    assert raw.rows(mix(f"{rule}, {ignore}", "text: b")) == [("Hund", "dog")]
    assert leaks(raw, mix(f"unique: true, {ignore}", "text: b")) == 1


def test_ignore_is_refused_for_a_corpus_without_text(raw):
    corpus = "synthetic: {rows: 3, length: 2}"
    with pytest.raises(ValueError, match="`ignore` needs text, but corpus 'c1'"):
        raw.rows(mix("unique: true, ignore: case", "text: a", corpus))


def test_the_preview_counts_what_not_in_drops(raw):
    raw.write({"w.de": "Tür\nKatze\n\n", "w.en": "gate\ncat\n\n"})
    raw.write({"b.de": "\nKatze\n", "b.en": "\ncat\n"})
    corpora = "text: a, pair: en-de", "text: b, slice: {stop: 1}", "text: b, ratio: 0"
    assert leaks(raw, mix("", *corpora, valid="{text: w}")) == 1
    assert leaks(raw, mix("not_in: valid", corpora[0], valid="{text: w}")) == 0


LANGUAGES = ["de", "en", "fr"]
JOIN = "join: {p: 1, rows: [2, 3]}"
NUMBERS = st.lists(st.integers(0, 9), min_size=3, max_size=3)
CORPUS = st.fixed_dictionaries(
    {
        "rows": st.lists(NUMBERS, min_size=1, max_size=6),
        "pair": st.tuples(*[st.sampled_from(LANGUAGES)] * 2),
        "maps": st.lists(st.sampled_from(["swap", "swap", JOIN]), max_size=2),
    }
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(CORPUS, min_size=1, max_size=3), CORPUS, st.booleans())
def test_no_direction_trains_on_held_out_text(tmp_path_factory, train, valid, joins):
    """Each text is one word, such as de7, so it shows wherever `join` puts it."""
    raw = RawFolder(tmp_path_factory.mktemp("directions"))

    def node(name, rows, pair, maps):
        for column, language in enumerate(LANGUAGES):
            lines = "".join(f"{language}{row[column]}\n" for row in rows)
            raw.write({f"{name}.{language}": lines})
        texts = [{f"{x}{row[LANGUAGES.index(x)]}" for x in pair} for row in rows]
        return f"text: {name}, pair: {'-'.join(pair)}, map: [{', '.join(maps)}]", texts

    swaps = [step for step in valid["maps"] if step == "swap"]
    validation, held_out = node("v", valid["rows"], valid["pair"], swaps)
    held_out, nodes, clean = set().union(*held_out), [], []
    for number, corpus in enumerate(train):
        rows = [*corpus["rows"], [10] * 3]  # So that no corpus is left empty.
        text, texts = node(f"t{number}", rows, corpus["pair"], corpus["maps"])
        nodes.append(text)
        clean += [row for row in texts if not row & held_out]
    recipe = mix("not_in: valid", *nodes, valid=f"{{{validation}}}")
    recipe = recipe.replace("train: {", f"train: {{map: [{JOIN * joins}], ")
    found = words(raw.task(recipe))
    assert len(found) == len(clean)
    assert {word for row in found for word in row} == set().union(*clean)


DOCUMENTS = st.lists(st.lists(st.integers(0, 14), min_size=1, max_size=3), min_size=1)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    DOCUMENTS, DOCUMENTS.map(lambda found: found[:2]), st.tuples(*[st.booleans()] * 2)
)
def test_no_document_trains_on_a_held_out_line(tmp_path_factory, train, valid, tables):
    raw = RawFolder(tmp_path_factory.mktemp("documents"))

    def node(name, documents, is_table):
        texts = ["\n".join(f"w{n}" for n in document) for document in documents]
        records = [json.dumps({"source": text}) for text in texts]
        raw.write({name: "\n".join(records if is_table else texts) + "\n"})
        return f"records: {name}, format: jsonl" if is_table else f"text: {name}"

    train = [*train, [15]]
    validation = f"{{{node('v', valid, tables[1])}}}"
    recipe = mix("not_in: valid", node("t", train, tables[0]), valid=validation)
    held_out = {n for document in valid for n in document}
    rows = train if tables[0] else [[n] for document in train for n in document]
    clean = {f"w{n}" for row in rows if held_out.isdisjoint(row) for n in row}
    assert {word for row in words(raw.task(recipe, LM)) for word in row} == clean

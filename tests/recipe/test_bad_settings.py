"""Each bad setting stops the run before training, and the message has its line."""

import pytest
from fairseq.data import Dictionary

from support.corpora import (
    make_dictionary,
    sentences,
    set_up,
    write_pairs,
    write_recipe,
    write_rows,
)

TEXT = "text: de-en/train"
DIRECTED = "text: '{pair}/train'"

#: A split's keys, one to a line from line 2 on; the line at fault; and the message.
CASES = [
    ([TEXT, "augment: [upper_case: 1.5]"], 3, "from 0 to 1, but it is 1.5"),
    ([TEXT, "augment: [lower_case: -0.1]"], 3, "from 0 to 1"),
    ([TEXT, "augment: [title_case: 5%]"], 3, "must be a number"),
    ([TEXT, "augment: [typos: {p: 0.1, words: 15}]"], 3, "`words` is a probability"),
    ([TEXT, "augment: [python: {function: 'a:b', p: 2}]"], 3, "from 0 to 1"),
    ([TEXT, "map: [join: {p: 2}]"], 3, "from 0 to 1"),
    ([TEXT, "map: [span_mask: 35]"], 3, "from 0 to 1"),
    ([TEXT, "augment: [uppercase: 0.1]"], 3, "Did you mean `upper_case`"),
    ([TEXT, "augment: [typos]"], 3, "`typos` needs `p`"),
    ([TEXT, "augment: [typos: {p: 1, field: sauce}]"], 3, "'sauce'"),
    ([TEXT, "augment: [typos: 1]", "variants: 65"], 4, "from 1 to 64"),
    ([TEXT, "augment: [typos: 1]", "map: [swap]"], 3, "`swap` then makes the target"),
    (["text: pieces", "augment: [typos: 1]"], 3, "this corpus holds BPE pieces"),
    (["binarized: bin", "augment: [upper_case: 0.1]"], 3, "'train' is `binarized`"),
    (
        ["augment: [upper_case: 0.1]", "corpora:", "  old: {binarized: bin}"],
        2,
        "corpus 'old' is `binarized`.*`augment: \\[\\]`",
    ),
    (["python: 'a:b'", "augment: [typos: 0.1]"], 3, "is `python`"),
    ([TEXT, "map: [span_mask: 0.35]"], 3, "<mask> is not in the dictionary"),
    ([DIRECTED, "pairs:", "  - de-en", "  - [de, en]"], 5, "de-en twice"),
    ([DIRECTED, "pairs: [de, en]"], 3, "each of `pairs` must be two languages"),
    ([DIRECTED, "pairs: []"], 3, "empty list"),
    ([DIRECTED, "pairs: [de-en]", "pair: de-en"], 4, "both given"),
    ([DIRECTED], 1, "needs a `pair` or `pairs`"),
    (["task: bin", "pairs: [de-en]"], 3, "`pairs` goes with"),
    (
        [DIRECTED, "pairs:", "  - en-de", "  - fr-en"],
        5,
        "corpus 'fr-en'.*fr-en/train.fr does not exist",
    ),
    (["binarized: bin", "pairs: [de-en, fr-en]"], 3, "train.fr-en.fr.idx does not"),
    (["records: '{pair}.tsv'", "pairs: [de-en, fr-en]"], 3, "fr-en.tsv does not exist"),
    (["records: de-en.tsv", "pairs: [de-en, en-de]"], 3, "the same columns"),
    (
        ["records: '{pair}.tsv'", "fields: {source: a, target: b}", "pairs: [en-de]"],
        4,
        "the other way round",
    ),
    (["corpora: {a: {text: x/{pair}, pairs: de-en}}"], 2, "Put quotes around"),
    ([TEXT, "filter: {ignore: case}"], 3, "has neither"),
    (["binarized: older"], 1, "older index format.*`task: FOLDER`"),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    write_pairs(folder / "bin", 5)
    (folder / "de-en").mkdir()
    (folder / "de-en.tsv").write_text("source\ttarget\nw1\tw2\n")
    for language in "de", "en":
        (folder / f"de-en/train.{language}").write_text("w1 w2\n")
        (folder / f"pieces.{language}").write_text("w@@ 1 w2\n")
        write_rows(folder / f"older/train.de-en.{language}", sentences(5), "cached")
        for place in "bin", "older":
            make_dictionary(tags=()).save(str(folder / f"{place}/dict.{language}.txt"))
    return folder


def load(data, keys):
    path = write_recipe(data, "\n  ".join(["train:", *keys]))
    task = set_up(f"{data}/bin --task ext_translation --recipe {path} -s de -t en")
    return task.load_dataset("train")


@pytest.mark.parametrize(("keys", "line", "message"), CASES, ids=[c[2] for c in CASES])
def test_a_bad_setting_is_refused_with_its_line(data, keys, line, message):
    with pytest.raises((ValueError, OSError), match=rf"line {line}\b.*{message}"):
        load(data, keys)


def test_the_fixes_that_the_messages_offer_work(data):
    assert len(load(data, ["task: older"])) == 5
    corpora = ["  old: {binarized: bin, augment: []}", f"  new: {{{TEXT}}}"]
    dataset = load(data, ["augment: [upper_case: 1]", "corpora:", *corpora])
    unk = Dictionary().unk()  # The dictionary has no capitals.
    assert [unk in row["source"] for row in dataset] == [False] * 5 + [True]

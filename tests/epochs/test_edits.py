"""What each corpus keeps when the recipe or the data is edited between two epochs."""

import copy
import logging
from collections import Counter

import numpy as np
import pytest

from fairseq_ext.epochs.steering import probes
from fairseq_ext.resume.changes import differences
from fairseq_ext.resume.versions import upgraded
from support.corpora import iterator, origins, write_pairs
from support.raw import RawFolder
from support.trainer_loop import Run

ADAPT = "adapt: {toward: valid, every: 4, rate: 0.3}"
BY_UPDATES = "schedule_by: updates, temperature: {0: 1, 9999: 2}"


def recipe(keys, corpora):
    """``corpora`` is like "a b", or with weights "a=1 b=3"."""
    nodes = []
    for entry in corpora.split():
        name, _, weight = entry.partition("=")
        weight = f", weight: {weight}" if weight else ""
        nodes.append(f"{name}: {{binarized: {name}{weight}}}")
    return f"train: {{{keys}, corpora: {{{', '.join(nodes)}}}}}"


def weights(saved):
    members = saved["state"]["fairseq_ext"]["steering"]["adapt"][""]["members"]
    return {name: member["weight"] for name, member in members.items()}


@pytest.fixture
def learnt(task_for, monkeypatch):
    """Returns the checkpoint after an epoch in which adapt favoured corpus 0."""

    def first_is_best(trainer, target, members, key):
        return np.linspace(1, 0, len(members)).tolist()

    def train(text):
        monkeypatch.setattr(probes, "agreements", first_is_best)
        run = Run(task_for, text, max_tokens=200)
        run.rest_of_epoch()
        monkeypatch.setattr(
            probes, "agreements", lambda *given: [np.nan] * len(given[2])
        )
        return run.saved()

    return train


def as_version_2(saved):
    saved = copy.deepcopy(saved)
    own = saved["state"]["fairseq_ext"]
    own["version"], steering = 2, own["steering"]
    for corpus in steering["corpora"].values():
        del corpus["key"]
    for mix in steering["adapt"].values():
        members = mix.pop("members").values()
        mix["start"] = [member["start"] for member in members]
        mix["weights"] = [member["weight"] for member in members]
        del mix["basis"]
    return saved


@pytest.mark.parametrize("stored", [copy.copy, as_version_2], ids=["3", "2"])
def test_swapped_corpora_keep_their_own_weights(task_for, learnt, caplog, stored):
    saved = learnt(recipe(ADAPT, "a=1 c=1"))
    before = weights(saved)
    assert before["a"] > 0.8
    run = Run(task_for, recipe(ADAPT, "c=1 a=1"), saved=stored(saved), max_tokens=200)
    assert weights(run.saved()) == before
    seeds = Counter(seed for seed, _ in origins(run.rest_of_epoch()))
    assert seeds[0] / seeds.total() == pytest.approx(before["a"], abs=0.01)
    assert f"keeps adapt's weight {before['a']:.3f}" in caplog.text


@pytest.mark.parametrize("stored", [copy.copy, as_version_2], ids=["3", "2"])
def test_a_new_corpus_inherits_no_weight(task_for, learnt, caplog, stored):
    saved = stored(learnt(recipe(ADAPT, "a=1 c=1")))
    run = Run(task_for, recipe(ADAPT, "b=1 c=3"), saved=saved, max_tokens=200)
    assert weights(run.saved()) == pytest.approx({"b": 0.25, "c": 0.75})
    assert "corpus 'b' is new; starts from the recipe's weight 0.250" in caplog.text
    assert "corpus 'a' is gone" in caplog.text


def test_only_a_reweighed_corpus_starts_again(task_for, learnt):
    saved = learnt(recipe(ADAPT, "a=1 b=1 c=1"))
    run = Run(task_for, recipe(ADAPT, "a=1 b=2 c=1"), saved=saved, max_tokens=200)
    before, now = weights(saved), weights(run.saved())
    assert now["b"] == 0.5
    assert now["a"] / now["c"] == pytest.approx(before["a"] / before["c"])
    assert sum(now.values()) == pytest.approx(1)


def test_weights_learnt_under_a_temperature_survive_new_data(task_for, learnt, folder):
    keys = f"{ADAPT}, temperature: 5"
    saved = learnt(recipe(keys, "a c"))
    before = weights(saved)
    write_pairs(folder / "c", 201, 2)
    assert weights(Run(task_for, recipe(keys, "a c"), saved=saved).saved()) == before
    now = weights(Run(task_for, recipe(keys, "a b c"), saved=saved).saved())
    assert now["b"] == pytest.approx(40**0.2 / (120**0.2 + 40**0.2 + 201**0.2))
    assert now["a"] / now["c"] == pytest.approx(before["a"] / before["c"])
    flat = recipe(f"{ADAPT}, temperature: 1", "a c")
    assert weights(Run(task_for, flat, saved=saved).saved())["a"] == 120 / 321


@pytest.mark.parametrize(
    "keys", ["temperature: 1", BY_UPDATES], ids=["plain", "steered"]
)
@pytest.mark.parametrize("edit", ["a row", "--max-tokens"])
def test_a_corpus_of_another_size_begins_its_pass_again_and_says_so(
    task_for, folder, caplog, keys, edit
):
    text = recipe(f"{keys}, epoch_size: 50", "c")
    run = Run(task_for, text, max_tokens=13 if edit == "--max-tokens" else 100)
    size, used = (
        len(run.iterators[0].dataset.corpora["c"]),
        origins(run.rest_of_epoch()),
    )
    saved = run.saved()
    if edit == "a row":
        write_pairs(folder / "c", 201, 2)
    now = 201 if edit == "a row" else 200
    run = Run(task_for, text, saved=saved)
    assert (
        f"corpus 'c' begins its pass again, as it has {now} rows and had {size}: "
        f"the last pass had {size - len(used)} rows left"
    ) in caplog.text
    rows = []
    while len(rows) < 150:
        rows += origins(run.update())
    assert len(set(rows)) == len(rows)


@pytest.mark.parametrize("by", ["rows", "tokens"])
def test_an_unsteered_mix_stays_fair_through_edits(task_for, caplog, by):
    uses, saved = Counter(), None
    for corpora in ("a=1 c=1", "c=5 a=1", "c=1 b=1 a=2", "a=1 b=3", "a=1 b=3"):
        text = recipe(f"weight_by: {by}, epoch_size: 70", corpora)
        run = Run(task_for, text, saved=saved)
        uses.update(origins(run.update()))
        run = Run(task_for, text, ranks=2, saved=run.saved())
        uses.update(origins(run.rest_of_epoch()))
        uses.update(origins(run.update() + run.rest_of_epoch()))  # An unbroken epoch.
        saved = run.saved()
        for seed, size in enumerate((120, 40, 200)):
            counts = [uses[seed, row] for row in range(size)]
            assert max(counts) - min(counts) <= 1
    assert uses.total() == 700
    assert caplog.text.count("corpus 'a' keeps its place") == 3


def test_an_unchanged_resume_says_nothing(task_for, learnt, caplog):
    text = recipe(ADAPT, "a=1 b=0 c=1")
    saved = learnt(text)
    with caplog.at_level(logging.WARNING):
        assert weights(Run(task_for, text, saved=saved, max_tokens=200).saved())
    assert "has changed" not in caplog.text


def test_a_restarted_epoch_says_what_each_corpus_keeps(task_for, caplog):
    run = Run(task_for, recipe("epoch_size: 70", "a=1 c=1"))
    run.rest_of_epoch()
    run.update()
    text = recipe("epoch_size: 70", "a=1 b=1")
    Run(task_for, text, flags="--restart-epoch", saved=run.saved())
    assert (
        "Starting epoch 2 again. The rows of the 1 batch since the epoch began will be "
        "trained on once more\n  corpus 'a' goes back to where the epoch began: 85 of "
        "120 rows of its pass are left\n  corpus 'b' is new\n  corpus 'c' is gone"
    ) in caplog.text


def test_a_restarted_steered_epoch_says_how_far_it_goes_back(task_for, caplog):
    keys = "schedule_by: updates, temperature: {0: 1, 5: 2}"
    run = Run(task_for, recipe(keys, "a c"), ranks=2)
    for updates, effect in (5, "keeps its place"), (3, "goes back to where the last"):
        for _ in range(updates):
            run.update()
        caplog.clear()
        Run(task_for, recipe(keys, "a b"), flags="--restart-epoch", saved=run.saved())
        assert f"corpus 'a' {effect}" in caplog.text
    assert "The rows of the 6 batches since the last round began" in caplog.text


def test_saying_that_a_table_has_a_header_is_no_change(task_for, folder):
    rows = "".join(f"w{n}\tw{n + 1}\n" for n in range(50))
    (folder / "t.tsv").write_text(f"de\ten\n{rows}")
    text = "train: {records: t.tsv, fields: {source: de, target: en}}"
    run = Run(task_for, text, max_tokens=20)
    run.update()
    text = text.replace("fields", "header: true, fields")
    assert Run(task_for, text, saved=run.saved(), max_tokens=20).steps[0].n == 1


def test_nor_is_it_where_the_header_was_assumed():
    """These are the checksums of one table, in release 0.3.0 and today."""
    before = {"the data of train": "#48ab92ccd3865049"}
    now = {"the data of train": "#85540caaec830e57", "`header` of train": "True"}
    other = now | {"the data of train": "#85540caaec830e58"}
    saved = {"version": 3, "settings": before}
    assert differences(upgraded(saved, 1, now)["settings"], now) == []
    assert differences(upgraded(saved, 1, other)["settings"], other)


def test_a_position_from_a_later_release_is_refused(task_for):
    text = recipe("epoch_size: 70", "a=1")
    saved = Run(task_for, text).saved()
    saved["state"]["fairseq_ext"]["version"] = 5
    with pytest.raises(ValueError, match="version 5, .* reads up to 4"):
        Run(task_for, text, saved=saved)


def test_an_edit_that_keeps_the_lengths_of_a_large_text_is_noticed(folder, task_for):
    lines = [f"w{n % 60} " * 12 + "\n" for n in range(174_000)]
    (folder / "big.de").write_text("".join(lines))
    (folder / "big.en").write_text("".join(lines))

    def start():
        return iterator(task_for("train: {text: big}", "-s de -t en"), max_tokens=9000)

    epochs = start()
    next(epochs.next_epoch_itr())
    state = epochs.state_dict()
    start().load_state_dict(state)
    lines[1001] = lines[1002]
    (folder / "big.en").write_text("".join(lines))
    edited = start()
    assert edited.dataset.checksum(1) == epochs.dataset.checksum(1)
    with pytest.raises(ValueError, match="(?s)the data of .*--restart-epoch"):
        edited.load_state_dict(state)


@pytest.mark.parametrize("words", ["猫 が 走 る", "a cat runs here"])
def test_an_earlier_epoch_stops_if_its_words_are_now_others(tmp_path, words):
    lines = "".join(f"{words} w{n}\n" for n in range(30))
    raw = RawFolder(tmp_path).write({"t.de": lines, "t.en": lines})

    def start():
        return iterator(
            raw.task("train: {text: t, map: [word_shuffle]}"), max_tokens=30
        )

    epochs = start()
    next(epochs.next_epoch_itr())
    state = epochs.state_dict()
    start().load_state_dict(state)
    state["fairseq_ext"]["version"] = 3
    if words.isascii():
        start().load_state_dict(state)
    else:
        with pytest.raises(ValueError, match="(?s)without spaces.*--restart-epoch"):
            start().load_state_dict(state)

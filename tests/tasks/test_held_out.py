"""A resume after the held-out rows have changed."""

import pytest

from support.commands import checkpoint, logged, train
from support.corpora import iterator, make_dictionary, set_up, write_recipe
from support.project import write_project

SHUFFLED = ("{start: 0.1, shuffle: true}", "{stop: 0.1, shuffle: true}")
HEAD, TAIL = ("{start: 0.1}", "{stop: 0.1}"), ("{stop: 0.9}", "{start: 0.9}")
FIRST, LAST = ("{start: 20}", "{stop: 20}"), ("{stop: -20}", "{start: -20}")


def write_part(folder, name, rows):
    for language in "de", "en":
        lines = "".join(f"w{n // 60} w{n % 60} w7\n" for n in rows)
        (folder / f"{name}.{language}").write_text(lines)
        make_dictionary().save(str(folder / f"dict.{language}.txt"))


def sliced(slices, valid="part*"):
    return (
        f"train: {{text: part*, slice: {slices[0]}}}\n"
        f"valid: {{text: {valid}, slice: {slices[1]}}}\n"
    )


class Trainer:
    """Only its identity matters here."""


def launch(folder, recipe, saved=None, flags=""):
    """Start as fairseq-train does. Return the checkpoint that it would save."""
    recipe = write_recipe(folder, recipe)
    task = set_up(
        f"{folder} --task ext_translation -s de -t en --recipe {recipe} {flags}"
    )
    task.load_dataset("valid")
    extra = dict(saved["extra_state"]) if saved else {"best": 1.5}
    task.ext_iterators.start_from({"extra_state": extra})
    task.ext_meet_trainer(Trainer())
    return {"extra_state": {**extra, "train_iterator": iterator(task).state_dict()}}


def held_out(folder, recipe):
    recipe = write_recipe(folder, recipe)
    task = set_up(f"{folder} --task ext_translation -s de -t en --recipe {recipe}")
    return {tuple(row["source"].tolist()) for row in task.load_dataset("valid")}


@pytest.mark.parametrize("slices", [SHUFFLED, HEAD, TAIL, FIRST, LAST], ids=str)
@pytest.mark.parametrize("new", ["part1", "part9"], ids=["first", "last"])
def test_a_slice_never_moves_onto_trained_rows(tmp_path, slices, new):
    recipe = sliced(slices)
    write_part(tmp_path, "part5", range(200))
    saved, before = launch(tmp_path, recipe), held_out(tmp_path, recipe)
    write_part(tmp_path, new, range(200, 300))
    now = held_out(tmp_path, recipe)
    leaked = [row for row in now - before if (row[0] - 4) * 60 + row[1] - 4 < 200]
    # Where new rows come first, nothing says which of a moved slice's rows are new.
    if leaked or (new == "part1" and now != before):
        count = f"{len(leaked)} of its {len(now)} rows" if new == "part9" else "some"
        message = f"line 2.* had 200 rows and now have 300, so {count}.*by: content"
        with pytest.raises(ValueError, match=message):
            launch(tmp_path, recipe, saved, "--restart-epoch")
        recipe += "allow: [leaks]"
    resumed = launch(tmp_path, recipe, saved)
    assert ("best" in resumed["extra_state"]) == (now == before)


def named(prefix):
    return f"{{source: {prefix}.de, target: {prefix}.en}}"


@pytest.mark.parametrize(
    ("trained", "held", "is_shared"),
    [
        ("part*", "part5", True),
        (named("part5"), "part5", True),
        (named("other"), named("part5"), False),
    ],
)
def test_shared_files_are_found_however_they_are_named(
    tmp_path, trained, held, is_shared
):
    recipe = sliced(HEAD, held).replace("part*", trained)
    write_part(tmp_path, "other", range(400, 600))
    write_part(tmp_path, "part5", range(200))
    saved = launch(tmp_path, recipe)
    write_part(tmp_path, "part5", range(300))
    if is_shared:
        with pytest.raises(ValueError, match="had 200 rows and now have 300"):
            launch(tmp_path, recipe, saved)
    else:
        assert launch(tmp_path, recipe, saved)


def test_scores_move_no_slice_and_hide_no_move(tmp_path):
    def score(rows, step):
        gains = "".join(f"{n * step % 7}\n" for n in range(rows))
        (tmp_path / "s.tsv").write_text(f"gain\n{gains}")

    best = "columns: s.tsv, where: {gain: {top: 0.5}}, slice"
    training, both = (sliced(HEAD).replace("slice", best, n) for n in (1, 2))
    write_part(tmp_path, "part5", range(200))
    saved = launch(tmp_path, sliced(HEAD))
    for step in 1, 3:
        score(200, step)
        assert launch(tmp_path, training, saved)["extra_state"]["best"] == 1.5
        assert "best" not in launch(tmp_path, both, saved)["extra_state"]
    write_part(tmp_path, "part9", range(200, 300))
    score(300, 1)
    with pytest.raises(ValueError, match="had 200 rows and now have 300"):
        launch(tmp_path, training, saved)


def test_new_rows_as_a_corpus_of_their_own_change_nothing(tmp_path):
    write_part(tmp_path, "part5", range(200))
    saved = launch(tmp_path, sliced(SHUFFLED))
    write_part(tmp_path, "more", range(200, 300))
    old, valid = (f"{{text: part*, slice: {keys}}}" for keys in SHUFFLED)
    recipe = f"train: {{corpora: {{old: {old}, new: {{text: more}}}}}}\nvalid: {valid}"
    assert launch(tmp_path, recipe, saved)["extra_state"]["best"] == 1.5


def test_a_new_run_from_the_model_is_not_compared(tmp_path):
    write_part(tmp_path, "part5", range(200))
    saved = launch(tmp_path, sliced(SHUFFLED))
    write_part(tmp_path, "part9", range(200, 300))
    assert launch(tmp_path, sliced(SHUFFLED), saved, "--finetune-from-model x.pt")


@pytest.mark.parametrize(
    "rows", [range(300, 360), [*range(300, 320), 7, *range(321, 350)]]
)
def test_other_validation_rows_forget_the_best_score(tmp_path, caplog, rows):
    recipe = sliced(SHUFFLED, valid="dev").replace("stop: 0.1", "stop: 1.0")
    write_part(tmp_path, "part5", range(200))
    write_part(tmp_path, "dev", range(300, 350))
    saved = launch(tmp_path, recipe)
    write_part(tmp_path, "dev", rows)
    assert "best" not in launch(tmp_path, recipe, saved)["extra_state"]
    assert "'valid' has changed, so the best score so far, 1.5, is forg" in caplog.text


@pytest.mark.slow
def test_fairseq_chooses_the_best_checkpoint_anew(tmp_path):
    recipe = "train: {text: train}\nvalid: {text: valid}"
    line = f"{write_project(tmp_path, recipe)} --max-tokens 200"
    train(f"{line} --max-epoch 1", tmp_path / "model")
    best = checkpoint(tmp_path / "model")["extra_state"]["best"]
    (tmp_path / "valid.en").write_text("here. girl dog A A runs sings\n" * 12)
    train(f"{line} --max-epoch 2", tmp_path / "model", ranks=2)
    log = (tmp_path / "model/log").read_text()
    assert "is forgotten" in log
    now = checkpoint(tmp_path / "model")["extra_state"]["best"]
    assert best < now == float(logged(log)[-1]["valid_loss"])

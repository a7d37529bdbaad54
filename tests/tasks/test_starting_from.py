"""Resuming and fine-tuning, after an edit that changes what the model's ids mean."""

import pytest

from fairseq_ext.cli import vocab
from fairseq_ext.compat.task_hooks import CARD_KEY
from fairseq_ext.tasks.checkpoint.trained_input import TrainedInput
from support.commands import ROBERTA, TRANSFORMER
from support.corpora import write_recipe
from support.handing_on import read_state, save_model, training_task
from support.tiny_tokenizers import sentences, write_sentencepiece

CLASSIFIER = "--task ext_sentence_prediction"
TRANSLATION = "--task ext_translation -s de -t en"
RESUME, TUNE = "--restore-file", "--finetune-from-model"


def start(folder, how, task=TRANSLATION, arch=TRANSFORMER):
    """Load vocab/model.pt as the trainer does; return the card of the next save."""
    task, _ = training_task(folder, f"{task} {how} {folder / 'vocab/model.pt'}", arch)
    task.ext_card.start_from(read_state(folder), trainer=None)
    task.ext_card.write(saved := {"task_state": {}}, {})
    return TrainedInput.of_card(saved["task_state"][CARD_KEY])


def write_classes(folder, names, is_listed=False):
    rows = "".join(f"row {n},{name}\n" for n, name in enumerate(names))
    (folder / "rows.csv").write_text(f"input0,label\n{rows}")
    listed = f", labels: [{', '.join(names)}]" * is_listed
    return write_recipe(folder, f"train: {{records: rows.csv{listed}}}")


@pytest.mark.parametrize(
    ("names", "is_listed", "refused"),
    [
        ("bad good so", False, []),
        ("awful good so", False, []),
        ("poor good so", False, [RESUME, TUNE]),
        ("poor good so", True, []),
        ("good bad so", True, [RESUME, TUNE]),
        ("poor fine so", False, [RESUME]),
        ("bad good so odd", False, [RESUME]),
    ],
)
def test_a_class_keeps_its_output(tmp_path, names, is_listed, refused):
    recipe = write_classes(tmp_path, ["bad", "good", "so"])
    vocab.main(f"{CLASSIFIER} --recipe {recipe} --dest {tmp_path / 'vocab'}".split())
    save_model(tmp_path, CLASSIFIER, ROBERTA)
    write_classes(tmp_path, names.split(), is_listed)
    for how in (RESUME, TUNE):
        if how in refused:
            with pytest.raises(ValueError, match=r"\['bad', 'good', 'so'\].*`labels`"):
                start(tmp_path, how, CLASSIFIER, ROBERTA)
        else:
            start(tmp_path, how, CLASSIFIER, ROBERTA)


RECIPE = """
tokenizer: a.model
language_tags: [source, target]
train: {corpora: {de: {text: text}, fr: {text: text, pair: fr-en, tokenizer: b.model}}}
"""


@pytest.fixture
def project(tmp_path):
    write_sentencepiece(tmp_path / "a.model")
    write_sentencepiece(tmp_path / "b.model", vocab_size=50)
    for language in ("de", "fr", "en"):
        (tmp_path / f"text.{language}").write_text("\n".join(sentences(9)), "utf-8")
    recipe = write_recipe(tmp_path, RECIPE)
    vocab.main(f"--recipe {recipe} --dest {tmp_path / 'vocab'} -s de -t en".split())
    save_model(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a.model", "b.model", "another tokenizer"),
        ("language_tags: [source, target]", "", r"this run has \[\]"),
    ],
)
def test_other_input_stops_a_resume_but_not_fine_tuning(project, old, new, message):
    write_recipe(project, RECIPE.replace(old, new))
    with pytest.raises(ValueError, match=f"{message}.*--finetune-from-model"):
        start(project, RESUME)
    start(project, TUNE)


def test_a_tokenizer_may_be_moved_and_spelt_otherwise(project):
    (project / "a.model").rename(project / "moved")
    write_recipe(project, RECIPE.replace("a.model", "{sentencepiece: moved}"))
    start(project, RESUME)


def test_a_language_that_fine_tuning_leaves_out_keeps_its_tokenizer(project):
    before = TrainedInput.of_card(read_state(project)["task_state"][CARD_KEY])
    write_recipe(project, "train: {text: text}")
    after = start(project, TUNE)
    [german], [french] = (after.ways((s, "en"), "source") for s in ("de", "fr"))
    assert german.spec.is_space
    assert french.spec == before.ways(("fr", "en"), "source")[0].spec

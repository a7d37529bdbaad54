"""A checkpoint holds no code, and runs none unless the user allows it."""

import fractions
import sys
import zlib

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.models.transformer import TransformerModel

from fairseq_ext.cli import unpack, vocab
from fairseq_ext.compat.task_hooks import CARD_KEY
from fairseq_ext.tasks.checkpoint.trust import TRUST_SWITCH
from support.corpora import write_recipe
from support.handing_on import (
    interactive,
    read_state,
    save_model,
    symbols,
    training_task,
)

MODULE = 'PASSWORD = "open sesame"\ndef tidy(line): return line.lower()\n'
NODE = '{text: text, preprocess: "private:tidy"}'
LINE, TOKENS = "Ein Hund", "ein hund </s>"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Has vocab/model.pt. Its module is in both folders, and is not imported."""
    monkeypatch.delenv(TRUST_SWITCH, raising=False)
    (tmp_path / "private.py").write_text(MODULE)
    for language in ("de", "en"):
        (tmp_path / f"text.{language}").write_text(f"{LINE}\n")
    recipe = write_recipe(tmp_path, f"train: {NODE}\nvalid: {NODE}")
    vocab.main(f"--recipe {recipe} --dest {tmp_path / 'vocab'} -s de -t en".split())
    save_model(tmp_path)
    (tmp_path / "vocab/private.py").write_text(MODULE)
    del sys.modules["private"]
    yield tmp_path
    sys.modules.pop("private", None)


def encoded(project, **options):
    hub = TransformerModel.from_pretrained(str(project / "vocab"), **options)
    return symbols(hub.task, hub.encode(LINE))


def rewrite_function(project, **values):
    """Give the checkpoint a card of version 1, with this function."""
    state = read_state(project)
    function = {"$function": "private:tidy", "folder": "/gone", "files": {}, **values}
    text = {"tokenizer": None, "preprocess": [function]}
    state["task_state"][CARD_KEY].update(version=1, text=text)
    torch.save(state, project / "vocab/model.pt")


def test_a_module_runs_only_under_the_switch(project, monkeypatch):
    with pytest.raises(ImportError, match=f"runs no code .* {TRUST_SWITCH}=1"):
        encoded(project)
    assert "private" not in sys.modules
    monkeypatch.setenv(TRUST_SWITCH, "1")
    assert encoded(project) == TOKENS


def test_a_recipe_that_the_user_gives_needs_no_switch(project):
    assert interactive(project, f"--recipe {project / 'mix.yaml'}")(LINE) == TOKENS
    assert encoded(project, recipe=str(project / "mix.yaml")) == TOKENS


def test_an_installed_function_is_not_called_either(project):
    rewrite_function(project, **{"$function": "string:capwords"})
    for options in {}, {"recipe": str(project / "mix.yaml")}:
        with pytest.raises(ImportError, match="string:capwords, and a checkpoint"):
            encoded(project, **options)


def test_validation_runs_no_code_of_a_recipe_that_only_the_checkpoint_names(project):
    def validation_rows(**overrides):  # As fairseq-validate loads them.
        *_, task = checkpoint_utils.load_model_ensemble_and_task(
            [str(project / "vocab/model.pt")], {"task": "ext_translation", **overrides}
        )
        return symbols(task, task.load_dataset("valid")[0]["source"])

    with pytest.raises(ValueError, match="would run private:tidy"):
        validation_rows()
    assert "private" not in sys.modules
    assert validation_rows(recipe=str(project / "mix.yaml")) == TOKENS


def test_a_module_that_has_changed_is_refused(project, monkeypatch):
    (project / "vocab/private.py").write_text(MODULE.replace("open sesame", ""))
    monkeypatch.setenv(TRUST_SWITCH, "1")
    with pytest.raises(ImportError, match="private.py has changed since training"):
        encoded(project)
    monkeypatch.setenv(TRUST_SWITCH, "edited")
    assert encoded(project) == TOKENS


def functions_of(card):
    return [step for own in card["text"]["settings"] for step in own["preprocess"]]


def test_a_checkpoint_holds_only_a_functions_name_and_hash(project):
    [function] = functions_of(read_state(project)["task_state"][CARD_KEY])
    assert function.keys() == {"$function", "folder", "hash"}
    assert b"sesame" not in (project / "vocab/model.pt").read_bytes()


def test_an_earlier_checkpoints_copy_runs_if_trusted_and_is_not_passed_on(
    project, monkeypatch
):
    [function] = functions_of(read_state(project)["task_state"][CARD_KEY])
    rewrite_function(project, files={"private.py": zlib.compress(MODULE.encode())})
    (project / "vocab/private.py").unlink()
    write_recipe(project, "train: {binarized: elsewhere}")
    task, _ = training_task(project)
    task.ext_card.start_from(read_state(project), trainer=None)
    task.ext_card.write(saved := {"task_state": {}}, {})
    assert functions_of(saved["task_state"][CARD_KEY]) == [
        {**function, "folder": "/gone"}
    ]
    with pytest.raises(ImportError, match="runs no code"):
        encoded(project)
    monkeypatch.setenv(TRUST_SWITCH, "1")
    assert encoded(project) == TOKENS


def test_objects_are_refused_even_where_fairseq_switches_the_check_off(tmp_path):
    torch.save({"model": fractions.Fraction(1, 3)}, path := tmp_path / "model.pt")
    with pytest.raises(ValueError, match="holds a fractions.Fraction"):
        unpack.main([str(path), "--dest", str(tmp_path)])
    with pytest.raises(Exception, match="Weights only load failed"):
        checkpoint_utils.torch.load(path, weights_only=False)  # As main calls it.


def test_unpack_names_a_checkpoint_that_is_cut_anywhere(project):
    whole, path = (project / "vocab/model.pt").read_bytes(), project / "cut.pt"
    for size in (1, 30, 5000, 20000, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="cut.pt is .* cut short"):
            unpack.main([str(path), "--dest", str(project / "out")])

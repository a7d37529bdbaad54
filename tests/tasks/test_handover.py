"""A trained model, used away from its recipe, or with other dictionaries."""

import logging
import os
import shutil
import sys
from pathlib import Path

import fairseq
import pytest
import sacrebleu
import sentencepiece
import torch
from fairseq.models.roberta import RobertaModel
from fairseq.models.transformer import TransformerModel
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.cli import vocab
from fairseq_ext.tasks.checkpoint import stored_text
from fairseq_ext.tasks.checkpoint.vocabularies import check_meanings
from fairseq_ext.tokenizers import SentencePieceTokenizer
from support.commands import (
    OPTIMIZER,
    PLUGIN,
    ROBERTA,
    TRANSFORMER,
    checkpoint,
    logged,
    run,
    train,
    updates,
)
from support.corpora import make_dictionary, set_up, write_recipe
from support.project import MEANING, NOUNS, RAW, VERBS, decoded, python, write_project
from support.speech import WAV2VEC, write_speech

pytestmark = pytest.mark.slow

RECIPE = """
tokenizer: vocab/spm.model
language_tags: [source, target]
train: {text: train}
valid: {text: valid}
"""
OURS = f"--user-dir {PLUGIN} --task ext_translation"
BLEU = """--eval-bleu --eval-bleu-args '{"beam": 1, "max_len_b": 30}'"""


def hand_on(project, model, folder):
    """Copy a checkpoint and the dictionaries, and nothing else."""
    folder.mkdir()
    shutil.copy(model, folder / "model.pt")
    for path in project.glob("vocab/dict*"):
        shutil.copy(path, folder)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model that has learnt its corpus; the folder it was made in is gone."""
    root = tmp_path_factory.mktemp("handover")
    flags = write_project(root / "old", RECIPE, "--sentencepiece 40")
    flags += f" --max-tokens 600 --dropout 0 --max-update 120 {BLEU}"
    train(f"{flags} --validate-interval 99 --save-interval-updates 60", root / "saved")
    (root / "old").rename(root / "project")
    hand_on(root / "project", root / "saved/checkpoint_last.pt", root / "moved")
    return root


@pytest.mark.parametrize("flags", ["", "--post-process sentencepiece"])
def test_a_moved_model_takes_raw_text_or_pieces_and_gives_text(
    trained, tmp_path, flags
):
    pieces = SentencePieceTokenizer(trained / "project/vocab/spm.model").split([RAW])
    (tmp_path / "input").write_text(f"{RAW}\n{' '.join(pieces[0])}\n")
    output = run(
        f"fairseq-interactive {trained / 'moved'} --path {trained / 'moved/model.pt'} "
        f"{OURS} --input {tmp_path / 'input'} {flags}"
    )
    assert decoded(output) == [MEANING] * 2
    assert "is gone" not in output and "<unk>" not in output


@pytest.mark.parametrize("source", ["data folder", "recipe", "the old recipe"])
def test_bleu_is_of_text_in_validation_and_generation(trained, tmp_path, source):
    folder = Path(shutil.copytree(trained / "moved", tmp_path / "model"))
    for language in ("de", "en"):
        shutil.copy(trained / f"project/valid.{language}", folder)
    flags = {
        "data folder": "",
        "recipe": f"--recipe {write_recipe(folder, 'valid: {text: valid}', 'a.yaml')}",
        "the old recipe": f"--recipe {write_recipe(folder, RECIPE)}",
    }[source]
    line = f"fairseq-generate {folder} --path {folder / 'model.pt'} {OURS} {flags}"
    line += " --gen-subset valid --beam 1"
    references = (folder / "valid.en").read_text().splitlines()
    for scoring, words in ("sacrebleu", "13a"), ("bleu", "none"):
        output = run(f"{line} --scoring {scoring}")
        assert decoded(output)[0] == references[0].replace(" again", "")
        bleu = sacrebleu.corpus_bleu(
            decoded(output), [references], tokenize=words, smooth_method="none"
        ).score
        assert f"= {bleu:.2f}" in output.partition("Generate valid")[2]
        if scoring == "sacrebleu":
            [*_, stats] = logged((trained / "saved/log").read_text())
            assert 0 < float(stats["valid_bleu"]) == round(bleu, 2) < 100


def test_from_pretrained_translates_raw_text(trained):
    assert (
        TransformerModel.from_pretrained(str(trained / "moved")).translate(RAW)
        == MEANING
    )


HUB = """
import sys
{before}
from fairseq.models.transformer import TransformerModel
hub = TransformerModel.from_pretrained(sys.argv[1])
print(type(hub.task).__name__, {call})
"""


def test_from_pretrained_needs_no_import_of_the_plugin(trained):
    code = HUB.format(before="", call="hub.translate(sys.argv[2])")
    assert MEANING in python(code, trained / "moved", RAW)


def test_without_the_plugin_the_stock_task_serves(trained):
    [pieces] = SentencePieceTokenizer(trained / "project/vocab/spm.model").split([RAW])
    code = HUB.format(
        before="sys.modules['fairseq_ext'] = None",
        call="hub.translate(sys.argv[2]).replace(' ', '').replace('▁', ' ').strip()",
    )
    output = python(code, trained / "moved", " ".join(["__de__", "__en__", *pieces]))
    assert f"TranslationTask {MEANING}" in output
    assert "trained with a tokenizer or language tags" in output


def test_nothing_of_ours_is_needed_to_read_a_checkpoint(trained):
    state = torch.load(trained / "moved/model.pt", weights_only=False)
    assert state["cfg"]["task"]["_name"] == "translation"
    assert "recipe" not in state["cfg"]["task"]
    names = torch.serialization.get_unsafe_globals_in_checkpoint(
        trained / "moved/model.pt"
    )
    assert not [name for name in names if "fairseq_ext" in name]


AVERAGE = """
import sys, torch
import fairseq.file_io
first, second = map(torch.load, sys.argv[2:4])
first["model"] = {k: (v + second["model"][k]) / 2 for k, v in first["model"].items()}
torch.save(first, sys.argv[5])
"""


def test_an_averaged_checkpoint_decodes(trained, tmp_path):
    # Only a clone has the script. This stand-in reads the files as it does.
    script = Path(fairseq.__file__).parents[1] / "scripts/average_checkpoints.py"
    code = script.read_text() if script.exists() else AVERAGE
    inputs = (
        sorted(trained.glob("saved/checkpoint_*_*.pt"))[-1],
        trained / "moved/model.pt",
    )
    python(code, "--inputs", *inputs, "--output", tmp_path / "mean.pt")
    folder = hand_on(trained / "project", tmp_path / "mean.pt", tmp_path / "model")
    assert TransformerModel.from_pretrained(str(folder)).translate(RAW) == MEANING


def test_a_checkpoint_with_only_task_state_1_finds_its_moved_tokenizer(
    trained, tmp_path, caplog
):
    state = torch.load(trained / "moved/model.pt", weights_only=False)
    state["cfg"]["task"].update(state["task_state"].pop("fairseq_ext_model")["task"])
    state["cfg"]["task"]["batch_order"] = "compact"
    assert state["task_state"]["fairseq_ext"]["version"] == 1
    torch.save(state, tmp_path / "old.pt")
    folder = hand_on(trained / "project", tmp_path / "old.pt", tmp_path / "model")
    with caplog.at_level(logging.WARNING):
        hub = TransformerModel.from_pretrained(str(folder))
    assert "spm.model is gone" in caplog.text
    with pytest.raises(ValueError, match="has not been through its tokenizer"):
        hub.translate(RAW)
    shutil.copy(trained / "project/vocab/spm.model", folder)
    code = HUB.format(before="", call="hub.translate(sys.argv[2])")
    assert MEANING in python(code, folder, RAW)


def test_a_python_tokenizer_and_preprocessing_cut_as_in_training(tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "cutting.py").write_text(
        "def letters(line): return list(line)\ndef lower(line): return line.lower()\n"
    )
    recipe = (
        "tokenizer: {python: 'cutting:letters'}\n"
        "train: {text: train, preprocess: 'cutting:lower'}\nvalid: {text: valid}"
    )
    flags = write_project(project, recipe)
    del sys.modules["cutting"]
    train(f"{flags} --max-tokens 600 --max-update 1", tmp_path / "saved")
    folder = hand_on(project, tmp_path / "saved/checkpoint_last.pt", tmp_path / "model")
    (tmp_path / "input").write_text("Ein Hund\n")
    line = (
        f"fairseq-interactive {folder} --path {folder / 'model.pt'} {OURS} "
        f"--input {tmp_path / 'input'} --beam 1 --max-len-b 2"
    )
    source = "S-0\te i n   h u n d\n"  # The space is a token too.
    trusted = {"FAIRSEQ_EXT_TRUST_CHECKPOINT": "1"}
    (project / "cutting.py").rename(folder / "cutting.py")
    shutil.rmtree(project)
    assert "TRUST_CHECKPOINT=1" in run(line, fails=True)
    assert source in run(line, env=trusted)


def test_any_setting_of_files_and_folders_is_stored_by_content(tmp_path):
    (tmp_path / "kit").mkdir()
    for name in ("codes", "kit/encoder.json", "kit/weights"):
        (tmp_path / name).write_text(name)
    setting = {
        "source": {"bpe": tmp_path / "codes", "moses": True},
        "target": {"kit": tmp_path / "kit"},
    }
    stored = stored_text.pack(setting, [tmp_path / "kit/encoder.json"])
    torch.save(stored, tmp_path / "stored")
    shutil.rmtree(tmp_path / "kit")
    (tmp_path / "codes").write_text("other")
    found = stored_text.unpack(torch.load(tmp_path / "stored", weights_only=True), str)
    assert (found["source"]["bpe"].read_text(), found["source"]["moses"]) == (
        "codes",
        True,
    )
    assert {"encoder.json", "weights"} & set(os.listdir(found["target"]["kit"])) == {
        "encoder.json"
    }
    before, unpacked, edited = (
        stored_text.by_content(source)
        for source in (
            stored,
            stored_text.pack(found),
            stored_text.pack({"source": setting["source"]}),
        )
    )
    assert before["source"] == unpacked["source"] != edited["source"]


def test_joining_pieces_restores_bytes_and_keeps_unknowns(trained, tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        input=trained / "project/train.de",
        model_prefix=tmp_path / "bytes",
        vocab_size=290,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    tokenizer = SentencePieceTokenizer(tmp_path / "bytes.model")
    for text in ("Ein Hund 犬 läuft.", ""):
        assert tokenizer.join(tokenizer.split([text])[0]) == text
    assert tokenizer.join(["▁Ein", "▁", "<unk>", "▁singt"]) == "Ein <unk> singt"


def test_a_classifier_encodes_raw_text_in_the_hub(tmp_path):
    rows = "".join(f"Ein {noun} {verb},{verb}\n" for noun in NOUNS for verb in VERBS)
    (tmp_path / "rows.csv").write_text(f"input0,label\n{rows}")
    recipe = (
        "allow: [leaks]\ntokenizer: spm.model\n"
        "train: {records: rows.csv}\nvalid: {records: rows.csv}"
    )
    task = f"--task ext_sentence_prediction --recipe {write_recipe(tmp_path, recipe)}"
    vocab.main(f"{task} --dest {tmp_path / 'vocab'} --sentencepiece 29".split())
    flags = f"{tmp_path / 'vocab'} {task} {ROBERTA} --init-token 0 --batch-size 2"
    train(f"{flags} --max-update 3", tmp_path / "vocab", ranks=2)
    expected = set_up(flags).load_dataset("train")[0]["source"]
    (tmp_path / "spm.model").unlink()
    hub = RobertaModel.from_pretrained(str(tmp_path / "vocab"), "checkpoint_last.pt")
    assert hub.encode("Ein Hund läuft").tolist() == expected.tolist()


@pytest.mark.parametrize("plugin", ["", f"--user-dir {PLUGIN}"], ids=["stock", "ours"])
def test_w2v_path_takes_our_checkpoint_and_leaves_no_trace_of_us(tmp_path, plugin):
    data = tmp_path / "data"
    write_speech(data, "audio_pretraining", 8)
    recipe = write_recipe(tmp_path, "train: {task: data}")
    pretrain = f"{data} --task ext_audio_pretraining --recipe {recipe} {WAV2VEC}"
    train(f"{pretrain} --max-update 1", tmp_path / "first")
    recipe.unlink()
    (data / "dict.ltr.txt").write_text("a 1\n| 1\n")
    for split, rows in ("train", 8), ("valid", 4):
        (data / f"{split}.ltr").write_text("a |\n" * rows)
    run(
        f"fairseq-train {data} {plugin} --task audio_finetuning --labels ltr "
        "--criterion ctc --arch wav2vec_ctc "
        f"--w2v-path {tmp_path / 'first/checkpoint_last.pt'} "
        f"--batch-size 8 {OPTIMIZER} --max-update 1 --disable-validation "
        f"--num-workers 0 --save-dir {tmp_path / 'second'}"
    )
    earlier = checkpoint(tmp_path / "second")["cfg"].model.w2v_args.task
    assert earlier._name == "audio_pretraining" and "recipe" not in earlier


@pytest.fixture
def again(trained, tmp_path):
    """Edits copies of the dictionaries, and returns the flags to train with them."""

    def prepare(edit, recipe=RECIPE):
        project = Path(shutil.copytree(trained / "project", tmp_path / "project"))
        for path in project.glob("vocab/dict*"):
            path.write_text("\n".join(edit(path.read_text().splitlines())) + "\n")
        return (
            f"{project / 'vocab'} --task ext_translation -s de -t en {TRANSFORMER} "
            f"--recipe {write_recipe(project, recipe)} --max-tokens 600 --dropout 0"
        )

    return prepare


@pytest.mark.parametrize("how", ["--finetune-from-model", "--restore-file"])
def test_training_on_with_reversed_dictionaries_is_an_error(
    trained, tmp_path, again, how
):
    lines = (trained / "moved/dict.de.txt").read_text().splitlines()
    flags = f"{again(reversed)} {how} {trained / 'moved/model.pt'} --max-update 1"
    assert not train(flags, tmp_path / "new", fails=True)
    first, last = (line.split()[0] for line in (lines[0], lines[-1]))
    assert (
        f"dict.de.txt, line 1: the checkpoint was trained with '{first}' here (id 4), "
        f"but this dictionary has '{last}'"
    ) in (tmp_path / "new/log").read_text()


def test_decoding_with_another_dictionary_is_an_error(trained, tmp_path, again):
    again(lambda lines: [*lines[:2], lines[3], lines[2], *lines[4:]])
    with pytest.raises(ValueError, match="dict.de.txt, line 3"):
        TransformerModel.from_pretrained(
            str(trained / "moved"), data_name_or_path=str(tmp_path / "project/vocab")
        )


def test_fine_tuning_with_other_tags_is_a_warning(trained, tmp_path, again):
    flags = again(list, RECIPE.replace("[source, target]", "[target]"))
    start = f"--finetune-from-model {trained / 'moved/model.pt'}"
    assert train(f"{flags} {start} --max-update 1", tmp_path / "new")
    log = (tmp_path / "new/log").read_text()
    assert "tags ['source', 'target'], but this run has ['target']" in log
    assert "another tokenizer" not in log


@pytest.mark.parametrize(
    ("how", "ranks"),
    [
        ("--max-update 1 --finetune-from-model", 1),
        ("--max-update 121 --restart-epoch --restore-file", 2),
    ],
)
def test_symbols_may_be_added_at_the_end_or_in_a_spare_slot(
    trained, tmp_path, again, how, ranks
):
    def edit(lines):
        return [*(s.replace("madeupword0000", "<new>") for s in lines), "x1 1", "x2 1"]

    flags = f"{again(edit)} {how} {trained / 'moved/model.pt'} --lr 1e-6"
    train(flags, tmp_path / "new", ranks=ranks)
    assert updates(tmp_path / "new") == int(how.split()[1])
    for name in ("encoder.embed_tokens.weight", "decoder.output_projection.weight"):
        old, new = (
            checkpoint(f)["model"][name] for f in (trained / "saved", tmp_path / "new")
        )
        assert len(new) == len(old) + 2
        assert torch.allclose(new[:-2], old, atol=0.02)


@given(st.integers(0, 59), st.integers(0, 59), st.booleans())
def test_any_exchange_of_two_symbols_is_found(first, second, has_mask):
    dictionary = make_dictionary(tags=("more", "<mask>"))
    trained = make_dictionary(tags=["<mask>"] * has_mask).symbols
    symbols = dictionary.symbols
    symbols[4 + first], symbols[4 + second] = symbols[4 + second], symbols[4 + first]
    if first == second:
        return check_meanings(trained, dictionary, "d")
    with pytest.raises(ValueError, match=f"d, line {min(first, second) + 1}:"):
        check_meanings(trained, dictionary, "d")

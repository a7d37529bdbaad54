"""What `adopt` makes of checkpoints of other kinds, and of wrong inputs."""

import hashlib
import multiprocessing
import os
import resource
import shlex
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from fairseq import options
from fairseq.data import Dictionary
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2Model
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.adopt.embeddings import Vocabulary, rewrite_rows
from fairseq_ext.adopt.symbols import listed_languages
from support.commands import ROBERTA, checkpoint, train
from support.corpora import batches, make_dictionary, set_up, write_recipe, write_rows
from support.stand_ins import MODEL, stock_task

M2M = f"{stock_task('m2m', 'de-en')} --arch transformer {MODEL}"
MBART = f"{stock_task('mbart', 'de-en')} --arch mbart_base {MODEL}"
TEXT = "train: {text: HERE/train}"
TAGGED = f"language_tags: m2m\n{TEXT}"
EMBEDDING = "encoder.embed_tokens.weight"


@pytest.fixture
def download(tmp_path):
    """Saves a stock task's untrained model as releases of before hydra are saved."""
    folder = tmp_path / "download"
    folder.mkdir()

    def save(flags, words=60, dtype=torch.float32, **settings):
        for name in ("", ".de", ".en"):
            make_dictionary(words, tags=()).save(str(folder / f"dict{name}.txt"))
        for language in ("de", "en", "nl"):
            (folder / f"train.{language}").write_text("w1 w2\nw3\n")
        line = f"{folder} {flags}"
        args = options.parse_args_and_arch(
            options.get_training_parser(), shlex.split(line)
        )
        weights = set_up(line).build_model(args).to(dtype).state_dict()
        vars(args).update(settings)
        torch.save({"args": args, "model": weights}, folder / "checkpoint.pt")
        return folder

    return save


def weights(path):
    return torch.load(path)["model"]


def contents(folder):
    return {p.name: hashlib.sha256(p.read_bytes()).digest() for p in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_new_rows_start_sensibly_and_nothing_else_changes(
    download, adopt, tmp_path, dtype
):
    folder = download(M2M, dtype=dtype)
    before = contents(folder)
    recipe = """
language_tags: m2m
train:
  corpora:
    a: {text: HERE/train, pair: nl-en, map: [prepend: <BT>]}
    b: {text: HERE/train, pair: gsw-en}
"""
    adopt(folder, recipe, "--like gsw=de")
    assert contents(folder) == before
    old, new = weights(folder / "checkpoint.pt"), weights(tmp_path / "start/model.pt")
    assert all(torch.equal(new[name][: len(old[name])], old[name]) for name in old)
    dictionary = Dictionary.load(str(tmp_path / "start/dict.nl.txt"))
    assert dictionary.symbols[64:] == [
        *("__de__", "__en__", "__fr__", "__nl__", "__gsw__", "<BT>")
    ]
    rows = old[EMBEDDING].float()
    expected = torch.stack([rows[64:].mean(0), rows[64], rows.mean(0)])
    for name in (EMBEDDING, "decoder.output_projection.weight"):
        assert new[name].dtype == dtype
        assert new[name].data_ptr() == new[EMBEDDING].data_ptr()
        assert torch.allclose(new[name][67:].float(), expected, atol=1e-3)


@given(st.lists(st.booleans(), min_size=66, max_size=66))
def test_each_kept_symbol_keeps_its_row(tmp_path_factory, is_used):
    vocabulary = Vocabulary(make_dictionary(tags=()), np.arange(64))
    vocabulary.add("x", np.array([10, 20]))
    vocabulary.add("y", np.array([7]))
    values = dict(zip(vocabulary.dictionary.symbols, [*range(64), 15, 7], strict=True))
    vocabulary.keep(np.array(is_used))
    tensors = {"bias": torch.arange(64.0)}
    rewrite_rows(tensors, ["bias"], vocabulary, tmp_path_factory.getbasetemp())
    kept = [symbol for n, symbol in enumerate(values) if n < 4 or is_used[n]]
    assert vocabulary.dictionary.symbols == kept
    assert tensors["bias"].tolist() == [values[symbol] for symbol in kept]


@pytest.mark.parametrize(
    "text", ["de,en,fr\n", "de\nen\nfr", "\ufeffde\r\nen\r\n\r\nfr\r\n", "de, en, fr,"]
)
def test_a_list_of_languages_is_read_as_it_was_saved(tmp_path, text):
    (tmp_path / "langs").write_bytes(text.encode())
    assert listed_languages(str(tmp_path / "langs")) == ["de", "en", "fr"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "recipe", "flags", "message"),
    [
        (M2M, TAGGED, "", "The other 3 are probably language tags"),
        (M2M, TAGGED, "--langs de,en,fr,nl", "a new language goes only in the recipe"),
        (MBART, TEXT, "--langs de,en,nl,fr", "a new language goes only in the recipe"),
        (M2M, TAGGED, "--langs de,en,de", "names de twice"),
        (M2M, TAGGED, "--langs de,en,fr --like nl=de", "recipe has no language"),
        (M2M, TAGGED, "--langs de,en,fr -t nl --like nl=d", "Did you mean de"),
        (M2M, TAGGED, "--langs de,en,fr --arch mbart_base", "do not fit --arch mb"),
        (M2M, "train: {binarized: HERE}", "--trim", "Add `remap: true`"),
        (M2M, TAGGED, "--langs de,en,fr --task translation", "must take recipes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_wrong_input_is_explained_and_leaves_nothing(
    download, adopt, tmp_path, model, recipe, flags, message
):
    folder = download(model, langs=None, lang_dict="/far/away/langs.txt")
    with pytest.raises(ValueError, match=message):
        adopt(folder, recipe, f"-s de -t en {flags}")
    assert not list(tmp_path.glob("start/*"))


@pytest.mark.slow
def test_a_file_that_is_no_checkpoint_of_fairseqs_is_named(download, adopt):
    path = download(M2M) / "checkpoint.pt"
    whole = path.read_bytes()
    torch.save(weights(path), path)
    with pytest.raises(ValueError, match="converted for another library"):
        adopt(path.parent, TAGGED)
    for content in (whole[: len(whole) // 2], b"", b"<html>Not found</html>"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a checkpoint, or is cut short"):
            adopt(path.parent, TAGGED)


@pytest.mark.slow
def test_an_input_or_an_earlier_result_is_not_overwritten(download, adopt, tmp_path):
    folder = download(M2M)
    before = contents(folder)
    flags = f"-s de -t en --dict {folder / 'dict.de.txt'} --dest {folder} --force"
    with pytest.raises(FileExistsError, match="dict.de.txt is an input"):
        adopt(folder, TAGGED, flags)
    assert contents(folder) == before
    adopt(folder, TAGGED)
    with pytest.raises(FileExistsError, match="pass --force"):
        adopt(folder, TAGGED)
    adopt(folder, TAGGED, "-s de -t nl --force")
    assert (tmp_path / "start/dict.fr.txt").read_text().endswith("__nl__ 0\n")


@pytest.mark.slow
def test_a_forks_model_goes_on_from_binarized_data_on_two_ranks(
    download, adopt, tmp_path
):
    flags = f"{M2M} --encoder-layers 2 --encoder-layerdrop 0.5 --activation-fn gelu"
    folder = download(flags, arch="transformer_24_24", task="not_in_this_fairseq")
    for language in ("de", "en"):
        write_rows(folder / f"train.de-en.{language}", [torch.tensor([5, 6, 2])] * 16)
    flags, _ = adopt(folder, "language_tags: m2m\ntrain: {binarized: HERE}")
    flags += " --batch-size 2 --max-update 4 --disable-validation"
    batches = train(flags, tmp_path / "tuned", ranks=2)
    assert batches[-1]["rows"][0]["target"] == [65, 5, 6, 2]
    assert checkpoint(tmp_path / "tuned")["cfg"].model.activation_fn == "gelu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("train: {text: HERE/train.en}", ""),
        ("train: {records: HERE/rows.csv}", "--task ext_sentence_prediction --trim"),
    ],
)
def test_roberta_goes_on_as_a_masked_lm_or_a_classifier(
    download, adopt, tmp_path, recipe, flags
):
    folder = download(f"--task masked_lm --criterion masked_lm {ROBERTA}")
    (folder / "rows.csv").write_text("input0,label\nw1 w2,yes\nw3,no\n")
    training, said = adopt(folder, recipe, flags)
    assert "65 rows: 64 symbols" in said and "warning" not in said
    train(f"{training} --lr 0 --max-update 1 --disable-validation", tmp_path / "tuned")
    old, new = (
        weights(folder / "checkpoint.pt"),
        checkpoint(tmp_path / "tuned")["model"],
    )
    kept = [0, 1, 2, 3, 5, 6, 7, 64] if flags else slice(None)
    for name in (name for name in old if name.endswith((".weight", ".bias"))):
        tensor = old[name]
        assert torch.equal(new[name], tensor[kept] if len(tensor) == 65 else tensor)


PEAK = """
import re, sys
from fairseq_ext.cli import adopt
import torch._dynamo
def size(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = size("VmRSS")
adopt.main(sys.argv[1:])
print((size("VmHWM") - before) * 1024)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_stays_below_twice_a_checkpoint_that_is_all_embedding(
    download, tmp_path
):
    wide = "--encoder-embed-dim 1024 --decoder-embed-dim 1024"
    folder = download(f"{M2M} {wide}", words=40_000)
    recipe = write_recipe(folder, TAGGED.replace("HERE/", ""))
    line = f"{folder}/checkpoint.pt --dict {folder}/dict.txt --recipe {recipe}"
    line += f" --dest {tmp_path / 'start'} -s de -t nl"
    output = subprocess.check_output([sys.executable, "-c", PEAK, *line.split()])
    assert b"__nl__ is new" in output
    assert int(output.split()[-1]) < 2 * (folder / "checkpoint.pt").stat().st_size
    for path in list(tmp_path.glob("*/*.pt")):
        path.unlink()


@pytest.mark.slow
def test_another_librarys_file_or_a_speech_model_is_named(download, adopt, tmp_path):
    path = download(M2M) / "checkpoint.pt"
    header = b'{"__metadata__": {"format": "pt"}}'
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(ValueError, match="safetensors.*fairseq's own checkpoint"):
        adopt(path.parent, TAGGED)
    config = Wav2Vec2Config(
        conv_feature_layers="[(8, 10, 5)]", encoder_layers=1, encoder_embed_dim=48
    )
    settings = {"task": {"_name": "audio_pretraining"}, "model": {"_name": "wav2vec2"}}
    torch.save({"cfg": settings, "model": Wav2Vec2Model(config).state_dict()}, path)
    with pytest.raises(ValueError, match="is a speech model.*docs/speech.md"):
        adopt(path.parent, TAGGED, "")
    assert not (tmp_path / "start").exists()


@pytest.mark.slow
def test_the_architecture_of_fine_tuned_mbart_50_is_known(download, adopt):
    folder = download(f"{M2M} --arch mbart_large", arch="denoising_large")
    training, said = adopt(folder, TAGGED)
    assert "--arch mbart_large " in training and "warning" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        "train: {binarized: start, remap: true}",
        "train: {binarized: linked, remap: true}",
        "train: {text: HERE/train}\nvalid: {records: start/d*}",
        f"{TEXT}\nvalid: {{records: start/train.sh, format: tsv}}",
        TEXT,  # Its validation split would be the folder's.
    ],
    ids=["folder", "link", "glob", "file", "data"],
)
def test_nothing_that_the_recipe_reads_is_written(download, adopt, tmp_path, recipe):
    folder, dest = download(M2M), tmp_path / "start"
    (tmp_path / "linked").mkdir()
    dest.mkdir()
    (dest / "train.sh").write_text("source\ttarget\n")
    for name in ("dict.de.txt", "dict.en.txt"):
        shutil.copy(folder / name, dest)
        (tmp_path / "linked" / name).symlink_to(dest / name)
    if recipe == TEXT:
        write_rows(dest / "valid.de-en.de", [torch.tensor([5, 6, 2])])
    before = contents(dest)
    with pytest.raises(FileExistsError, match="Choose another --dest"):
        adopt(folder, recipe, "-s de -t en --trim --force")
    assert contents(dest) == before


@pytest.mark.slow
def test_a_full_disk_is_explained_and_leaves_nothing(download, adopt, tmp_path):
    folder, limits = download(M2M), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        with pytest.raises(OSError, match=r"cannot write in \S+start \(File too large"):
            adopt(folder, TAGGED)

    assert exit_code_of(fill_the_disk) == 0
    assert not (tmp_path / "start").exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_no_remains(download, adopt, tmp_path, number):
    folder, dest = download(M2M), tmp_path / "start"

    def die_while_saving():
        torch.save = lambda *args: os.kill(os.getpid(), number)
        adopt(folder, TAGGED)

    is_caught = number == signal.SIGTERM
    assert exit_code_of(die_while_saving) == (128 + number if is_caught else -number)
    assert dest.exists() != is_caught
    adopt(folder, TAGGED)
    assert not list(dest.glob(".*"))


def exit_code_of(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.slow
def test_trimming_keeps_every_direction_and_variant(download, adopt, tmp_path):
    folder = download(M2M)
    (tmp_path / "draws.py").write_text(
        "def other(texts, rng):\n"
        "    return {**texts, 'source': f'w{10 + int(rng.random() * 50)}'}\n"
    )
    recipe = """
language_tags: m2m
train:
  text: HERE/train
  pairs: [de-en, en-nl]
  augment: [python: {function: 'draws:other', p: 1}]
"""
    training, said = adopt(folder, recipe, "--trim")
    assert "__nl__ is new" in said and "-s de -t en" in training
    task = set_up(training)
    sources = {
        task.src_dict.string(row)
        for epoch in range(1, 5)
        for batch in batches(task, epoch=epoch)
        for row in batch["net_input"]["src_tokens"]
    }
    assert len(sources) > 8 and not any("<unk>" in text for text in sources)
    assert len(task.src_dict) < 30


@pytest.mark.slow
def test_trimming_keeps_the_words_of_prompts_and_responses(download, adopt, tmp_path):
    folder = download("--task language_modeling --arch lstm_lm")
    (folder / "chat.csv").write_text("q,a\nw7,w9\n")
    recipe = "train: {records: HERE/chat.csv, fields: {prompt: q, response: a}}"
    adopt(folder, recipe, "--trim")
    assert (tmp_path / "start/dict.txt").read_text().split()[::2] == ["w7", "w9"]

"""An adopted model must behave as it did under the stock task that trained it."""

import os
import re
import shutil
import subprocess

import pytest
import sacrebleu
import torch
from fairseq.models.transformer import TransformerModel

from support.commands import PLUGIN, ROOT, SCRIPTS, logged, run, train
from support.corpora import write_recipe
from support.stand_ins import (
    LANGS,
    MODEL,
    printed,
    release,
    sentences,
    stock_task,
    train_stock,
    write_release,
)

pytestmark = pytest.mark.slow

OURS = f"--user-dir {PLUGIN} --task ext_translation"
SEARCH = "--beam 2 --max-len-b 12"
#: Without it, the stock tasks of fairseq's main branch leave out the last batch.
ALL_ROWS = "--required-batch-size-multiple 1"
BLEU = """--eval-bleu --eval-bleu-args '{"beam": 2, "max_len_b": 12}'"""
BOTH_WAYS = """
tokenizer: HERE/spm.model
language_tags: LAYOUT
train:
  corpora: {a: {text: HERE/train}, b: {text: HERE/train, pair: en-de}}
valid_de-en: {text: HERE/valid}
valid_en-de: {text: HERE/valid, pair: en-de}
valid_both:
  corpora: {a: {text: HERE/valid}, b: {text: HERE/valid, pair: en-de}}
"""


def decode_with_stock(data, model, layout, pair):
    source, target = pair.split("-")
    output = run(
        f"fairseq-generate {data} --path {model} {stock_task(layout, pair)} "
        f"-s {source} -t {target} --gen-subset valid {SEARCH} --num-workers 0 "
        f"--post-process sentencepiece {ALL_ROWS}"
    )
    # Stock prints any tag but the target's. mBART's stand-in, which that task can
    # train in one direction only, writes many in the other.
    return re.sub(r"\[(de|en|fr)\]", "", output)


def bleu(hypotheses, references):
    return round(sacrebleu.corpus_bleu(hypotheses, [references]).score, 2)


@pytest.mark.parametrize("layout", ["m2m", "mbart"])
def test_with_no_learning_it_has_stocks_loss_hypotheses_and_bleu(
    released, adopt, tmp_path, layout
):
    folder = released(layout)
    flags, said = adopt(folder, BOTH_WAYS.replace("LAYOUT", layout))
    assert "warning" not in said
    train(f"{flags} --lr 0 --max-update 2 {BLEU}", tmp_path / "tuned")
    log, model = (tmp_path / "tuned/log").read_text(), "tuned/checkpoint_last.pt"
    hypotheses, references = [], []
    for pair in ("de-en", "en-de"):
        again = f"--finetune-from-model {folder}/checkpoint.pt --lr 0 --max-update 1"
        output = train_stock(
            folder, layout, f"{again} --no-save {ALL_ROWS}", pairs=pair
        )
        [stock], [ours] = logged(output), logged(log, f"valid_{pair}")
        assert ours[f"valid_{pair}_loss"] == stock["valid_loss"]
        output = decode_with_stock(
            folder / "bin", folder / "checkpoint.pt", layout, pair
        )
        hypotheses += printed(output)
        references += sentences(pair[-2:], "valid")
        expected = bleu(hypotheses[-10:], references[-10:])
        assert float(ours[f"valid_{pair}_bleu"]) == expected
    assert len(set(hypotheses)) > 5 and bleu(hypotheses, references) > 10
    [mixed] = logged(log, "valid_both")
    assert float(mixed["valid_both_bleu"]) == bleu(hypotheses, references)

    # Both directions in one batch, with fairseq's default way of scoring.
    output = run(
        f"fairseq-generate {tmp_path / 'start'} --path {tmp_path / model} {OURS} "
        f"-s de -t en --recipe {tmp_path / 'mix.yaml'} --gen-subset valid_both {SEARCH}"
    )
    assert printed(output) == hypotheses and printed(output, "T") == references
    assert f"BLEU4 = {bleu(hypotheses, references):.2f}" in output

    # The stock task decodes what we trained, given the complete dictionaries.
    data = shutil.copytree(folder / "bin", tmp_path / "bin")
    for language in ("de", "en"):
        shutil.copy(tmp_path / f"start/dict.{language}.txt", data)
    output = decode_with_stock(data, tmp_path / model, layout, "en-de")
    assert printed(output) == hypotheses[10:]

    # So do the decoders that have no references.
    hub = TransformerModel.from_pretrained(
        str(tmp_path / "start"), source_lang="en", target_lang="de"
    )
    assert hub.translate(sentences("en", "valid"), 2, max_len_b=12) == hypotheses[10:]
    output = run(
        f"fairseq-interactive {tmp_path / 'start'} --path {tmp_path / model} {OURS} "
        f"-s de -t en --input {folder / 'valid.de'} {SEARCH} --buffer-size 10"
    )
    assert printed(output) == hypotheses[:10]


def test_tags_that_maps_put_on_targets_are_forced_and_not_scored(
    released, adopt, tmp_path
):
    folder = released("m2m")
    tag = "pair: en-fr, map: [prepend: {field: target, token: __fr__}]"
    recipe = (
        "tokenizer: HERE/spm.model\nlanguage_tags: [source]\n"
        f"train: {{text: HERE/train, {tag}}}\nvalid: {{text: HERE/valid, {tag}}}"
    )
    flags, said = adopt(folder, recipe, "")
    assert "trained with `language_tags: m2m`" in said
    train(f"{flags} --lr 0 --max-update 1 {BLEU}", tmp_path / "start")
    output = decode_with_stock(folder / "bin", folder / "checkpoint.pt", "m2m", "en-fr")
    [ours] = logged((tmp_path / "start/log").read_text())
    assert float(ours["valid_bleu"]) == bleu(printed(output), sentences("fr", "valid"))
    (tmp_path / "mix.yaml").unlink()
    hub = TransformerModel.from_pretrained(
        str(tmp_path / "start"), "checkpoint_last.pt"
    )
    assert hub.translate(sentences("en", "valid"), 2, max_len_b=12) == printed(output)


@pytest.mark.parametrize("layout", ["m2m", "mbart"])
def test_trimming_changes_no_greedy_hypothesis(released, adopt, tmp_path, layout):
    recipe = f"tokenizer: HERE/spm.model\nlanguage_tags: {layout}\n"
    recipe += "train: {text: HERE/train}\nvalid: {text: HERE/valid}"
    found = []
    for flags in ("", "--trim --force"):
        adopt(released(layout), recipe, f"-s de -t en {flags}")
        hub = TransformerModel.from_pretrained(str(tmp_path / "start"))
        found.append(hub.translate(sentences("de", "valid"), 1, max_len_b=12))
    assert found[0] == found[1] and len(set(found[0])) > 3
    # The special symbols, 12 words and a tag for each language, and mBART's <mask>.
    assert len(hub.tgt_dict) == 4 + 2 * 13 + (layout == "mbart")


@pytest.mark.parametrize("layout", ["m2m", "mbart"])
def test_a_model_learns_a_new_language_and_is_asked_for_it(
    released, adopt, tmp_path, layout
):
    recipe = f"tokenizer: HERE/spm.model\nlanguage_tags: {layout}\ntrain:\n  corpora:\n"
    for language in ("nl", "de"):
        recipe += f"    {language}: {{text: HERE/train, pair: en-{language}}}\n"
    flags, said = adopt(released(layout), recipe, "--like nl=de")
    assert re.search(r"(__nl__|\[nl\]) is new, and starts as de", said)
    flags += " --lr 5e-3 --max-update 150 --disable-validation --save-interval 999"
    train(flags, tmp_path / "start")
    for language in ("nl", "de"):
        output = run(
            f"fairseq-interactive {tmp_path / 'start'} {OURS} -s en -t {language} "
            f"--path {tmp_path / 'start/checkpoint_last.pt'} {SEARCH} "
            f"--input {released(layout) / 'valid.en'} --buffer-size 10"
        )
        assert bleu(printed(output), sentences(language, "valid")) > 50


FILLERS = ["madeupwordforbt", *(f"madeupword{n:04d}" for n in range(7))]
NLLB_TAGS = ["<MINED_DATA>", "<MMT_BT_DATA>", "<SMT_BT_DATA>"]


@pytest.mark.parametrize(
    ("layout", "size", "languages", "ending", "rows"),
    [
        pytest.param("mbart", 250_001, 25, ["<mask>"], 250_027, id="mBART"),
        pytest.param("m2m", 250_001, 52, ["<mask>"], 250_054, id="mBART-50"),
        pytest.param("m2m", 128_004, 100, FILLERS, 128_112, id="M2M-100"),
        pytest.param("m2m", 256_001, 202, NLLB_TAGS, 256_206, id="NLLB-200"),
    ],
)
def test_dictionaries_of_the_real_sizes_are_completed(
    adopt, tmp_path, layout, size, languages, ending, rows
):
    folder = write_release(tmp_path / "release", size)
    names = [*(f"x{n}" for n in range(languages - 3)), *LANGS.split(",")]
    tags = [f"[{name}]" if layout == "mbart" else f"__{name}__" for name in names]
    whole = (folder / "dict.txt").read_text().splitlines()
    whole += [f"{symbol} 0" for symbol in tags + ending]
    (folder / "whole.txt").write_text("\n".join(whole) + "\n")
    flags = "--max-update 1 --batch-size 2 --encoder-embed-dim 4 --decoder-embed-dim 4"
    flags += f" --fixed-dictionary {folder / 'whole.txt'}" * (layout == "m2m")
    release(folder, layout, flags, pairs="de-en", langs=",".join(names))
    recipe = f"tokenizer: HERE/spm.model\nlanguage_tags: {layout}\n"
    recipe += "train: {text: HERE/train}\nvalid: {text: HERE/valid}"
    flags, said = adopt(folder, recipe)
    assert f"{rows:,} rows: {size:,} symbols" in said
    assert (tmp_path / "start/dict.de.txt").read_text().splitlines() == whole
    if rows == 256_206:
        [batch] = train(f"{flags} --max-update 1 --batch-size 2", tmp_path / "start")
        assert {row["target"][0] for row in batch["rows"]} == {256_201}
        output = run(
            f"fairseq-generate {tmp_path / 'start'} {OURS} --gen-subset valid "
            f"--path {tmp_path / 'start/checkpoint_last.pt'} --beam 1 --max-len-b 3 "
            f"--recipe {tmp_path / 'mix.yaml'} -s de -t en"
        )
        assert printed(output, "T") == sentences("en", "valid")
        assert len(printed(output)) == 10


def test_a_model_with_two_dictionaries_and_no_tags(adopt, folder, tmp_path):
    data = folder / "a"
    with open(data / "dict.en.txt", "a") as file:
        file.write("more 1\n")
    model = MODEL.replace("--share-all-embeddings", ALL_ROWS)
    train(f"{data} --arch transformer {model} --max-tokens 200 --max-update 1", data)
    (data / "checkpoint_last.pt").rename(data / "checkpoint.pt")
    shutil.copy(data / "dict.de.txt", data / "dict.txt")
    (data / "few.de").write_text("w1 w2\n")
    (data / "few.en").write_text("w3 more\n")
    recipe = "train: {text: HERE/few, map: [prepend: {token: <new>}]}"
    with pytest.raises(ValueError, match="69 source rows and 70 target rows"):
        adopt(data, recipe)
    both = f"-s de -t en --target-dict {data / 'dict.en.txt'} --force"
    flags, _ = adopt(data, "train: {binarized: HERE}\nvalid: {binarized: HERE}", both)
    train(f"{flags} --lr 0 --max-update 1", tmp_path / "tuned")
    [stock], [ours] = (
        logged((f / "log").read_text()) for f in (data, tmp_path / "tuned")
    )
    assert ours["valid_loss"] == stock["valid_loss"]

    adopt(data, recipe, f"{both} --trim")
    hub = TransformerModel.from_pretrained(str(tmp_path / "start"))
    assert hub.src_dict.symbols[4:] == ["w1", "w2", "<mask>", "<new>"]
    assert hub.tgt_dict.symbols[4:] == ["w3", "<mask>", "more", "<new>"]
    old = torch.load(data / "checkpoint.pt")["model"]
    new = hub.models[0].state_dict()
    for name, kept in {
        "encoder.embed_tokens.weight": [5, 6, 65],
        "decoder.embed_tokens.weight": [7, 65, 69],
        "decoder.output_projection.weight": [7, 65, 69],
    }.items():
        assert torch.equal(new[name][4:-1], old[name][kept])


def test_the_manual_goes_from_a_download_to_a_translation(released, tmp_path):
    page = (ROOT / "docs/released.md").read_text()
    [recipe, commands, baseline, *_] = re.findall(
        r"^```(?:yaml|sh)\n(.*?)^```", page, re.M | re.S
    )
    assert len(commands.replace("\\\n", " ").splitlines()) == 3
    folder, names = released("m2m"), {"deu_Latn": "de", "eng_Latn": "en"}
    names["gsw_Latn"] = "nl"
    for name, short in names.items():
        recipe, commands = recipe.replace(name, short), commands.replace(name, short)
    shutil.copytree(folder, tmp_path / "nllb")
    shutil.copy(folder / "dict.txt", tmp_path / "nllb/dictionary.txt")
    shutil.copytree(folder, tmp_path / "data")
    write_recipe(tmp_path, recipe)
    done = subprocess.run(
        ["sh", "-ec", re.sub(r"--max-update \d+", "--max-update 2", commands)],
        cwd=tmp_path,
        env={**os.environ, "PATH": f"{SCRIPTS}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert len(printed(done.stdout)) == 10 and "<unk>" not in done.stdout
    baseline = baseline.replace('"$(fairseq-ext path)"', str(PLUGIN))
    validate, generate = baseline.replace("\\\n", " ").splitlines()
    [scores] = logged(run(f"{validate} --log-format json", cwd=tmp_path))
    assert float(scores["valid_bsz"]) == 10 and float(scores["valid_loss"]) > 0
    output = run(f"{generate} {SEARCH}", cwd=tmp_path)
    assert printed(output, "T") == sentences("nl", "valid") and "BLEU = " in output

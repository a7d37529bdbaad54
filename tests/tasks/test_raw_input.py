"""A model that is handed on gives a raw line the ids that training gave it."""

import json
import random
from argparse import Namespace

import pytest
import torch
import yaml
from fairseq.models.transformer import TransformerModel

from fairseq_ext.cli import unpack, vocab
from fairseq_ext.compat.task_hooks import CARD_KEY
from support.commands import PLUGIN, run
from support.corpora import write_recipe
from support.handing_on import (
    interactive,
    read_state,
    save_model,
    symbols,
    training_task,
)
from support.tiny_tokenizers import (
    sentences,
    write_codes,
    write_gpt2,
    write_json,
    write_sentencepiece,
)

LANGUAGES = ("de", "fr", "en")
LINES = ["Hund l'eau isn't Mädchen", "2020", "犬 Mr. über no!", *sentences(5, seed=3)]
TOKENIZERS = [
    "space",
    "a.model",
    "b.model",
    {"bpe": "codes"},
    {"bpe": "codes", "moses": True},
    {"gpt2": "g"},
    "tokenizer.json",
    {"python": "cutters:pairs"},
    {"source": "a.model", "target": {"bpe": "codes"}},
]
MODULE = """
def lower(line): return line.lower()
def upper(line): return line.upper()
def pairs(line):
    return [w[i : i + 2] for w in line.split() for i in range(0, len(w), 2)]
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    write_sentencepiece(folder / "a.model")
    write_sentencepiece(folder / "b.model", vocab_size=50)
    write_codes(folder / "codes")
    write_gpt2(folder / "g")
    write_json(folder / "tokenizer.json")
    (folder / "cutters.py").write_text(MODULE)
    for language in LANGUAGES:
        (folder / f"text.{language}").write_text("\n".join(LINES) + "\n", "utf-8")
    rows = (json.dumps({"source": line, "target": line}) for line in LINES)
    (folder / "table.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture
def trained(files, tmp_path, monkeypatch):
    """Saves a model of a recipe in ``tmp_path``, and returns its training task."""
    monkeypatch.setenv("FAIRSEQ_EXT_TRUST_CHECKPOINT", "1")
    for file in files.iterdir():
        (tmp_path / file.name).symlink_to(file)

    def train(recipe):
        path = write_recipe(tmp_path, f"allow: [untagged_directions]\n{recipe}")
        vocab.main(f"--recipe {path} --dest {tmp_path / 'vocab'} -s de -t en".split())
        return save_model(tmp_path)

    return train


def first_row(task):
    return symbols(task, task.dataset("train")[0]["source"])


def random_recipe(rng):
    """Return a recipe, and each corpus's direction and the tags that users type."""
    top = rng.choice(TOKENIZERS)
    corpora, typed = {}, {}
    for name in "abcd"[: rng.randint(1, 4)]:
        pair = rng.sample(LANGUAGES, 2) if corpora else ["de", "en"]
        source = rng.choice([{"text": "text"}, {"records": "table.jsonl"}])
        node = corpora[name] = {**source, "pair": list(pair), "map": []}
        if rng.random() < 0.4:
            node["tokenizer"] = rng.choice(TOKENIZERS)
        if rng.random() < 0.3:
            node["preprocess"] = rng.choice(["cutters:lower", "cutters:upper"])
        if "source" not in node.get("tokenizer", top) and rng.random() < 0.2:
            node["map"].append("swap")
            pair.reverse()
        form = "{}"
        if rng.random() < 0.5:
            tag = rng.choice(["<news>", ">>BT<<", "formal"])
            node["map"].append({"prepend": tag})
            form = f"{tag} {form}"
        if rng.random() < 0.2:
            node["map"].append({"append": "<end>"})
            form += " <end>"
        if not node["map"]:
            del node["map"]
        typed[name] = pair, form
    recipe = {"tokenizer": top, "train": {"corpora": corpora}}
    if rng.random() < 0.3:
        recipe["train"]["map"] = [{"prepend": "<all>"}]  # Which no user types.
    if tags := rng.choice([None, ["source", "target"], ["target"], "m2m", "mbart"]):
        recipe["language_tags"] = tags
    return recipe, typed


@pytest.mark.parametrize("seed", range(16))
def test_a_raw_line_gets_the_ids_of_training_or_is_refused(trained, tmp_path, seed):
    recipe, typed = random_recipe(random.Random(seed))
    task = trained(yaml.safe_dump(recipe, sort_keys=False))
    rows, corpora = task.dataset("train"), recipe["train"]["corpora"]
    write_recipe(tmp_path, "tokenizer: b.model\ntrain: {text: text}")
    for number, (name, (pair, form)) in enumerate(typed.items()):
        read = interactive(tmp_path, f"-s {pair[0]} -t {pair[1]}")
        rivals = [corpora[other] for other in typed if typed[other][0] == pair]
        settings = {str((n.get("tokenizer"), n.get("preprocess"))) for n in rivals}
        for row, line in enumerate(LINES):
            expected = symbols(task, rows[number * len(LINES) + row]["source"])
            try:
                assert read(form.format(line)) == expected, (name, recipe)
            except ValueError as error:
                assert len(settings) > 1 and "differ in" in str(error), (name, recipe)


NEWS = "tokenizer: a.model\ntrain: {text: text, map: [prepend: <news>]}"


@pytest.mark.slow
def test_the_command_takes_a_tag_as_one_token_and_adds_it_if_missing(trained, tmp_path):
    expected = first_row(trained(NEWS)).removesuffix(" </s>")
    (tmp_path / "input").write_text(f"<news> {LINES[0]}\n{LINES[0]}\n{expected}\n")
    output = run(
        f"fairseq-interactive {tmp_path / 'vocab'} --user-dir {PLUGIN} --task "
        f"ext_translation --path {tmp_path / 'vocab/model.pt'} --beam 1 --max-len-b 2 "
        f"--input {tmp_path / 'input'}"
    )
    assert expected.startswith("<news> ▁")
    assert all(f"S-{number}\t{expected}\n" in output for number in range(3))


def test_a_raw_file_and_other_tools_get_the_tag_too(trained, tmp_path):
    expected = first_row(trained(NEWS))
    (tmp_path / "vocab/test.de").write_text(f"<news> {LINES[0]}\n{LINES[0]}\n")
    task = interactive(tmp_path).task
    rows = task.load_dataset("test")
    assert [symbols(task, row["source"]) for row in rows] == [expected] * 2
    unpack.main([str(tmp_path / "vocab/model.pt"), "--dest", str(tmp_path / "out")])
    layout = json.loads((tmp_path / "out/input.json").read_text())
    assert layout["tags"] == layout["source_prefix"] == ["<news>"]


def test_a_line_must_choose_where_every_corpus_had_its_own_tag(trained, tmp_path):
    corpora = (f"{n}: {{text: text, map: [prepend: <{n}>]}}" for n in ("a", "b"))
    trained(f"train: {{corpora: {{{', '.join(corpora)}}}}}")
    read = interactive(tmp_path)
    assert read("<b> 2020") == "<b> 2020 </s>"
    with pytest.raises(ValueError, match="`<a> TEXT`, `<b> TEXT`"):
        read("2020")


def test_a_card_of_version_1_takes_a_tag_of_the_dictionary_whole(trained, tmp_path):
    expected, state = first_row(trained(NEWS)), read_state(tmp_path)
    card = state["task_state"][CARD_KEY]
    tokenizer = card["text"]["settings"][0]["tokenizer"]
    card.update(version=1, text={"tokenizer": tokenizer, "preprocess": []})
    torch.save(state, tmp_path / "vocab/model.pt")
    assert interactive(tmp_path)(f"<news> {LINES[0]}") == expected


def test_each_language_has_its_own_tokenizer_in_the_hub_and_in_unpack(
    trained, tmp_path
):
    task = trained("""
train:
  corpora:
    de: {text: text, tokenizer: a.model, preprocess: "cutters:lower"}
    fr: {text: text, pair: fr-en, tokenizer: {bpe: codes}}
""")
    for number, language in enumerate(("de", "fr")):
        folder = str(tmp_path / "vocab")
        hub = TransformerModel.from_pretrained(folder, source_lang=language)
        expected = task.dataset("train")[number * len(LINES)]["source"]
        assert hub.encode(LINES[0]).tolist() == expected.tolist()
    unpack.main(f"{folder}/model.pt --dest {tmp_path / 'out'} -s fr".split())
    layout = json.loads((tmp_path / "out/input.json").read_text())
    assert (layout["tokenizer"], layout["preprocess"]) == ({"bpe": "codes"}, [])


def test_a_recipe_chooses_where_one_languages_corpora_differ(trained, tmp_path):
    lower = '{text: text, preprocess: "cutters:lower"}'
    task = trained(f"train: {{corpora: {{a: {lower}, b: {{text: text}}}}}}")
    with pytest.raises(ValueError, match="differ in `tokenizer` or `preprocess`"):
        interactive(tmp_path)(LINES[0])
    with pytest.raises(ValueError, match="no one description"):
        unpack.main(f"{tmp_path}/vocab/model.pt --dest {tmp_path / 'out'}".split())
    recipe = write_recipe(tmp_path, f"train: {lower}", "choice.yaml")
    assert interactive(tmp_path, f"--recipe {recipe}")(LINES[0]) == first_row(task)


def test_a_tokenizer_that_the_recipe_gets_later_is_not_used(trained, tmp_path):
    splits = "train: {text: text}\ntest: {text: text}"
    expected = first_row(trained(splits))
    recipe = write_recipe(tmp_path, f"tokenizer: a.model\n{splits}")
    hub = TransformerModel.from_pretrained(str(tmp_path / "vocab"))
    assert symbols(hub.task, hub.encode(LINES[0])) == expected
    read = interactive(tmp_path, f"--recipe {recipe}")
    assert read(LINES[0]) == expected
    assert symbols(read.task, read.task.load_dataset("test")[0]["source"]) == expected


def test_fairseqs_flags_do_not_spoil_tags(trained, tmp_path):
    task = trained(NEWS.replace("a.model", "{bpe: codes, moses: true}"))
    line, flags = f"<news> {LINES[0]}", "-s de -t en --tokenizer moses"
    assert interactive(tmp_path, flags)(line) == first_row(task)
    flags = f"--bpe subword_nmt --bpe-codes {tmp_path / 'codes'}"
    with pytest.raises(ValueError, match="--bpe cannot be honoured"):
        interactive(tmp_path, flags)(line)
    hub = TransformerModel.from_pretrained(
        str(tmp_path / "vocab"), bpe="subword_nmt", bpe_codes=str(tmp_path / "codes")
    )
    assert hub.decode(hub.encode("Hunde")) == "Hunde"
    with pytest.raises(ValueError, match="--bpe cannot be honoured"):
        hub.encode(line)


@pytest.mark.parametrize("tokenizer", ["a.model", "{gpt2: g}", "{bpe: codes}"])
def test_a_stock_task_refuses_raw_text_and_takes_pieces(trained, tmp_path, tokenizer):
    pieces = first_row(trained(f"tokenizer: {tokenizer}\ntrain: {{text: text}}"))
    read = interactive(tmp_path, "-s de -t en", task="translation")
    assert read(pieces.removesuffix(" </s>")) == pieces
    with pytest.raises(ValueError, match="has not been through its tokenizer"):
        read("Ein kleiner Hund")


@pytest.mark.parametrize("layout", ["[source, target]", "m2m"])
def test_a_stock_task_adds_missing_language_tags_or_refuses(trained, tmp_path, layout):
    rows = trained(f"language_tags: {layout}\ntrain: {{text: text}}").dataset("train")
    stock = interactive(tmp_path, "-s de -t en", task="translation").task
    tokens, lengths = stock.get_interactive_tokens_and_lengths(LINES[:2], str)
    untagged = stock.build_dataset_for_inference(tokens, lengths)
    batch = untagged.collater([untagged[0], untagged[1]])
    model = stock.build_model(training_task(tmp_path)[1].model).eval()
    generator = stock.build_generator([model], Namespace(beam=1, max_len_b=2))
    if layout == "m2m":
        with pytest.raises(ValueError, match="trained with language tags"):
            stock.inference_step(generator, [model], batch)
        return
    stock.inference_step(generator, [model], batch)
    expected = rows.collater([rows[0], rows[1]])["net_input"]
    for name in ("src_tokens", "src_lengths"):
        assert torch.equal(batch["net_input"][name], expected[name])

"""An adopted BART against fairseq's own loader, BARTHubInterface."""

import json
import shlex
import shutil

import pytest
import torch
from fairseq import options
from fairseq.models.bart import BARTModel
from fairseq.models.transformer import TransformerModel

from fairseq_ext.cli import preview
from support.commands import PLUGIN, run, train
from support.corpora import set_up
from support.stand_ins import MODEL, printed
from support.tiny_tokenizers import sentences, write_gpt2

pytestmark = pytest.mark.slow

RECIPE = """
allow: [leaks]
tokenizer: {gpt2: HERE/gpt2}
train: {text: HERE/news}
valid: {text: HERE/news}
"""
SIDES = "-s article -t summary"
ARTICLES, SUMMARIES = sentences(6, seed=1), sentences(6, seed=2)
SEARCH = {"beam": 2, "max_len_b": 8}


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """A download of a pretrained BART, with weights that make each token matter."""
    folder = tmp_path_factory.mktemp("bart")
    ids = json.loads((write_gpt2(folder / "gpt2") / "encoder.json").read_text())
    (folder / "dict.txt").write_text("".join(f"{n} 1\n" for n in range(len(ids))[::-1]))
    for side, lines in ("article", ARTICLES), ("summary", SUMMARIES):
        (folder / f"news.{side}").write_text("\n".join(lines) + "\n", "utf-8")
    line = f"{folder} --task denoising --arch bart_base {MODEL} --max-tokens 999"
    line += " --max-source-positions 128 --max-target-positions 128"
    args = options.parse_args_and_arch(options.get_training_parser(), shlex.split(line))
    torch.manual_seed(1)
    model = set_up(line).build_model(args)
    for weight in (w for w in model.parameters() if w.dim() == 2):
        torch.nn.init.normal_(weight, std=0.5)
    history = {"criterion_name": "", "lr_scheduler_state": {}, "num_updates": 0}
    state = {"args": args, "model": model.state_dict(), "optimizer_history": [history]}
    state["extra_state"] = {"train_iterator": {"epoch": 1}}
    torch.save(state, folder / "checkpoint.pt")
    return folder


def own_loader(bart, folder, file):
    return BARTModel.from_pretrained(
        str(folder),
        file,
        gpt2_encoder_json=str(bart / "gpt2/encoder.json"),
        gpt2_vocab_bpe=str(bart / "gpt2/vocab.bpe"),
    ).eval()


def best(hub, rows):
    """Return the ids and the score of each row's best hypothesis."""
    found = [hypotheses[0] for hypotheses in hub.generate(rows, **SEARCH)]
    return [h["tokens"].tolist() for h in found], [float(h["score"]) for h in found]


def test_it_decodes_as_its_own_loader_does(bart, adopt, tmp_path):
    stock = own_loader(bart, bart, "checkpoint.pt")
    rows = [stock.encode(article) for article in ARTICLES]
    tokens, scores = zip(*(best(stock, [row]) for row in rows), strict=True)
    tokens, scores = [t for [t] in tokens], [s for [s] in scores]
    assert len(set(map(tuple, tokens))) > 3
    adopt(bart, RECIPE, SIDES)
    start = tmp_path / "start"

    hub = TransformerModel.from_pretrained(str(start)).eval()
    found = best(hub, [hub.encode(article) for article in ARTICLES])
    assert found == (tokens, pytest.approx(scores, abs=1e-3))
    found = best(own_loader(bart, start, "model.pt"), rows)
    assert found == (tokens, pytest.approx(scores, abs=1e-3))

    common = (
        f"{start} --user-dir {PLUGIN} --task ext_translation --path {start}/model.pt"
    )
    common += " --beam 2 --max-len-b 8"
    symbols = [stock.tgt_dict.string(torch.tensor(row)) for row in tokens]
    output = run(f"fairseq-interactive {common} --input {bart}/news.article")
    assert printed(output, "H") == symbols
    common += f" --recipe {tmp_path}/mix.yaml --gen-subset valid"
    output = run(f"fairseq-generate {common}")
    assert printed(output, "H") == symbols and printed(output, "T") == SUMMARIES


def test_it_trains_on_the_rows_of_its_own_loader(bart, adopt, tmp_path):
    flags, _ = adopt(bart, RECIPE, SIDES)
    [batch] = train(f"{flags} --max-update 1", tmp_path / "tuned")
    encode = own_loader(bart, bart, "checkpoint.pt").encode
    assert sorted((row["source"], row["target"]) for row in batch["rows"]) == sorted(
        (encode(article).tolist(), encode(summary).tolist())
        for article, summary in zip(ARTICLES, SUMMARIES, strict=True)
    )
    # Our own checkpoint says whether it has <s>, and a recipe's own map gives only one.
    again = f"{SIDES} --force"
    folder = tmp_path / "tuned"
    (folder / "checkpoint_last.pt").rename(folder / "checkpoint.pt")
    (folder / "dict.txt").write_bytes((bart / "dict.txt").read_bytes())
    assert "--prepend-bos" in adopt(folder, RECIPE.replace("HERE", str(bart)), again)[0]
    by_hand = RECIPE.replace("news}", "news, map: [prepend: <s>]}")
    assert "--prepend-bos" not in adopt(bart, by_hand, again)[0]


def test_a_tokenizer_that_has_the_dictionarys_ids_is_refused(bart, adopt, tmp_path):
    """Hugging Face's folders of RoBERTa and BART number their tokens so."""
    ids = json.loads((bart / "gpt2/encoder.json").read_text())
    folder = shutil.copytree(bart / "gpt2", tmp_path / "renumbered")
    places = {token: 3 + len(ids) - number for token, number in ids.items()}
    (folder / "encoder.json").write_text(json.dumps(places))
    with pytest.raises(ValueError, match="each would be read as another word"):
        adopt(bart, RECIPE.replace("HERE/gpt2", "renumbered"), SIDES)
    assert not (tmp_path / "start").exists()


def test_the_preview_shows_its_rows_as_text(bart, adopt, capsys):
    flags, _ = adopt(bart, RECIPE, SIDES)
    preview.main([*shlex.split(flags), "--json"])
    corpus = json.loads(capsys.readouterr().out)["splits"]["train"]["corpora"]["train"]
    assert len(corpus["examples"]) == 3
    for example in corpus["examples"]:
        assert example["source"] in [f"<s> {article} </s>" for article in ARTICLES]

"""Two corpora with the same settings are opened once, and must be treated alike."""

import pytest
from fairseq.data import Dictionary

from fairseq_ext import open_recipe
from fairseq_ext.tokenizers import make_tokenizer
from support.tiny_tokenizers import sentences, write_gpt2

LINE = "unheardof wordings"


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        ("join: {p: 1, rows: 2}", {LINE, f"{LINE} {LINE}"}),
        ("word_dropout: 0.5", {LINE, *LINE.split(), ""}),
    ],
)
def test_the_maps_of_both_know_the_tokenizer(tmp_path, step, wanted):
    tokenizer = make_tokenizer({"gpt2": write_gpt2(tmp_path / "gpt2", sentences())})
    words = Dictionary()
    for symbol in tokenizer.symbols():
        words.add_symbol(symbol)
    for language in "de", "en":
        words.save(str(tmp_path / f"dict.{language}.txt"))
        (tmp_path / f"a.{language}").write_text(f"{LINE}\n" * 30)
    (tmp_path / "mix.yaml").write_text(
        "tokenizer: {gpt2: gpt2}\n"
        f"train: {{map: [{step}], corpora: {{one: {{text: a}}, two: {{text: a}}}}}}"
    )
    rows = open_recipe(
        tmp_path / "mix.yaml", data=tmp_path, source_lang="de", target_lang="en"
    )
    found = {tokenizer.join(words.string(row["source"]).split()) for row in rows}
    assert {LINE} < found <= wanted

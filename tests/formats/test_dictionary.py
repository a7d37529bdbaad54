import pytest
from fairseq.data import Dictionary

from fairseq_ext.formats.dictionary import load_dictionary

CLEAN = "the 9\nNew York 3\n\u00a0 2\n  2\n<unk> 1 #fairseq:overwrite\n5 0\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        (CLEAN + "\n \n").encode("utf-16"),
        CLEAN.replace("the 9", " the  9 ").rstrip().encode(),
    ],
)
def test_equals_stock_on_the_clean_file(tmp_path, data):
    (tmp_path / "clean").write_bytes(CLEAN.encode())
    (tmp_path / "saved").write_bytes(data)
    stock = Dictionary.load(str(tmp_path / "clean"))
    assert vars(load_dictionary(tmp_path / "saved")) == vars(stock)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a 2\nb 1\na 1\n", "dict.txt, lines 1 and 3: 'a' appears twice"),
        ("a 2\n<unk> 1\n", "line 2: '<unk>' is a symbol that fairseq adds"),
        ("a 2\nb\n", "line 2: expected a symbol, a space and a count"),
        ("a 2\n\nb 1\n", "line 2: .* a blank line"),
    ],
)
def test_faults_name_their_lines(tmp_path, text, message):
    (tmp_path / "dict.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_dictionary(tmp_path / "dict.txt")

import pytest

from fairseq_ext.formats.class_names import read_label_names


def read(tmp_path, text, name="labels.txt"):
    (tmp_path / name).write_bytes(text.encode())
    return read_label_names(tmp_path / name)


@pytest.mark.parametrize(
    "text", ["[NO]\n5\n", "\ufeff[NO] \r\n 5\r\n\r\n", '[\n "[NO]",\n 5\n]']
)
def test_lines_or_a_json_list(tmp_path, text):
    assert read(tmp_path, text) == ["[NO]", "5"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb\na\n", "lines 1 and 3: the class 'a' appears twice"),
        ('["a", "a"]', "items 1 and 2"),
        ("a\n\nb\n", "line 2: '' is no class name"),
        ('["a",\n "b" "c"]', "line 2: not valid JSON"),
        ('["a", null]', "item 2: None is no name"),
        ('{"a": 0}', "does not hold a list"),
        ("\n", "names no class"),
    ],
)
def test_faults_are_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"labels.txt.*{message}"):
        read(tmp_path, text)


def test_banking77_has_77_classes(shared_data):
    names = read_label_names(shared_data / "banking77" / "categories.json")
    assert (len(names), names[0]) == (77, "card_arrival")

"""What each change does to a row's text, in several scripts."""

import unicodedata
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.augment import (
    LowerCase,
    StripPunctuation,
    TitleCase,
    Typos,
    UpperCase,
)
from fairseq_ext.augment.change import Draw

HINDI, CHINESE = "लड़की किताब पढ़ती है।", "我今天买了一个iPhone手机。"


def changed(change, text, language=None, rows=1):
    languages = {"source": language} if language else {}
    draw = Draw(7, np.arange(rows), languages)
    texts = change.rewrite({"source": [text] * rows}, draw)["source"]
    return texts if rows > 1 else texts[0]


@pytest.mark.parametrize(
    ("kind", "language", "before", "after"),
    [
        (UpperCase, "de", "Die große Straße", "DIE GROSSE STRASSE"),
        (UpperCase, "tr", "ılık bir iş", "ILIK BİR İŞ"),
        (UpperCase, "tur_Latn", "iki", "İKİ"),
        (UpperCase, "en", "in India", "IN INDIA"),
        (UpperCase, "el", "Ο Μάιος ή το καλοκαίρι", "Ο ΜΑΪΟΣ Ή ΤΟ ΚΑΛΟΚΑΙΡΙ"),
        (UpperCase, "el_GR", "πρωτεΐνη café", "ΠΡΩΤΕΪΝΗ CAFÉ"),
        (UpperCase, None, "a <unk> __de__ b&amp;c", "A <unk> __de__ B&amp;C"),
        (UpperCase, None, "1 < x and y > 2", "1 < X AND Y > 2"),
        (UpperCase, "hi", HINDI, HINDI),
        (UpperCase, "zh", CHINESE, CHINESE),
        (TitleCase, "en", "don't \"say\" NATO's 3rd", "Don't \"Say\" NATO's 3rd"),
        (TitleCase, "tr", "iki ılık", "İki Ilık"),
        (TitleCase, "hr", "ǆep\nüber <unk>", "ǅep\nÜber <unk>"),
        (TitleCase, "el", "ένας δρόμος", "Ένας Δρόμος"),
        (LowerCase, "tr", "ILIK BİR İŞ", "ılık bir iş"),
        (LowerCase, "en", "In İzmir <BT>", "in izmir <BT>"),
        (LowerCase, "el", "Ο ΔΡΟΜΟΣ ΣΟΥ", "ο δρομος σου"),
        (LowerCase, "de", "GROẞE Straße", "große straße"),
        (StripPunctuation, None, "„Hallo“, Welt – ja!", "Hallo Welt ja"),
        (StripPunctuation, None, "It's -3.5% at 10:30.", "It's -3.5% at 10:30"),
        (StripPunctuation, None, "yes/no, T-Shirt...ok", "yes no T-Shirt ok"),
        (StripPunctuation, None, "__de__ [de_DE] <a/>, b.", "__de__ [de_DE] <a/> b"),
        (StripPunctuation, None, "a.\n...\nb!", "a\n...\nb"),
        (StripPunctuation, None, "你好，世界。", "你好世界"),
        (StripPunctuation, None, HINDI, HINDI[:-1]),
        (StripPunctuation, None, "Τι κάνεις;", "Τι κάνεις"),
        (
            StripPunctuation,
            None,
            "col·lecció, EU:n COVID-19",
            "col·lecció EU:n COVID-19",
        ),
        (StripPunctuation, None, "Ինչպե՞ս ես։", "Ինչպես ես"),
        (StripPunctuation, None, "(-3) to .25, a(-3)", "-3 to .25 a -3"),
        (StripPunctuation, None, "３．５、１，０００円。", "３．５ １，０００円"),
        (StripPunctuation, None, "۳٫۵٪، 10–20!", "۳٫۵٪ 10–20"),
        (StripPunctuation, None, 'צה"ל, בית־ספר ג׳.', 'צה"ל בית־ספר ג׳'),
        (StripPunctuation, None, "  - « a  b\t1\u202f000 » ?", "  a  b\t1\u202f000"),
        (
            StripPunctuation,
            None,
            "(https://a.org/b_(c)),{x}.",
            "https://a.org/b_(c) {x}",
        ),
        (TitleCase, "en", "don&apos;t &quot;go&quot;", "Don&apos;t &quot;Go&quot;"),
        (TitleCase, "en", "<p>a</p><p>b {n}s 5 µg", "<p>A</p><p>B {n}s 5 µg"),
        (TitleCase, "ka", "a b c დიახ", "a b c დიახ"),
        (UpperCase, "en", "take 5 \u00b5g or 5 \u03bcg", "TAKE 5 \u00b5G OR 5 \u03bcG"),
        (UpperCase, "ka", "გამარჯობა", "გამარჯობა"),
        (UpperCase, "en", "he said დიახ", "HE SAID დიახ"),
        (UpperCase, None, "μήλο", "ΜΗΛΟ"),
        (UpperCase, "de", "100%ig, 5% z.B.", "100%IG, 5% Z.B."),
    ],
)
def test_text_is_changed_by_its_languages_rules(kind, language, before, after):
    assert changed(kind(1), before, language) == after


def test_a_change_may_name_the_language():
    assert changed(UpperCase(1, language="az"), "iki", "en") == "İKİ"


@pytest.mark.parametrize("kind", [UpperCase, TitleCase])
def test_a_target_keeps_its_case_if_the_source_has_none(kind):
    columns = {"source": [CHINESE, "დიახ", "12 {n}", "a"], "target": ["b"] * 4}
    after = kind(1).rewrite(columns, Draw(0, np.arange(4), {}))
    assert after["target"] == ["b", "b", "b", "B"]


def test_every_kind_of_typo_occurs_and_each_is_one_slip():
    def kind_of(text):
        word = text.removesuffix("7").strip()
        if sorted(word) == list("abcd"):
            return "swap" if word != "abcd" else "none"
        return {3: "drop", 4: "replace", 5: "double"}[len(word)]

    texts = changed(Typos(1, words=1), "abcd 7", rows=400)
    kinds = Counter(map(kind_of, texts))
    assert kinds.keys() == {"swap", "drop", "replace", "double"}
    assert min(kinds.values()) > 70
    assert all(text.endswith(" 7") for text in texts)
    assert any(" " not in text for text in changed(Typos(1, words=1), "a b", rows=30))


def test_each_word_has_the_chance_that_was_asked_for():
    texts = changed(Typos(1, words=0.15), ", ".join(["abcd"] * 20), rows=300)
    wrong = sum(word != "abcd" for text in texts for word in text.split(", "))
    assert wrong / 6000 == pytest.approx(0.15, abs=0.015)


def test_typos_spare_numbers_tags_and_line_breaks():
    spared = ["1,000", "<BT>", "__de__", "[de_DE]", "A380", "&amp;", "<a href>", "\n"]
    for text in changed(Typos(1, words=1), " word ".join(["a", *spared, "b"]), rows=50):
        assert all(f" {kept} " in text for kept in spared)


def test_typos_move_a_letter_with_its_marks():
    clusters = {"ल", "ड़", "की", "कि", "ता", "ब", "प", "ढ़", "ती", "है"}
    texts = changed(Typos(1, words=0.5), HINDI, rows=200)
    assert len(set(texts)) > 100
    for text in texts:
        found = []
        for character in text.replace(" ", "|").removesuffix("।"):
            if unicodedata.category(character).startswith("M"):
                found[-1] += character
            else:
                found.append(character)
        assert set(found) - {"|"} <= clusters


def test_text_without_spaces_has_many_words():
    text = "我们今天下午在北京的大学里学习中文"
    texts = changed(Typos(1, words=0.3), text, rows=100)
    assert sum(other != text for other in texts) > 85
    assert {len(other) - len(text) for other in texts} >= {-2, -1, 0, 1, 2}


@given(st.lists(st.text(max_size=30), min_size=1, max_size=5))
def test_typos_add_no_new_character_and_ignore_the_other_rows(texts):
    typos, rows = Typos(1, words=0.6), np.arange(len(texts))
    together = typos.rewrite({"source": texts}, Draw(1, rows, {}))["source"]
    for row, text in enumerate(texts):
        assert set(together[row]) <= set(text)
        alone = typos.rewrite({"source": [text]}, Draw(1, rows[[row]], {}))
        assert alone["source"] == [together[row]]


VERBATIM = """
    https://example.org https://de.wikipedia.org/wiki/Köln_(Stadt)?a=b&c=d#Top ftp://a.b/
    www.Example.com/Path example.org/a-b https://zh.wikipedia.org/wiki/北京 @user_Name
    Jo.Doe+news@mail.example.co.uk o'neil@example.ie {name} {0} {{user.Name}} ${homeDir}
    {price:.2f} %s %d %1$s %(userName)s %.2f %@ %{count} %UserName% $myVar >>deu<< <BT>
    __de__ [de_DE] &amp; 3.5 1,000.25 -7 .25 10:30 1e-5 0xFf ３．５ ۳٫۵ 2024-01-31
""".split()  # noqa: SIM905
AROUND = ["{} ", "({}) ", "{}, ", "“{}”. ", "好：{}，好 "]
NOISE = [UpperCase, TitleCase, LowerCase, StripPunctuation, partial(Typos, words=1)]


@given(
    st.lists(st.tuples(*map(st.sampled_from, [VERBATIM, AROUND])), min_size=1),
    st.sampled_from(["Some more Words ", "ılık İş ", "ένας Δρόμος ", HINDI + " "]),
    st.lists(st.sampled_from(NOISE), min_size=1, max_size=4),
    st.sampled_from([None, "tr", "el"]),
)
def test_no_change_touches_what_must_be_copied(items, words, kinds, language):
    text = "".join(words + around.format(item) for item, around in items)
    for kind in kinds:
        text = changed(kind(1), text, language)
    for item, _ in items:
        assert item in text
        text = text.partition(item)[2]


@pytest.mark.parametrize("p", [-0.1, 1.5])
def test_a_chance_lies_between_0_and_1(p):
    with pytest.raises(ValueError, match="`p` of upper_case"):
        UpperCase(p)
    with pytest.raises(ValueError, match="`words` of typos"):
        Typos(1, words=p)

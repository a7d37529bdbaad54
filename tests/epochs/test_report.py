"""The table of a mix, however many corpora it has."""

from fairseq_ext.planning.figures import MOST_LISTED, few, mix_table


def figures(count):
    total = count * (count + 1) // 2
    return {
        f"c{n}": {
            "rows": 1,
            "tokens": n,
            "token_share": n / total,
            "passes": 10 / n,
            "unknown_rate": 0.5 if n % 2 else None,
            "drops": {"where": {"rows": 2, "tokens": 0}},
        }
        for n in range(1, count + 1)
    }


def test_a_mix_that_fits_is_listed_whole_in_the_recipes_order():
    lines = mix_table(figures(MOST_LISTED)).splitlines()[1:]
    assert [line.split()[0] for line in lines] == list(figures(MOST_LISTED))


def test_of_a_thousand_corpora_the_largest_are_listed_and_the_rest_add_up():
    _, *named, rest, note = mix_table(figures(1000)).splitlines()
    assert [line.split()[0] for line in named] == [f"c{1000 - n}" for n in range(29)]
    assert " ".join(rest.split()) == (
        "(971 others) 971 471,906 94.3% - 50.00% where: 1,942 rows"
    )
    assert "c1 has the most passes: 10.00" in note


def test_a_warning_for_every_corpus_is_cut_short():
    warnings = [str(number) for number in range(1000)]
    assert few(warnings[:11]) == warnings[:11]
    *shown, last = few(warnings)
    assert shown == warnings[:10] and last.startswith("990 more")


def test_one_dropped_row_is_not_in_the_plural():
    table = mix_table(
        {"a": {"tokens": 9, "drops": {"unique": {"rows": 1, "tokens": 1}}}}
    )
    assert table.endswith("unique: 1 row, 1 token")

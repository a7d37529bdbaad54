"""`fairseq-ext report` on logs that are written here."""

import json
import re

import pytest
import yaml

from fairseq_ext.cli import report


def line(update, kinds, names, prefix=""):
    stats = {f"{prefix}num_updates": str(update)}
    for number, name in enumerate(names):
        stats |= {f"{prefix}{kind}/{name}": (number + 1) / update for kind in kinds}
    return json.dumps(stats)


@pytest.fixture
def show(tmp_path, capsys):
    def run(lines, *flags):
        (tmp_path / "log").write_text("\n".join(lines))
        assert report.main([str(tmp_path / "log"), *map(str, flags)]) == 0
        return capsys.readouterr().out

    return run


def test_a_removed_corpus_is_not_among_the_weights_to_paste(show):
    kinds = ["share", "weight"]
    before = [line(update, kinds, ["good", "junk"]) for update in (10, 20)]
    after = line(40, kinds, ["good", "new"])
    pasted = show([*before, after]).partition("# The last weights")[2]
    assert yaml.safe_load(pasted.partition("\n")[2]) == {
        "corpora": {"good": {"weight": 0.025}, "new": {"weight": 0.05}}
    }
    # Resumed from before its first line, the run has no trace of it.
    assert "junk" not in show([*before, line(10, kinds, ["good"])])


def test_names_stay_text(show):
    names = ["a\nb", "\x1b[31m"]
    output = show([line(10, ["weight"], names), line(10, ["bleu"], names, "v\x1b_")])
    assert "\x1b" not in output and "\na\\nb " in output
    pasted = output.partition("# The last weights")[2].partition("\n")[2]
    assert list(yaml.safe_load(pasted)["corpora"]) == names


@pytest.mark.slow
@pytest.mark.parametrize(("count", "rest"), [(8, []), (14, ["(4 others)"])])
def test_every_validation_curve_has_a_name(show, tmp_path, count, rest):
    trained, validated = [f"t{n}" for n in range(count)], ["v0", "v1", "v2"]
    lines = []
    for update in (10, 20, 30):
        lines.append(line(update, ["share", "nll_loss"], trained))
        lines.append(line(update, ["share", "nll_loss"], validated, "valid_"))
    show(lines, "--plot", tmp_path / "run.svg")
    drawn = (tmp_path / "run.svg").read_text()
    legend = re.findall(r"<!-- ([tv]\d+|\(.*\)) -->", drawn)
    assert legend == [*trained[-10:], *validated, *rest]
    assert ("#cccccc" in drawn) == bool(rest)

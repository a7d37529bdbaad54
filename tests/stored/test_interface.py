"""Programs, commands and recipes that follow the manual of 0.3.0 must keep working.

Additions pass. A removal fails, as do a changed default and a moved argument.
"""

import json
from pathlib import Path

import pytest
from stored import interface

from support.corpora import set_up

HERE = Path(__file__).parent
STORED = json.loads((HERE / "499c863/interface.json").read_text())
#: The defaults that were changed on purpose. docs/upgrading.md has the step to take.
CHANGED = {
    # In a process group, these two gave every rank the same batches.
    "fairseq_ext:BatchLoader": ["rank=0", "world_size=1"],
}


def broken_calls(before, now):
    """Return the parameters for which a call that worked before would now differ."""
    positional = before[: before.index("*")] if "*" in before else before
    faults = [
        old
        for at, old in enumerate(before)
        if old != "*"
        and not any(
            new == old
            or new.partition("=")[0] == old  # It has gained a default.
            or (old.startswith("*") and new.count("*") == old.count("*") and new != "*")
            for new in (
                now[at : at + 1] if old in positional and old[:2] != "**" else now
            )
        )
    ]
    is_required = [new for new in now if "=" not in new and not new.startswith("*")]
    return faults + [new for new in is_required if new not in before]


@pytest.mark.parametrize(
    ("now", "faults"),
    [
        (["a", "b=1", "*", "c=2"], []),
        (["a=0", "b=1", "d=3", "c=2", "**more"], []),
        (["a", "b=1"], ["c=2"]),
        (["a", "b=5", "*", "c=2"], ["b=1"]),
        (["a", "*", "b=1", "c=2"], ["b=1"]),
        (["a", "b=1", "*", "c=2", "d"], ["d"]),
    ],
)
def test_the_comparison_lets_only_additions_through(now, faults):
    assert broken_calls(["a", "b=1", "*", "c=2"], now) == faults


def test_every_name_is_there_and_takes_the_same_calls():
    faults = {}
    for path, before in STORED["names"].items():
        try:
            value = interface.named(path)
        except AttributeError:
            faults[path] = "is gone"
            continue
        if before and (broken := broken_calls(before, interface.signature(value))):
            faults[path] = broken
    assert faults == CHANGED


@pytest.mark.parametrize("task", STORED["tasks"])
def test_a_task_keeps_its_flags(task):
    assert set(STORED["tasks"][task]) - set(interface.task_options(task)) == set()


@pytest.mark.parametrize("command", STORED["commands"])
def test_a_command_keeps_its_flags(command):
    found = interface.command_flags(*command.split())
    assert set(STORED["commands"][command]) - set(found) == set()


@pytest.mark.parametrize("tags", ["[source, target]", "m2m", "mbart"])
@pytest.mark.parametrize("release", ["4bdfb90", "499c863"])
def test_every_recipe_key_is_read(release, tags, tmp_path):
    recipe = tmp_path / "mix.yaml"
    text = (HERE / release / "every_key.yaml").read_text()
    recipe.write_text(text.replace("tags: [source, target]", f"tags: {tags}"))
    for language in ("de", "en"):
        symbols = "[de] 1\n[en] 1\n" + (HERE / release / "dict.txt").read_text()
        (tmp_path / f"dict.{language}.txt").write_text(symbols)
    line = f"{tmp_path} --task ext_translation -s de -t en --recipe {recipe}"
    assert set_up(line).cfg.recipe == str(recipe)
    recipe.write_text(text.replace("skip_lines:", "skip_line:"))
    with pytest.raises(ValueError, match="unknown key `skip_line`"):
        set_up(line)

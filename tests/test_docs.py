"""Every example in the manual and in the docstrings is run here."""

import doctest
import importlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import fairseq_ext
from support.commands import PLUGIN, ROBERTA, ROOT, TRANSFORMER, run
from support.corpora import write_pairs
from support.toy_data import write_corpora

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These make an environment, or take minutes; `...` stands for the user's own flags.
NOT_RUN = re.compile(
    r"scripts/test\.sh|ct2-|source |pip install|.*scripts/benchmark|.* \.\.\."
)
TINY = {"transformer": TRANSFORMER, "roberta": ROBERTA}
#: These run at their full size, and must print what they show, and this too.
WALKS = {
    "README.md": (
        r"(?s)\n[56]\d of 60 translations are exactly correct"
        r".*\nD-0\t\S+\tthe children see three red dogs\n"
    ),
    "mixing.md": r"BLEU = ([89]\d|100)\.",
    "own-task.md": r"(?s)nll_loss/scrambled.*\tthe children see three red dogs\n",
    "steering.md": r"crawl: \{weight: 0\.0",
    "tracing.md": r"(?s)skipping 1 update from update 62 on, which drops 16 rows",
    "translation.md": r"\nmean +([89]\d|100)\.",
}
#: These show losses or scores, which differ a little between machines.
WITH_SCORES = ("steering.md", "tracing.md", "translation.md")


def write_toy_data(folder):
    """Make the files that the manual names, with little in them."""
    write_corpora(folder / "data")
    write_pairs(folder / "data-bin", 40)
    (folder / "glove.6B.300d.txt").write_text("w1" + " 0.5" * 300 + "\nw2" + " 1" * 300)
    shutil.copytree(
        ROOT / "scripts/examples/recipes",
        folder,
        dirs_exist_ok=True,
        ignore=lambda _, names: [n for n in names if not n.endswith(".yaml")],
    )


def without_figures(text):
    return re.sub(r"[\d.%\s]+", " ", text)


def without_a_shell(command):
    command = re.sub(r" +# .*", "", command)
    command = command.replace('"$(fairseq-ext path)"', str(PLUGIN))
    command = command.replace("scripts/demo.sh", "fairseq-ext demo")
    if piped := re.match(r'echo "(.*)" \| ([^|]*)', command):
        Path("input").write_text(f"{piped[1]}\n")
        return f"{piped[2]} --input input"
    return command


def run_with_filter(command):
    """Run a command. If its output goes on to a file, let a shell do that part."""
    command, _, rest = command.partition(" | ")
    output = run(command)
    if rest:
        subprocess.run(rest, shell=True, input=output, text=True, check=True)
    return output


def scaled_down(command):
    command = re.sub(r"--sentencepiece \d+", "--sentencepiece 40", command)
    if command.startswith("fairseq-train"):
        model = TINY[re.search(r"--arch (\w+)", command)[1]]
        name, data, flags = command.split(" ", 2)
        return f"{name} {data} {model} {flags} --max-update 1 --num-workers 0 --cpu"
    return f"{command} --max-len-b 3" if "interactive" in command else command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
            ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    # These have tests of their own: two need a model to start from, and one torchrun.
    [
        page
        for page in PAGES
        if page.name not in ("released.md", "speech.md", "pytorch.md")
    ],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    is_walk = page.name in WALKS
    if not is_walk:
        write_toy_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    text, names, output = page.read_text(), {}, ""
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if file := re.match(r"# (\S+\.(py|yaml))\n", code):
            path = tmp_path / file[1]
            if is_walk and path.exists():  # A command has written it.
                assert file[0] + path.read_text() == code
            path.parent.mkdir(exist_ok=True)
            path.write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            for command in code.replace("\\\n", " ").splitlines():
                if not NOT_RUN.match(command):
                    command = without_a_shell(command)
                    output += run_with_filter(
                        command if is_walk else scaled_down(command)
                    ).replace(str(tmp_path), "/home/me")
        else:
            assert language == "text"
            if page.name in WITH_SCORES:
                assert all(
                    without_figures(part) in without_figures(output)
                    for part in code.split("...\n")
                )
            elif is_walk:
                assert code in output
    assert re.search(WALKS.get(page.name, ""), output)


def test_docstring_examples():
    exported = [getattr(fairseq_ext, name) for name in fairseq_ext.__all__]
    modules = {item.__module__ for item in exported if isinstance(item, type)}
    results = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20

"""Every example in the manual and in the docstrings is run here."""

import doctest
import importlib
import random
import re
import shutil

import pytest

import fairseq_ext
from support.commands import PLUGIN, ROBERTA, ROOT, TRANSFORMER, run
from support.corpora import write_pairs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These make an environment, or take minutes; `...` stands for the user's own flags.
NOT_RUN = re.compile(
    r"scripts/(demo|test)\.sh|pip install|.*scripts/benchmark|.* \.\.\."
)
TINY = {"transformer": TRANSFORMER, "roberta": ROBERTA}


def write_toy_data(folder):
    """Make the files that the manual names, with little in them."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefgh", k=4)) for _ in range(50)]

    def lines(count):
        return [" ".join(rng.choices(words, k=rng.randint(3, 9))) for _ in range(count)]

    files = {
        "banking77/test.csv": ["text,category", *(f"{t},{t[0]}" for t in lines(99))]
    }
    for corpus in (
        "multi30k_de-en",
        "ntrex_de-en",
        "tatoeba_de-en",
        "tico19_fr-en",
        "wikitext2_en",
    ):
        for language in corpus.partition("_")[2].split("-"):
            files[f"{corpus}/train.{language}"] = lines(200)
            files[f"{corpus}/valid.{language}"] = lines(2)
    for name, content in files.items():
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "data" / name).write_text("\n".join(content))
    write_pairs(folder / "data-bin", 40)
    (folder / "glove.6B.300d.txt").write_text("w1" + " 0.5" * 300 + "\nw2" + " 1" * 300)
    shutil.copytree(
        ROOT / "scripts/examples/recipes",
        folder,
        dirs_exist_ok=True,
        ignore=lambda _, names: [n for n in names if not n.endswith(".yaml")],
    )


def scaled_down(command):
    command = command.replace('"$(fairseq-ext path)"', str(PLUGIN))
    command = re.sub(r"--sentencepiece \d+", "--sentencepiece 40", command)
    if command.startswith("fairseq-train"):
        model = TINY[re.search(r"--arch (\w+)", command)[1]]
        name, data, flags = command.split(" ", 2)
        return f"{name} {data} {model} {flags} --max-update 1 --num-workers 0 --cpu"
    return f"{command} --max-len-b 3" if "interactive" in command else command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, tmp_path, monkeypatch):
    text = page.read_text()
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles
            ]
    if page.name in ("released.md", "speech.md"):  # Their own tests run these.
        return
    write_toy_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S):
        if file := re.match(r"# (\S+\.(py|yaml))\n", code):
            (tmp_path / file[1]).parent.mkdir(exist_ok=True)
            (tmp_path / file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "sh":
            for command in code.replace("\\\n", " ").splitlines():
                if not NOT_RUN.match(command):
                    run(scaled_down(command))
        else:
            assert language == "text"


def test_docstring_examples():
    exported = [getattr(fairseq_ext, name) for name in fairseq_ext.__all__]
    modules = {item.__module__ for item in exported if isinstance(item, type)}
    results = [doctest.testmod(importlib.import_module(name)) for name in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 20

"""A folder of raw files and a recipe, read as a task would read them."""

import contextlib
import io
import json
import re
import shlex

from fairseq_ext.cli import preview
from support.corpora import set_up

TRANSLATION = "--task ext_translation -s de -t en"


class RawFolder:
    """Its dictionary has every word of the text that was written to it."""

    def __init__(self, path):
        self.path, self._words = path, {"filler"}

    def write(self, files, words=""):
        for name, content in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, str):
                words += " " + content
                content = content.encode()
            (self.path / name).write_bytes(content)
        words = re.sub(r"\\[nr]|\ufeff", " ", words)
        self._words |= {*words.split(), *re.findall(r"\w+", words)}
        entries = "".join(f"{word} 1\n" for word in sorted(self._words))
        for name in ("dict.de.txt", "dict.en.txt", "dict.txt"):
            (self.path / name).write_text(entries, encoding="utf-8")
        return self

    def arguments(self, recipe, flags=TRANSLATION):
        (self.path / "mix.yaml").write_text(recipe, encoding="utf-8")
        folder = shlex.quote(str(self.path))
        return f"{folder} --recipe {folder}/mix.yaml {flags}"

    def task(self, recipe, flags=TRANSLATION, split="train"):
        task = set_up(self.arguments(recipe, flags))
        task.load_dataset(split)
        return task

    def rows(self, recipe, flags=TRANSLATION, split="train"):
        """Return each row's source and target as text."""
        task = self.task(recipe, flags, split)
        text = task.source_dictionary.string
        return [(text(r["source"]), text(r["target"])) for r in task.dataset(split)]

    def preview(self, recipe, flags=TRANSLATION):
        """Return the figures of each split."""
        line = f"{self.arguments(recipe, flags)} --max-tokens 4000 --json"
        with contextlib.redirect_stdout(io.StringIO()) as output:
            assert preview.main(shlex.split(line)) == 0
        return json.loads(output.getvalue())["splits"]

    def counts(self, recipe, flags=TRANSLATION):
        """Return, by corpus, the rows of training and those dropped for each reason."""
        return {
            name: {
                "rows": corpus["rows"],
                **{why: drop["rows"] for why, drop in corpus["drops"].items()},
            }
            for name, corpus in self.preview(recipe, flags)["train"]["corpora"].items()
        }

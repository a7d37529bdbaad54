"""Asking ``fairseq-ext rows`` in this process, and comparing it with real batches."""

import contextlib
import io
import json
from collections import Counter

from fairseq_ext.cli import rows, verify


def printed(command, *arguments):
    """Return a command's exit status and its output."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = command.main(list(map(str, arguments)))
    return status, output.getvalue()


def traced(folder, updates, *flags):
    _, output = printed(rows, folder, "--update", updates, "--json", *flags)
    return [json.loads(line) for line in output.splitlines()]


def verified(folder):
    return printed(verify, folder)


def spelled(dictionary, ids):
    return " ".join(dictionary[token] for token in ids).removesuffix("</s>").strip()


def assert_traced(folder, batches, dictionary, field="source"):
    """``rows`` gives the text that the trainer received. Return what it printed."""
    found = traced(folder, ",".join({str(batch["update"]) for batch in batches}))
    side = "target" if field == "target" else "source"
    assert Counter(
        (r["update"], r["rank"], r["text"][field]) for r in found
    ) == Counter(
        (batch["update"], batch["rank"], spelled(dictionary, row[side]))
        for batch in batches
        for row in batch["rows"]
    )
    return found

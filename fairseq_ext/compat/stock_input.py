"""Refuses input that a model cannot have been trained on, where nothing would mend it.

A stock task applies neither a checkpoint's tokenizer nor its language tags. These
checks need nothing else of this package, which such a process may not have imported.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

#: What tokenizers leave in text: SentencePiece, byte-level BPE, BPE codes, WordPiece.
_MARKS = re.compile(r"\u2581|\u0120|\S@@( |$)|(^| )##\w")
_LANGUAGE_TAG = re.compile(r"__\S+__|\[[a-z]{2,3}([_-]\w+)?\]")
#: The most frequent symbols of a dictionary show whether it holds parts of words.
_SAMPLED_SYMBOLS = 1000
#: A line with no marks is raw if over this share of its words are unknown.
_UNKNOWN_WORDS = 1 / 3
_ADVICE = 'add --user-dir "$(fairseq-ext path)" and the ext_ task'


def expect_input(task: Any, *, pieces: bool, language_tags: bool) -> None:
    """Have a task check that its lines are tokenised, and that its rows are tagged."""
    task._ext_expects = {"pieces": pieces, "language_tags": language_tags}


def _expects(task: Any, what: str) -> bool:
    return bool(getattr(task, "_ext_expects", {}).get(what))


def add_input_checks() -> None:
    from fairseq.hub_utils import GeneratorHubInterface as Hub
    from fairseq.tasks import FairseqTask as Task

    read, binarize = Task.get_interactive_tokens_and_lengths, Hub.binarize

    @functools.wraps(read)
    def read_checked(self: Any, lines: list[str], encode_fn: Any) -> Any:
        if _expects(self, "pieces"):
            # A line that the flags or the task's codec change has been tokenised.
            _check_lines(self, (line for line in lines if encode_fn(line) == line))
        return read(self, lines, encode_fn)

    @functools.wraps(binarize)
    def binarize_checked(self: Any, sentence: str) -> Any:
        if _expects(self.task, "pieces") and self.bpe is None:
            _check_lines(self.task, [sentence])
        return binarize(self, sentence)

    Task.get_interactive_tokens_and_lengths = read_checked
    Hub.binarize = binarize_checked
    Task.valid_step = _with_tag_check(Task.valid_step, sample_at=0)
    Task.inference_step = _with_tag_check(Task.inference_step, sample_at=2)


def _check_lines(task: Any, lines: Iterable[str]) -> None:
    words = task.source_dictionary
    symbols = words.symbols[words.nspecial : _SAMPLED_SYMBOLS]
    # GPT-2's symbols are numbers.
    is_numbered = sum(map(str.isdecimal, symbols)) > len(symbols) / 2
    if not is_numbered and not any(map(_MARKS.search, symbols)):
        return
    for line in lines:
        if _is_raw(line, words):
            advice = "give a --recipe that has its tokenizer"
            raise ValueError(
                f"this model was trained on parts of words, but {line[:80]!r} has not "
                f"been through its tokenizer, and {type(task).__name__} does not apply "
                f"one. Tokenise the input, or "
                f"{advice if hasattr(task, 'ext_card') else _ADVICE}"
            )


def _is_raw(line: str, dictionary: Any) -> bool:
    if _MARKS.search(line):
        return False
    words = [w for w in line.split() if not _LANGUAGE_TAG.fullmatch(w)]
    if any(f"\u2581{word}" in dictionary for word in words):
        return True
    # A rare letter, or a rare id of GPT-2, may be missing from any dictionary.
    unknown = [w for w in words if w not in dictionary and w[1:] and not w.isdecimal()]
    return len(unknown) > _UNKNOWN_WORDS * len(words)


def _with_tag_check(step: Callable[..., Any], sample_at: int) -> Callable[..., Any]:
    @functools.wraps(step)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _expects(self, "language_tags"):
            sample = kwargs["sample"] if "sample" in kwargs else args[sample_at]
            _check_tags(self, sample["net_input"]["src_tokens"])
        return step(self, *args, **kwargs)

    return checked


def _check_tags(task: Any, rows: torch.Tensor) -> None:
    words = task.source_dictionary
    for row in rows.tolist():
        if not any(_LANGUAGE_TAG.fullmatch(words[index]) for index in row):
            raise ValueError(
                "this model was trained with language tags, but its input has none, "
                f"and {type(task).__name__} does not add them. Put them in the input, "
                f"where `fairseq-ext unpack` says, or {_ADVICE}"
            )

"""Keeps a task from giving a model input of a kind that it was not trained on.

A stock task applies neither a checkpoint's tokenizer nor its language tags. So raw text
is refused, and missing tags are added or else refused. This needs nothing else of the
package, which such a process may not have imported.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

#: What tokenizers leave in text: SentencePiece, byte-level BPE, BPE codes, WordPiece.
_MARKS = re.compile(r"\u2581|\u0120|\S@@( |$)|(^| )##\w")
_LANGUAGE_TAG = re.compile(r"__\S+__|\[[a-z]{2,3}([_-]\w+)?\]")
#: The most frequent symbols of a dictionary show whether it holds parts of words.
_SAMPLED_SYMBOLS = 1000
#: A line with no marks is raw if over this share of its words are unknown.
_UNKNOWN_WORDS = 1 / 3
_ADVICE = 'add --user-dir "$(fairseq-ext path)" and the ext_ task'


def expect_input(task: Any, *, pieces: bool, language_tags: Sequence[str] = ()) -> None:
    """Have a task check that its lines are tokenised, and that its rows are tagged."""
    task._ext_expects = {"pieces": pieces, "language_tags": language_tags}


def _expects(task: Any, what: str) -> Any:
    return getattr(task, "_ext_expects", {}).get(what)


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
    Task.valid_step = _with_tags(Task.valid_step, sample_at=0)
    Task.inference_step = _with_tags(Task.inference_step, sample_at=2)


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


def _with_tags(step: Callable[..., Any], sample_at: int) -> Callable[..., Any]:
    @functools.wraps(step)
    def tagged_step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if layout := _expects(self, "language_tags"):
            sample = kwargs["sample"] if "sample" in kwargs else args[sample_at]
            _add_tags(self, layout, sample["net_input"])
        return step(self, *args, **kwargs)

    return tagged_step


def _add_tags(task: Any, layout: Sequence[str], batch: dict[str, Any]) -> None:
    """Put the tags before a batch's sources, in place, unless those have them."""
    from fairseq.data.data_utils import collate_tokens

    words, tokens = task.source_dictionary, batch["src_tokens"]
    rows = [row[row != words.pad()].tolist() for row in tokens]
    has_tag = [any(_LANGUAGE_TAG.fullmatch(words[i]) for i in row) for row in rows]
    if all(has_tag):
        return
    # The layouts m2m and mbart name no side, and need a tag on the target as well.
    languages = [getattr(task.cfg, f"{side}_lang", None) for side in layout]
    tags = [words.index(f"__{language}__") for language in languages]
    if any(has_tag) or words.unk() in tags:
        raise ValueError(
            "this model was trained with language tags, but a row of its input has "
            f"none, and {type(task).__name__} cannot add them. Put them in the input, "
            f"where `fairseq-ext unpack` says, or {_ADVICE}"
        )
    tagged = [tokens.new_tensor([*tags, *row]) for row in rows]
    is_left = task.cfg.left_pad_source
    batch["src_tokens"] = collate_tokens(tagged, words.pad(), left_pad=is_left)
    batch["src_lengths"] = batch["src_lengths"] + len(tags)

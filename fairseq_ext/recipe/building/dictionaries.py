"""Checking that stored ids mean what the task's dictionary says."""

from __future__ import annotations

from fairseq.data import Dictionary

from fairseq_ext.corpus.foreign.layouts import first_difference


def check_same_ids(
    theirs: Dictionary, their_name: str, ours: Dictionary, our_name: str, fix: str
) -> None:
    """Raise if an id of a corpus's dictionary means something else in the task's.

    The names are the subject and the object of "... is not ...", and ``fix`` is the
    sentence that follows.
    """
    at = first_difference(ours, theirs)
    if at is not None:
        found = repr(ours[at]) if at < len(ours) else "missing"
        raise ValueError(
            f"{their_name} is not {our_name}: id {at} is {theirs[at]!r} in the first "
            f"and {found} in the second. {fix}"
        )

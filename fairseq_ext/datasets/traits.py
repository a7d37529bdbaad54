"""What a dataset is like, as one record."""

import dis
import operator
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """Each trait asks more care of whoever reads, so a tree has those of its parts."""

    #: A sample can differ between epochs, if only by its noise.
    samples_vary: bool = False
    #: So can its lengths.
    lengths_vary: bool = False
    #: An index can mean another row altogether.
    rows_vary: bool = False
    #: It may run users' code, so each batch is fetched alone, under its own seed.
    runs_user_code: bool = False
    #: It loads rows for one epoch, so workers must be started again for the next.
    holds_rows: bool = False
    #: A sample's ``id`` is the user's data, and not fairseq's row number.
    own_ids: bool = False
    #: It has no length, and is read from its start.
    unsized: bool = False
    #: Each batch must come from one corpus.
    one_corpus: bool = False
    #: Its weights change by the update, so only our iterator can follow them.
    steered: bool = False

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(*map(operator.or_, self, other))


NEW_ROWS = Traits(samples_vary=True, lengths_vary=True, rows_vary=True)


def comes_from(method: Any, package: str) -> bool:
    # A function made by `exec` may have no module.
    return str(getattr(method, "__module__", "")).startswith(f"{package}.")


def reads_epoch(method: Any) -> bool:
    """Say whether a user's method may read its epoch. This is our only such guess."""
    if method is None or comes_from(method, "fairseq_ext"):
        return False  # Ours state their traits.
    code = getattr(method, "__code__", None)
    if code is None or code.co_argcount < 3:
        return True
    name = code.co_varnames[2]
    used = (step.argval for step in dis.get_instructions(code))
    return any(v == name or (type(v) is tuple and name in v) for v in used)

"""Flags that tell the reader of a dataset what it must take care of."""

import dis
import inspect
import operator
from collections.abc import Callable
from typing import NamedTuple


class Traits(NamedTuple):
    """Flags for readers. A parent's are the OR of its children's and its own."""

    #: A sample can differ between epochs, if only by its noise.
    samples_vary: bool = False
    #: A sample's lengths can differ between epochs.
    lengths_vary: bool = False
    #: An index can stand for another row in each epoch.
    rows_vary: bool = False
    #: A fetch may run users' code, so each batch is fetched alone, under its own seed.
    runs_user_code: bool = False
    #: Rows are loaded for one epoch, so workers must be started again for the next.
    holds_rows: bool = False
    #: A sample's ``id`` is the user's data, and not fairseq's row number.
    own_ids: bool = False
    #: The dataset has no length, and can only be read in order from its start.
    unsized: bool = False
    #: Each batch must come from one corpus.
    one_corpus: bool = False
    #: A mix's weights change between updates, which fairseq's iterator cannot follow.
    steered: bool = False
    #: ``lengths`` leaves out target tokens that the loss ignores, such as a prompt's.
    #: Measuring the samples would count them.
    omits_padding: bool = False

    def __or__(self, other: "Traits") -> "Traits":
        return Traits(*map(operator.or_, self, other))


#: The traits of a dataset that has other rows in each epoch.
NEW_ROWS = Traits(samples_vary=True, lengths_vary=True, rows_vary=True)


def comes_from(method: object, package: str) -> bool:
    """Say whether ``method`` was defined in a module of ``package``."""
    # A function made by `exec` may have no module.
    return str(getattr(method, "__module__", "")).startswith(f"{package}.")


def reads_epoch(method: Callable[..., object] | None) -> bool:
    """Say whether a user's ``method(self, indices, epoch)`` may use its epoch.

    The bytecode is searched for the argument's name. In doubt, the answer is yes.
    """
    if method is None or comes_from(method, "fairseq_ext"):
        return False  # Our own classes declare their traits.
    # Look through decorators that only pass *args on, as torch.no_grad() does.
    function = inspect.unwrap(method, stop=_names_epoch)
    if not _names_epoch(function):
        return True
    code = function.__code__
    name = code.co_varnames[2]
    operands = (step.argval for step in dis.get_instructions(code))
    # Python 3.13 loads two variables in one instruction, whose operand is a tuple.
    return any(v == name or (type(v) is tuple and name in v) for v in operands)


def _names_epoch(function: object) -> bool:
    """Say whether ``function`` has a third positional argument with a name."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_argcount >= 3

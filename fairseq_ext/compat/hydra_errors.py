"""Lets fairseq-hydra-train report an error.

run_and_report (hydra 1.0) passes ``etype=`` to ``traceback.print_exception``, which
lost that name in Python 3.10. So every error would end in a TypeError of hydra's.
"""

import traceback
from typing import Any

from .source import mentions


def report_errors() -> bool:
    """Gives that one module a ``print_exception`` with the old names."""
    if not mentions("hydra._internal.utils", "print_exception(etype="):
        return False
    from hydra._internal import utils

    def print_exception(etype: Any, value: Any, tb: Any) -> None:
        traceback.print_exception(etype, value, tb)

    utils.print_exception = print_exception
    return True

"""Lets ``--task translation_from_pretrained_bart`` run.

In 0.12.2 and main it reads ``self.args``, which its base class has renamed ``cfg``.
"""

import functools
from typing import Any

from ..source import mentions


def restore_mbart_args() -> bool:
    """Give the task ``self.args`` as well."""
    module = "fairseq.tasks.translation_from_pretrained_bart"
    if not mentions(module, "self.args.") or mentions(module, "self.args = "):
        return False
    from fairseq.tasks.translation_from_pretrained_bart import (
        TranslationFromPretrainedBARTTask as Task,
    )

    initialize = Task.__init__

    @functools.wraps(initialize)
    def initialize_with_args(self: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        initialize(self, args, *more, **kwargs)
        self.args = args

    Task.__init__ = initialize_with_args
    return True

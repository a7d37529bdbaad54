"""Tells fairseq's variants apart by their code.

Version numbers cannot: git main still calls itself 0.12.2.
"""

import inspect
from importlib import import_module


def mentions(module_name: str, text: str) -> bool:
    """Say whether the source of a module contains ``text``."""
    try:
        return text in inspect.getsource(import_module(module_name))
    except (ImportError, OSError):
        # This runs in every `import fairseq`, so it must not fail on a version or a
        # fork that lacks the module.
        return False

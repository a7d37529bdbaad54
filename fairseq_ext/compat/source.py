"""Tells fairseq's variants apart by their code.

Version numbers cannot: git main still calls itself 0.12.2.
"""

import inspect
from importlib import import_module


def mentions(module_name: str, text: str) -> bool:
    """Whether the source of a module contains ``text``."""
    try:
        return text in inspect.getsource(import_module(module_name))
    except (ImportError, OSError):
        # We run inside everyone's `import fairseq`, and must not break a version or
        # fork that lacks this module.
        return False

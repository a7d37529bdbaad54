"""Tells fairseq's variants apart by their code.

Version numbers cannot: git main still calls itself 0.12.2.
"""

import inspect
from importlib import import_module


def mentions(module_name: str, text: str) -> bool:
    """Whether the source of a module contains ``text``."""
    module = import_module(module_name)
    return text in inspect.getsource(module)

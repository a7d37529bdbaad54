"""Patches to official fairseq, which docs/versions.md lists.

``repairs`` make it run on today's Python, torch and NumPy. ``corrections`` change three
of its results. ``task_hooks`` adds hooks that only our own tasks use.

This package is also installed as ``_fairseq_ext_compat``, which the start-up hook can
import without importing ``fairseq_ext``. It may thus be loaded twice, so:

- Imports within it are relative.
- That a patch has been applied is recorded on the patched object, not in a global here.
- This file and ``hook.py`` import little, because every Python process runs them.
"""

from .hook import require_fairseq

__all__ = ["require_fairseq"]

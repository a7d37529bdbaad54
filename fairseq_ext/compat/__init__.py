"""What makes official fairseq run on today's Python, torch and NumPy.

docs/versions.md lists the patches. This package is also installed as
``_fairseq_ext_compat``, which the start-up hook can import without importing
``fairseq_ext``. Hence three rules: imports within it are relative, whatever has
been done is recorded on the patched object and not in a global of ours, and this
file and ``hook.py`` stay cheap, because every Python process runs them.
"""

from .hook import require_fairseq

__all__ = ["require_fairseq"]

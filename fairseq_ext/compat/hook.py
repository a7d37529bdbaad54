"""Patches fairseq at the moment it is imported.

fairseq's commands import fairseq before they read ``--user-dir``, and on Python 3.11
that import already fails. So ``fairseq_ext.pth`` calls `install` when Python starts.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # Importing typing would slow the start of every process.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

OFF_SWITCH = "FAIRSEQ_EXT_NO_COMPAT"


def install() -> None:
    """Start watching for the import of fairseq, unless the off switch is set."""
    watching = any(hasattr(finder, "patches_fairseq") for finder in sys.meta_path)
    if not watching and not _switched_off():
        sys.meta_path.insert(0, _Watcher())


def require_fairseq() -> None:
    """Import fairseq and patch it, whether or not the start-up hook has run.

    Raises:
        ImportError: If fairseq is not installed.
    """
    from importlib import import_module
    from importlib.util import find_spec

    spec = find_spec("fairseq")
    # With no origin it is only a folder of that name, such as an uninstalled clone.
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(
            f"fairseq_ext needs fairseq, which is not installed for {sys.executable}. "
            "To install it, run: fairseq-ext setup",
            name="fairseq",
        )
    install()
    import_module("fairseq")
    if not _switched_off():
        _patch_fairseq()


def _switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "") not in ("", "0")


def _patch_fairseq() -> None:
    from .patches import apply_patches

    apply_patches()


class _Watcher:
    """An import finder that asks the other finders, and wraps fairseq's loader."""

    patches_fairseq = True

    def __init__(self) -> None:
        self._defaults_allowed = False

    def find_spec(
        self,
        name: str,
        path: Sequence[str] | None = None,
        target: ModuleType | None = None,
    ) -> ModuleSpec | None:
        if not self._defaults_allowed and _importing_old_hydra():
            self._allow_defaults()
        if name != "fairseq":
            return None
        for finder in sys.meta_path:
            if finder is not self and hasattr(finder, "find_spec"):
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    self._patch_once_loaded(spec)
                    return spec
        return None

    def _allow_defaults(self) -> None:
        self._defaults_allowed = True
        from .repairs.dataclass_defaults import allow_instance_defaults

        allow_instance_defaults()

    def _patch_once_loaded(self, spec: ModuleSpec) -> None:
        from importlib.machinery import SourceFileLoader

        allow_defaults = self._allow_defaults

        class PatchingLoader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                allow_defaults()
                super().exec_module(module)
                _patch_fairseq()

        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = PatchingLoader(spec.loader.name, spec.loader.path)


def _importing_old_hydra() -> bool:
    """Whether the hydra that fairseq pins is being imported ahead of fairseq.

    fairseq-hydra-train does that, and so does every run of pytest, for which hydra
    1.0 registers a plug-in. pytest loads plug-ins with a finder of its own, so the
    name "hydra" never reaches this finder. The modules that hydra imports do.
    """
    return getattr(sys.modules.get("hydra"), "__version__", "").startswith("1.0.")

"""Importing the libraries that only an extra installs."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str, needed_by: str) -> ModuleType:
    """Import an optional dependency, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise ImportError(
            f"{needed_by} needs {package} ({error}). Run `pip install {package}`, or "
            f"install fairseq-ext with the extra [{extra}]"
        ) from error

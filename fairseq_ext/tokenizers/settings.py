# SHIM: use fairseq_ext.tokenizers.spec.
import os

from fairseq_ext.tokenizers.spec import fault_in  # noqa: F401


def is_json(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".json")

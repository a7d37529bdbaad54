"""Lets fairseq and hydra keep dataclass instances as field defaults.

Python 3.11 refuses any unhashable default, which stops fairseq.dataclass.configs
(0.12.2 and main) and hydra.conf (1.0.7) from importing. Turning the defaults into
factories would not do: fairseq's ``hydra_init`` reads ``Field.default``.
"""

import dataclasses
import sys
from typing import Any

_PACKAGES = ("fairseq", "hydra")


def allow_instance_defaults() -> None:
    """Restore Python 3.10's rule, only for classes that those packages define."""
    get_field = vars(dataclasses)["_get_field"]
    if sys.version_info < (3, 11) or hasattr(get_field, "patches_fairseq"):
        return

    def tolerant_get_field(cls: type, name: str, *args: Any, **kwargs: Any) -> Any:
        kind = _refused_default_type(cls, name)
        if kind is None:
            return get_field(cls, name, *args, **kwargs)
        kind.__hash__ = object.__hash__
        try:
            return get_field(cls, name, *args, **kwargs)
        finally:
            kind.__hash__ = None

    vars(tolerant_get_field)["patches_fairseq"] = True
    vars(dataclasses)["_get_field"] = tolerant_get_field


def _refused_default_type(cls: type, name: str) -> Any:
    """Return the type of a default that Python 3.11 would refuse, or None."""
    if str(cls.__module__).partition(".")[0] not in _PACKAGES:
        return None
    default = getattr(cls, name, None)
    if isinstance(default, dataclasses.Field):
        default = default.default
    kind: Any = type(default)
    return kind if kind.__hash__ is None and dataclasses.is_dataclass(kind) else None

"""The patches that are applied once fairseq has been imported."""

import sys
from collections.abc import Callable

from .checkpoints import allow_checkpoint_types
from .fast_path import disable_encoder_fast_path
from .numpy_names import restore_numpy_names

# Each returns whether this environment needed it.
_PATCHES: dict[str, Callable[[], bool]] = {
    "checkpoint-types": allow_checkpoint_types,
    "encoder-fast-path": disable_encoder_fast_path,
    "numpy-names": restore_numpy_names,
}


def apply_patches() -> list[str]:
    """Patches fairseq, once, and returns the names of the patches that it needed."""
    namespace = vars(sys.modules["fairseq"])
    if "_fairseq_ext_patches" not in namespace:
        needed = [name for name, patch in _PATCHES.items() if patch()]
        namespace["_fairseq_ext_patches"] = needed
    return list(namespace["_fairseq_ext_patches"])

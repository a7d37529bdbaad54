"""Gives fairseq the NumPy names that it uses and today's NumPy lacks."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np

from ..overlay import Overlay, overlay
from ..source import mentions


def _percentile(*args: Any, interpolation: Any = "linear", **kwargs: Any) -> Any:
    kwargs.setdefault("method", interpolation)
    return np.percentile(*args, **kwargs)


class _Generator(np.random.Generator):
    def randint(self, *args: Any, **kwargs: Any) -> Any:
        return self.integers(*args, **kwargs)


def _default_rng(seed: Any = None) -> _Generator:
    return _Generator(np.random.default_rng(seed).bit_generator)


def restore_numpy_names() -> bool:
    """Restore each name in the modules that use it, leaving NumPy itself alone."""
    random = Overlay(np.random, {"default_rng": _default_rng})
    compat = SimpleNamespace(long=int)
    # vars(), because asking NumPy for a removed name warns in some versions.
    missing = {"compat", "float", "int"} - vars(np).keys()
    if not hasattr(np.random.Generator, "randint"):
        missing.add("random")
    if "interpolation" not in inspect.signature(np.percentile).parameters:
        missing.add("percentile")
    uses = [
        # TokenBlockDataset._build_slice_indices, for --sample-break-mode eos.
        ("fairseq.data.token_block_dataset", "np.compat.long", "compat", compat),
        # LanguagePairDataset.__init__ and get_buckets, for --num-batch-buckets.
        ("fairseq.data.language_pair_dataset", "np.compat.long", "compat", compat),
        ("fairseq.data.data_utils", "interpolation=", "percentile", _percentile),
        # compute_mask_indices, for wav2vec 2.0's --no-mask-overlap.
        ("fairseq.data.data_utils", "np.int,", "int", int),
        # The same function in main, which calls RandomState's method on a Generator.
        ("fairseq.data.data_utils", "rng.randint(", "random", random),
        # DynamicCRF._compute_normalizer.
        ("fairseq.modules.dynamic_crf_layer", "np.float(", "float", float),
    ]
    needed = False
    for module_name, call, name, value in uses:
        if name in missing and mentions(module_name, call):
            overlay(module_name, "np", **{name: value})
            needed = True
    return needed

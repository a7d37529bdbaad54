"""The patches that are applied once fairseq has been imported."""

import sys
from collections.abc import Callable

from .bart_beams import train_bart_without_beams
from .broadcast import trust_own_ranks
from .checkpoints import allow_checkpoint_types
from .cpu_gather import gather_without_gpu
from .cpu_ranks import allow_ranks_without_gpu
from .cpu_training import start_ranks_on_cpu, wrap_models_on_cpu
from .denoising_options import tolerate_repeated_options
from .empty_bleu import score_empty_hypotheses
from .fast_path import disable_encoder_fast_path
from .hubert_ctc import build_hubert_ctc
from .hydra_errors import report_errors
from .hydra_plugins import restore_find_module
from .large_index import widen_offsets
from .local_rank import accept_local_rank
from .mbart_task import restore_mbart_args
from .numpy_names import restore_numpy_names
from .repeated_ngrams import block_repeated_ngrams
from .task_hooks import add_task_hooks

# Each returns whether this environment needed it.
_PATCHES: dict[str, Callable[[], bool]] = {
    "bart-beams": train_bart_without_beams,
    "broadcast": trust_own_ranks,
    "checkpoint-types": allow_checkpoint_types,
    "cpu-ddp": wrap_models_on_cpu,
    "cpu-gather": gather_without_gpu,
    "cpu-ranks": allow_ranks_without_gpu,
    "cpu-spawn": start_ranks_on_cpu,
    "denoising-options": tolerate_repeated_options,
    "empty-bleu": score_empty_hypotheses,
    "encoder-fast-path": disable_encoder_fast_path,
    "hubert-ctc": build_hubert_ctc,
    "hydra-errors": report_errors,
    "hydra-plugins": restore_find_module,
    "large-index": widen_offsets,
    "local-rank": accept_local_rank,
    "mbart-task": restore_mbart_args,
    "numpy-names": restore_numpy_names,
    "repeated-ngrams": block_repeated_ngrams,
    "task-hooks": add_task_hooks,
}


def apply_patches() -> list[str]:
    """Patches fairseq, once, and returns the names of the patches that it needed."""
    namespace = vars(sys.modules["fairseq"])
    if "_fairseq_ext_patches" not in namespace:
        needed = [name for name, patch in _PATCHES.items() if patch()]
        namespace["_fairseq_ext_patches"] = needed
    return list(namespace["_fairseq_ext_patches"])

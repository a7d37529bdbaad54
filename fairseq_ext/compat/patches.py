"""The patches that are applied once fairseq has been imported, by kind."""

import sys
from collections.abc import Callable

from .corrections import bart_beams, empty_bleu, repeated_ngrams
from .repairs import (
    broadcast,
    checkpoints,
    cpu_ranks,
    denoising_options,
    encoder_fast_path,
    hubert_ctc,
    hydra_models,
    large_index,
    local_rank,
    mbart_task,
    numpy_names,
    old_hydra,
)
from .task_hooks import add_task_hooks

#: Patches by name. Each applies itself if the installed code needs it, and says so.
Patches = dict[str, Callable[[], bool]]

#: These make fairseq run. hook.py applies one more, before fairseq is imported.
REPAIRS: Patches = {
    "broadcast": broadcast.trust_own_ranks,
    "checkpoint-types": checkpoints.allow_checkpoint_types,
    "cpu-ddp": cpu_ranks.wrap_models_on_cpu,
    "cpu-gather": cpu_ranks.gather_without_gpu,
    "cpu-ranks": cpu_ranks.allow_torchrun_without_gpu,
    "cpu-spawn": cpu_ranks.start_ranks_on_cpu,
    "denoising-options": denoising_options.tolerate_repeated_options,
    "encoder-fast-path": encoder_fast_path.disable_encoder_fast_path,
    "hubert-ctc": hubert_ctc.build_hubert_ctc,
    "hydra-errors": old_hydra.report_errors,
    "hydra-models": hydra_models.default_base_layers,
    "hydra-plugins": old_hydra.restore_find_module,
    "large-index": large_index.widen_offsets,
    "local-rank": local_rank.accept_local_rank,
    "mbart-task": mbart_task.restore_mbart_args,
    "numpy-names": numpy_names.restore_numpy_names,
}
#: These change what stock fairseq computes.
CORRECTIONS: Patches = {
    "bart-beams": bart_beams.train_bart_without_beams,
    "empty-bleu": empty_bleu.score_empty_hypotheses,
    "repeated-ngrams": repeated_ngrams.block_repeated_ngrams,
}
#: These serve our own tasks. They go last, as they wrap functions that are repaired.
HOOKS: Patches = {"task-hooks": add_task_hooks}


def apply_patches() -> list[str]:
    """Patch fairseq, once, and return the names of the patches that it needed."""
    namespace = vars(sys.modules["fairseq"])
    if "_fairseq_ext_patches" not in namespace:
        patches = REPAIRS | CORRECTIONS | HOOKS
        needed = [name for name, patch in patches.items() if patch()]
        namespace["_fairseq_ext_patches"] = needed
    return list(namespace["_fairseq_ext_patches"])

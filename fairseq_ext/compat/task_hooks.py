"""Lets a task take part in saving and loading its checkpoints.

In fairseq 0.12.2 and main, a checkpoint names its task and cannot be loaded without
it. A task is never given the trainer, or the checkpoint that training starts from, and
the hub interfaces never ask a task for its tokenizer. These patches add such hooks,
whose methods are at the end of tasks/mixin.py. They do nothing for a task or a
checkpoint that is not ours.
"""

import argparse
import contextlib
import functools
import logging
from collections.abc import MutableMapping
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from .overlay import overlay
from .source import mentions
from .stock_input import add_input_checks, expect_input

logger = logging.getLogger("fairseq_ext")

#: Our entries in a checkpoint's ``task_state``: a task's own values, and the card.
STATE_KEY, CARD_KEY = "fairseq_ext", "fairseq_ext_model"
#: A setting of our tasks: whether it was a checkpoint, and not the user, that named
#: their recipe. The functions of such a recipe are not run.
FROM_CHECKPOINT = "recipe_from_checkpoint"
_starting: ContextVar[Any] = ContextVar("the trainer that is loading", default=None)
_in_hub = ContextVar("whether from_pretrained is loading", default=False)


def add_task_hooks() -> bool:
    """Adds the hooks to the trainer, the checkpoint reader and the hub."""
    if not mentions("fairseq.trainer", '"task_state"'):
        return False
    _hook_trainer()
    _hook_reader()
    _hook_hub()
    _hook_stock_tasks()
    add_input_checks()
    return True


def settings_of(section: Any) -> Any:
    """Returns a section of a checkpoint's settings as a dict that can change it."""
    return vars(section) if isinstance(section, argparse.Namespace) else section


def _hook_trainer() -> None:
    from fairseq.distributed import utils
    from fairseq.tasks import TASK_REGISTRY
    from fairseq.trainer import Trainer

    save, load = Trainer.state_dict, Trainer.load_checkpoint
    broadcast, iterate = utils.broadcast_object, Trainer.get_train_iterator

    @functools.wraps(iterate)
    def get_train_iterator(self: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self.task, "ext_meet_trainer"):
            self.task.ext_meet_trainer(self)
        return iterate(self, *args, **kwargs)

    @functools.wraps(save)
    def state_dict(self: Any) -> Any:
        state = save(self)
        if hasattr(self.task, "ext_complete_checkpoint"):
            self.task.ext_complete_checkpoint(state)
        # A fine-tuned speech model also holds the config of its pretraining task.
        model = state["cfg"].get("model") if isinstance(state["cfg"], dict) else None
        earlier = model.get("w2v_args") if isinstance(model, dict) else None
        if isinstance(earlier, dict) and isinstance(earlier.get("task"), dict):
            task = TASK_REGISTRY.get(earlier["task"].get("_name"))
            if hasattr(task, "ext_name_stock_task"):
                task.ext_name_stock_task(earlier)
        return state

    @functools.wraps(load)
    def load_checkpoint(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _starting.set(self if hasattr(self.task, "ext_start_from") else None)
        try:
            return load(self, *args, **kwargs)
        finally:
            _starting.reset(token)

    @functools.wraps(broadcast)
    def broadcast_object(obj: Any, *args: Any, **kwargs: Any) -> Any:
        received = broadcast(obj, *args, **kwargs)
        _show_to_task(received)  # Only rank 0 has read the file.
        return received

    Trainer.state_dict, Trainer.load_checkpoint = state_dict, load_checkpoint
    Trainer.get_train_iterator = get_train_iterator
    utils.broadcast_object = broadcast_object


def _show_to_task(state: Any) -> None:
    """Gives a task the checkpoint that its trainer is loading, once on each rank."""
    trainer = _starting.get()
    if trainer is not None and isinstance(state, dict) and "model" in state:
        _starting.set(None)
        trainer.task.ext_start_from(state, trainer)


def _hook_reader() -> None:
    from fairseq import checkpoint_utils

    load = checkpoint_utils.torch.load

    def load_and_restore(*args: Any, **kwargs: Any) -> Any:
        state = load(*args, **kwargs)
        if isinstance(state, dict) and isinstance(state.get("cfg"), dict):
            _restore_task(state)
        if isinstance(state, dict):
            _mark_recipe(state.get("args"))
            _mark_recipe((settings_of(state.get("cfg")) or {}).get("task"))
        _show_to_task(state)
        return state

    # Around torch.load, so that load_checkpoint_to_cpu applies its overrides after us.
    overlay("fairseq.checkpoint_utils", "torch", load=load_and_restore)

    overwrite = checkpoint_utils.overwrite_args_by_name

    @functools.wraps(overwrite)
    def overwrite_args_by_name(cfg: Any, overrides: dict[str, Any]) -> None:
        from fairseq.tasks import TASK_REGISTRY

        task = TASK_REGISTRY.get(str(overrides.get("task")))
        if hasattr(task, "ext_take_over"):
            task.ext_take_over(cfg, overrides)
        if overrides.get("recipe"):
            overwrite(cfg, {**overrides, FROM_CHECKPOINT: False})
        else:
            overwrite(cfg, overrides)
            _mark_recipe(cfg.get("task"))  # The task may have become ours only now.

    checkpoint_utils.overwrite_args_by_name = overwrite_args_by_name


def _restore_task(state: dict[str, Any]) -> None:
    """Puts back the task that trained the model, if this process has it."""
    from fairseq.tasks import TASK_REGISTRY

    saved = settings_of(state["cfg"].get("task")) or {}
    task_state = state.get("task_state") or {}
    own = task_state.get(CARD_KEY, {}).get("task", {})
    # A checkpoint of release 0.1.0 has no card: it names our task, and so needs it.
    is_needed = str(saved.get("_name")).startswith("ext_")
    if is_needed or (_in_hub.get() and _needs_us(task_state)):
        name = own.get("_name", saved.get("_name"))
        if name not in TASK_REGISTRY:
            with contextlib.suppress(ImportError):
                import_module("fairseq_ext")
    if own.get("_name") in TASK_REGISTRY:
        saved.update(own)


def _mark_recipe(section: Any) -> None:
    """Notes in a checkpoint's settings that the user has not chosen their recipe."""
    from fairseq.tasks import TASK_REGISTRY
    from omegaconf import DictConfig, open_dict

    saved = settings_of(section)
    if not isinstance(saved, MutableMapping) or "recipe" not in saved:
        return
    tasks = (TASK_REGISTRY.get(str(saved.get(key))) for key in ("_name", "task"))
    if any(hasattr(task, "ext_card") for task in tasks):
        is_config = isinstance(saved, DictConfig)
        with open_dict(saved) if is_config else contextlib.nullcontext():
            saved[FROM_CHECKPOINT] = True


def _needs_us(task_state: dict[str, Any]) -> bool:
    """Whether a stock task would feed the model other input than training did."""
    tags = task_state.get(STATE_KEY, {}).get("language_tags")
    return bool(tags or task_state.get(CARD_KEY, {}).get("text"))


def _hook_hub() -> None:
    from fairseq import hub_utils
    from fairseq.data import encoders
    from fairseq.dataclass.utils import omegaconf_no_object_check
    from omegaconf import open_dict

    load, build = hub_utils.from_pretrained, encoders.build_bpe

    @functools.wraps(load)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        token = _in_hub.set(True)
        try:
            loaded = load(*args, **kwargs)
        finally:
            _in_hub.reset(token)
        task = loaded["task"]
        codec = task.ext_card.codec if hasattr(task, "ext_card") else None
        if codec is None:
            return loaded
        cfg, decoding = loaded["args"], task.ext_card.decoding
        with omegaconf_no_object_check(), open_dict(cfg):
            # RoBERTa's and BART's loaders ask for GPT-2's codes whatever the model.
            if kwargs.get("bpe") not in (None, "gpt2"):
                codec = decoding.as_bpe(build(cfg.bpe))
            elif decoding.splits_words:
                cfg.tokenizer = None
            cfg.bpe = argparse.Namespace(ext_codec=codec)
        return loaded

    @functools.wraps(build)
    def build_bpe(cfg: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(cfg, argparse.Namespace) and hasattr(cfg, "ext_codec"):
            return cfg.ext_codec
        return build(cfg, *args, **kwargs)

    hub_utils.from_pretrained, encoders.build_bpe = from_pretrained, build_bpe


def _hook_stock_tasks() -> None:
    from fairseq.tasks import FairseqTask

    load = FairseqTask.load_state_dict

    @functools.wraps(load)
    def load_state_dict(self: Any, state_dict: dict[str, Any]) -> Any:
        if _needs_us(state_dict):  # Our own tasks remove those entries first.
            tags = state_dict.get(STATE_KEY, {}).get("language_tags", [])
            expect_input(self, pieces=True, language_tags=tags)
            logger.warning(
                "this model was trained with a tokenizer or language tags, and %s "
                "does not read text as training did. Prepare its input, or add "
                '--user-dir "$(fairseq-ext path)" and the ext_ task',
                type(self).__name__,
            )
        return load(self, state_dict)

    FairseqTask.load_state_dict = load_state_dict

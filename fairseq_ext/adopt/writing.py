"""Checking and writing the adopted checkpoint, in a folder that is always removed."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from omegaconf import OmegaConf
from torch.overrides import TorchFunctionMode

from fairseq_ext.cache.folder import NO_ROOM, CacheError
from fairseq_ext.tasks.mixin import RecipeTask

_STAGING_PREFIX = ".adopt"


class _StayOnMeta(TorchFunctionMode):
    """Makes ``Tensor.cpu`` do nothing: init_bert_params calls it on each weight."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.cpu else func(*args, **(kwargs or {}))


def check_fit(task: RecipeTask, cfg: Any, weights: dict[str, Any]) -> None:
    """Raise unless the weights have the shapes of the model that training will build.

    The model is built on the meta device, where it takes no memory.
    """
    with torch.device("meta"), _StayOnMeta(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that such a copy does nothing.
        model = task.build_model(copy.deepcopy(cfg.model))
        shapes = {
            # One-element tensors keep their values: fairseq reads `version` from one.
            name: w.to("meta") if torch.is_tensor(w) and w.numel() > 1 else w
            for name, w in weights.items()
        }
        try:
            model.load_state_dict(shapes, strict=True, model_cfg=cfg.model)
        except RuntimeError as error:
            lines = [line.strip()[:200] for line in str(error).splitlines()]
            raise ValueError(
                f"the weights do not fit --arch {cfg.model._name} in this fairseq: "
                f"{' '.join(lines[1:3] or lines)} Name another with --arch, or the "
                "plugin that has the model with --user-dir"
            ) from error


def write_checkpoint(
    task: RecipeTask, cfg: Any, weights: dict[str, Any], path: Path
) -> None:
    """Write the checkpoint that fairseq's trainer would before its first update."""
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}}
    state = {
        "args": None,
        "cfg": OmegaConf.to_container(cfg, resolve=True, enum_to_str=True),
        "model": weights,
        "criterion": None,
        "optimizer_history": [{**history, "num_updates": 0}],
        "task_state": task.state_dict(),
        "extra_state": {
            "train_iterator": {"version": 2, "epoch": 1, "iterations_in_epoch": 0}
        },
    }
    task.ext_complete_checkpoint(state)
    with open(path, "wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:
            # After a failed write, torch fails again as it closes its archive.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        file.flush()
        os.fsync(file.fileno())


@contextlib.contextmanager
def staging_folder(dest: Path) -> Iterator[Path]:
    """Lend a hidden folder in ``dest``, and remove it however the work ends.

    SIGKILL cannot be caught, so the folders of earlier runs are removed here too.
    """
    created = [folder for folder in (dest, *dest.parents) if not folder.exists()]
    dest.mkdir(parents=True, exist_ok=True)
    for leftover in filter(Path.is_dir, dest.glob(f"{_STAGING_PREFIX}*")):
        # A run that is still going holds the lock in its folder.
        with contextlib.suppress(Timeout), FileLock(leftover / "lock", timeout=0):
            shutil.rmtree(leftover, ignore_errors=True)
    try:
        with (
            _exiting_on(signal.SIGTERM, signal.SIGHUP),
            tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=dest) as name,
            FileLock(Path(name, "lock")),
        ):
            yield Path(name)
    except OSError as error:
        if error.errno not in NO_ROOM or isinstance(error, CacheError):
            raise
        raise OSError(
            f"cannot write in {dest} ({error.strerror}), and nothing was changed. "
            "Make room for a copy of the model, or choose another --dest"
        ) from error
    finally:
        for folder in created:
            with contextlib.suppress(OSError):  # It is not empty, so the work was done.
                folder.rmdir()


@contextlib.contextmanager
def _exiting_on(*signals: signal.Signals) -> Iterator[None]:
    """Turn signals into ``SystemExit``, so that ``finally`` blocks run."""
    # A signal that is ignored, as under nohup, stays so.
    fatal = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)

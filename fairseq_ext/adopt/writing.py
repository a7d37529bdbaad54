"""Writing the adopted checkpoint, once its weights are known to fit its flags."""

from __future__ import annotations

import copy
import warnings
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf
from torch.overrides import TorchFunctionMode


class _NoCopies(TorchFunctionMode):
    """Leaves shapes as shapes: init_bert_params copies each weight to the CPU."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func is torch.Tensor.cpu else func(*args, **(kwargs or {}))


def check_fit(task: Any, cfg: Any, weights: dict[str, Any]) -> None:
    """Load the weights' shapes into the model that training will build."""
    with torch.device("meta"), _NoCopies(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That copying to this device does nothing.
        model = task.build_model(copy.deepcopy(cfg.model))
        shapes = {
            # fairseq reads the version of a model's layout from a tiny tensor.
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


def write_checkpoint(task: Any, cfg: Any, weights: dict[str, Any], path: Path) -> None:
    """Write what fairseq's trainer would before its first update."""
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
    torch.save(state, path)

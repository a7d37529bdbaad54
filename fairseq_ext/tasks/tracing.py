"""Beginning a launch's part of the journal, and deciding which turns it skips."""

from __future__ import annotations

import contextlib
import logging
import os
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.distributed.utils import get_global_rank
from omegaconf import ListConfig

from fairseq_ext.core.watch import Watch, note_opened_files
from fairseq_ext.epochs.epoch import Dealing
from fairseq_ext.epochs.journal import (
    JOURNAL_VERSION,
    Entry,
    Journal,
    journal_name,
    read_journal,
)
from fairseq_ext.epochs.ranks import are_one_job, gathered, together
from fairseq_ext.epochs.skipping import (
    Batching,
    SavedTurns,
    turns_to_skip,
    update_numbers,
)
from fairseq_ext.epochs.turns import Turns
from fairseq_ext.tasks import run
from fairseq_ext.tasks.splits import Splits
from fairseq_ext.tasks.training_files import training_files

logger = logging.getLogger(__name__)

#: Our entry in a checkpoint's ``extra_state``.
_KEY = "fairseq_ext_turns"
_RESET = "--reset-dataloader"


class Tracing:
    """Sets up training's ``Turns``, and saves their count in checkpoints."""

    def __init__(self, splits: Splits) -> None:
        self._splits, self._settings = splits, splits.settings
        self._trainer: Callable[[], Any] = lambda: None
        #: While the trainer is asking for its iterator, the files that it has read. A
        #: task may make other iterators of the same split.
        self._asking: Watch | None = None
        self._watching = contextlib.ExitStack()
        self._saved: SavedTurns | None = None
        self._turns: Turns | None = None
        self._batching: Batching = {}
        self._launch = uuid.uuid4().hex[:16]
        #: The dataset that the journal has the files of, and how many it has had.
        self._dataset: Any = None
        self._loads = 0

    def meet_trainer(self, trainer: Any) -> None:
        """Hear that the trainer is about to load its data, and get its iterator."""
        self._trainer, self._asking = weakref.ref(trainer), Watch()
        note_opened_files()
        self._watching.enter_context(self._asking.collecting())

    def start_from(self, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get("extra_state", {}).get(_KEY)

    def write(self, checkpoint: dict[str, Any]) -> None:
        if (turns := self._turns) is not None:
            saved: SavedTurns = {
                "launch": self._launch,
                "update": self._updates(),
                "turn": turns.taken,
                "skips": _pairs(turns),
                "batching": self._batching,
            }
            checkpoint["extra_state"][_KEY] = saved

    def _updates(self) -> int:
        trainer = self._trainer()  # A program may keep only its iterator.
        return int(trainer.get_num_updates()) if trainer else 0

    @property
    def skipped_updates(self) -> int:
        return self._turns.skipped if self._turns else 0

    def turns_for(
        self, dataset: Any, epoch: int, dealing: Dealing, planned_with: dict[str, str]
    ) -> Turns | None:
        """Return the run's turns, if it is the trainer that asks for an iterator.

        Args:
            planned_with: The settings that the epoch's plan follows from.
        """
        watch, self._asking = self._asking, None
        if watch is None:
            return None
        self._watching.close()
        if self._turns is None:
            self._turns = self._begin(dealing, planned_with)
        if dataset is not self._dataset:  # Sharded data is loaded for each epoch.
            self._dataset, self._loads = dataset, self._loads + 1
            # Binarized files may be read through for their first time here.
            with together(self._splits.world_size, f"hashing files, {self._loads}"):
                if self._turns.journal is not None:
                    files = training_files(self._splits, watch)
                    self._turns.facts["data"] = {"epoch": epoch, "files": files}
        return self._turns

    def keep_files_only(self, dataset: Any) -> None:
        """Note the files of a run whose batches are not ours to plan."""
        if self._asking is not None and self._numbers_to_skip():
            raise ValueError(
                "--skip-updates cannot be honoured, because this task forms its own "
                "batches. Remove it, or give the task a recipe"
            )
        turns = self.turns_for(dataset, 1, Dealing(ranks=self._splits.world_size), {})
        if turns is not None and turns.journal is not None:
            at = {"update": self._updates(), "turn": turns.taken}
            turns.journal.write(Entry({**turns.facts, "at": at}, 1, is_own=True))

    def _numbers_to_skip(self) -> list[int]:
        given = self._settings.get("task", "skip_updates", "")
        is_list = isinstance(given, list | tuple | ListConfig)
        text = ",".join(map(str, given if is_list else [given]))
        return update_numbers(text, "--skip-updates") if text else []

    def _begin(self, dealing: Dealing, planned_with: dict[str, str]) -> Turns:
        get, updates, saved = self._settings.get, self._updates(), self._saved
        if saved and saved["update"] != updates:  # As after --reset-optimizer.
            saved = None
        self._batching = self._batching_of(dealing, planned_with, saved)
        saved = saved or {
            "launch": None,
            "update": updates,
            "turn": updates,
            "skips": [],
            "batching": self._batching,
        }
        folder = get("checkpoint", "save_dir", "")
        path = Path(folder, journal_name(get("checkpoint", "checkpoint_suffix", "")))
        numbers, is_one_job = self._numbers_to_skip(), are_one_job(dealing.ranks)
        skips, journal = {}, None
        with together(self._splits.world_size, "opening the journal"):
            if dealing.rank == 0 or not is_one_job:  # Others may not see the journal.
                earlier = self._from_another_folder(path, saved)
                entries = [*_entries(path), *earlier] if numbers else []
                skips = turns_to_skip(numbers, saved, entries, self._batching)
                if dealing.rank == get_global_rank() == 0 and os.path.isdir(folder):
                    journal = self._opened(path, earlier)
        if is_one_job:
            skips = gathered(skips, dealing.ranks)[0]
        turns = Turns(self._updates, saved["turn"], skips)
        if journal is not None:
            turns.journal, recipe = journal, self._settings.recipe
            turns.facts["launch"] = {
                "version": JOURNAL_VERSION,
                "id": self._launch,
                "parent": saved["launch"],
                "ranks": dealing.ranks,
                "batching": self._batching,
                "skips": _pairs(turns),
                "folder": os.getcwd(),
                "recipe": recipe and recipe.text,
                "has_clips": self._splits.schema.reads_audio,
                "schema": self._splits.schema.planning_state(),
                "flags": run.plain_flags(self._settings.cfg),
            }
        return turns

    def _batching_of(
        self, dealing: Dealing, planned_with: dict[str, str], saved: SavedTurns | None
    ) -> Batching:
        """Return the launch's settings, but for those that each epoch sets anew."""
        get, batching = self._settings.get, dict(planned_with)
        if self._splits.schema.task.has_sharded_data(self._splits.training_name):
            batching = {
                k: v for k, v in batching.items() if not k.startswith("the data of")
            }
        if get("dataset", "update_ordered_indices_seed", False):
            batching["--seed"] = f"{get('common', 'seed', 1)} plus the epoch"
        batching["the number of ranks"] = str(dealing.ranks)
        batching["--update-freq"] = ",".join(map(str, dealing.update_freqs))
        if get("checkpoint", "reset_dataloader", False):
            batching[_RESET] = f"after update {self._updates()}"
        elif saved and _RESET in saved["batching"]:
            batching[_RESET] = saved["batching"][_RESET]
        return batching

    def _opened(self, path: Path, earlier: list[Entry]) -> Journal | None:
        try:
            journal = Journal(path)
        except BlockingIOError as error:
            if not self._settings.get("checkpoint", "no_save", False):
                raise ValueError(
                    f"{error}, and two runs cannot save in one folder. End that run, "
                    "or give this one another --save-dir"
                ) from None
            logger.warning("%s, so this one keeps no journal", error)
            return None
        for entry in earlier:
            journal.write(entry)
        return journal

    def _from_another_folder(self, path: Path, saved: SavedTurns) -> list[Entry]:
        """Return the journal beside the checkpoint, if that is in another folder."""
        resumed = saved["launch"] and run.resumed_path(self._settings.cfg)
        other = Path(resumed).with_name(path.name) if resumed else path
        return [] if other.resolve() == path.resolve() else _entries(other)


def _entries(path: Path) -> list[Entry]:
    return read_journal(path) if path.exists() else []


def _pairs(turns: Turns) -> list[list[int]]:
    return [list(pair) for pair in sorted(turns.skips.items())]

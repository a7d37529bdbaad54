"""The table of a mix, as the training log shows it."""

from __future__ import annotations

import logging
from collections.abc import Callable

from fairseq_ext.core.errors import printable
from fairseq_ext.core.plain_text import plural
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.planning.figures import Figures, few, mix_table

logger = logging.getLogger(__name__)

#: Adds to an epoch's figures what only reading rows can tell, and returns warnings.
Inspection = Callable[[DatasetView, Figures, int], list[str]]


class MixLog:
    """Logs the tables of one split.

    Each record also carries its ``figures``, and ``is_counted``: whether they were
    counted from the batches handed out.
    """

    def __init__(
        self, name: str, units_per_second: float | None, inspect: Inspection
    ) -> None:
        self.name, self.units_per_second = printable(name), units_per_second
        self._inspect = inspect
        self._last: object = None

    def expected(
        self,
        view: DatasetView,
        figures: Figures,
        epoch: int,
        title: str,
        stage: tuple[int, int],
    ) -> None:
        """Log what is to come, unless the stage and the drops are those last logged.

        Args:
            title: Follows the epoch's number in the heading.
            stage: Tells apart the stages of the schedules by epoch and by update.
        """
        state = stage, [corpus["drops"] for corpus in figures.values()]
        if state != self._last:
            self._last = state
            warnings = self._inspect(view, figures, epoch)
            self._table(figures, epoch, title, is_counted=False)
            for warning in few(warnings):
                logger.warning("%s", warning)

    def counted(self, figures: Figures, epoch: int, batches: int, since: str) -> None:
        """Log what a steered epoch gave. ``since`` says so if its start is missing."""
        title = f", as handed out{since}: {plural(batches, 'batch')}"
        self._table(figures, epoch, title, is_counted=True)

    def _table(
        self, figures: Figures, epoch: int, title: str, *, is_counted: bool
    ) -> None:
        logger.info(
            "%s, epoch %d%s\n%s",
            *(self.name, epoch, title, mix_table(figures)),
            extra={"figures": figures, "is_counted": is_counted},
        )

"""The figures of a steered epoch: expected from its quotas, and counted as it runs."""

from __future__ import annotations

import logging

import numpy as np
import torch

from fairseq_ext.core.lengths import BLOCK_ROWS, evenly
from fairseq_ext.core.plain_text import plural
from fairseq_ext.core.quotas import When
from fairseq_ext.core.ragged import offsets_of
from fairseq_ext.epochs.steering.drawing import Drawing
from fairseq_ext.planning.figures import corpus_figures, count_rows, with_all_tokens
from fairseq_ext.planning.mix_log import MixLog
from fairseq_ext.resume.saved import SavedAccount

logger = logging.getLogger(__name__)


class Account:
    """Logs what a steered epoch should give, and counts what all ranks are given."""

    def __init__(self, drawing: Drawing, log: MixLog | None) -> None:
        self._drawing, self._log = drawing, log
        self._names = drawing.view.corpus_names
        self._counts = np.zeros((len(self._names), 4), np.int64)
        #: Of those rows and tokens, the ones that --skip-updates has passed over.
        self._skipped = np.zeros((len(self._names), 2), np.int64)
        self._batches = 0
        #: After a resume from a position without counts, the update they start from.
        self._since: int | None = None
        # A stream has new rows in each epoch, so those not read by its end are lost.
        self._is_read = {
            number: np.zeros(len(member), bool)
            for number, member in enumerate(drawing.mix.children)
            if member.traits.rows_vary
        }

    def expected(self, when: When) -> np.ndarray:
        """Return the counts that an epoch's plan would have, going by mean lengths."""
        drawing, counts = self._drawing, np.zeros_like(self._counts)
        members, quotas = drawing.mix.children, drawing.epoch_quotas(when).tolist()
        firsts = offsets_of([len(member.corpora) for member in members])
        for number, (member, quota) in enumerate(zip(members, quotas, strict=True)):
            size, own = len(member), counts[firsts[number] : firsts[number + 1], :2]
            if quota and len(own) == 1:
                epoch = drawing.epoch if member.traits.rows_vary else 1
                own[0] = quota, round(member.token_moments(epoch)[0] * quota / size)
            elif quota:  # A slice of a mix. Go by some of its rows.
                rows = evenly(size, BLOCK_ROWS)
                found = count_rows(member, rows, drawing.epoch)
                own[:] = (found * (quota / len(rows))).round()
        return counts

    def log_expected(self, when: When, stage: tuple[int, int], batches: int) -> None:
        """Log an epoch as it would be under the weights of the moment."""
        if self._log is None:
            return
        view, epoch, (_, update) = self._drawing.view, self._drawing.epoch, stage
        counts, rate = self.expected(when), self._log.units_per_second
        since = f", from update {update:,}" if update else ""
        title = f"{since}: {plural(batches, 'batch')}; a whole epoch at these weights"
        figures = corpus_figures(view, counts, epoch, rate)
        self._log.expected(view, figures, epoch, title, stage)

    def add(self, rows: np.ndarray, counts: np.ndarray, batches: int) -> None:
        """Add the rows of some batches, with counts of 2 or 4 columns as in a plan."""
        counts = with_all_tokens(counts, self._drawing.view, rows, self._drawing.epoch)
        self._counts[:, : counts.shape[1]] += counts
        self._batches += batches
        for number, is_read in self._is_read.items():
            own = rows % len(self._drawing.view) - self._drawing.starts[number]
            is_read[own[(own >= 0) & (own < len(is_read))]] = True

    def add_skipped(self, rows: np.ndarray) -> None:
        self._skipped += count_rows(self._drawing.view, rows, self._drawing.epoch)

    def log_counted(self) -> None:
        """Log what the epoch has given, now that it has ended."""
        if self._log is None:
            return
        drawing = self._drawing
        view, epoch = drawing.view, drawing.epoch
        unread = np.zeros((len(self._names), 2), np.int64)
        for number, is_read in self._is_read.items() if self._since is None else ():
            rows = np.flatnonzero(~is_read) + drawing.starts[number]
            unread += count_rows(view, rows, epoch)
        rate = self._log.units_per_second
        skipped = {"--skip-updates": self._skipped}
        figures = corpus_figures(
            view, self._counts, epoch, rate, skipped=skipped, unread=unread
        )
        since = (
            "" if self._since is None else f" from the round of update {self._since:,}"
        )
        self._log.counted(figures, epoch, self._batches, since)
        rows, usual = self._counts[:, 0].sum(), len(drawing.mix)
        if drawing.request.one_corpus and not since and 2 * rows < usual:
            logger.warning(
                "epoch %d had only %s of the usual %s rows. With one corpus in each "
                "batch, short rounds make small batches: raise adapt's `every`, or put "
                "the steps of the schedule further apart",
                *(epoch, f"{rows:,}", f"{usual:,}"),
            )

    def log_overdue(self) -> None:
        """Name the corpora that a schedule switched off before their uses were even."""
        for number, name in enumerate(self._drawing.mix.names):
            if rows := self._drawing.cursors.overdue(number):
                logger.warning(
                    "corpus %r is %s short of an even use of its rows, since a resume "
                    "cut a round short. Those come first when it is next drawn from",
                    *(name, plural(rows, "row")),
                )

    def state(self) -> SavedAccount:
        members = self._drawing.mix.names
        saved: SavedAccount = {
            "batches": self._batches,
            "since": self._since,
            "counts": dict(zip(self._names, self._counts.tolist(), strict=True)),
            "read": {
                members[number]: torch.from_numpy(np.packbits(is_read))
                for number, is_read in self._is_read.items()
            },
        }
        if self._skipped.any():
            skipped = self._skipped.tolist()
            saved["skipped"] = dict(zip(self._names, skipped, strict=True))
        return saved

    def restore(self, saved: SavedAccount | None, update: int) -> None:
        """Go on from saved counts. Without any, count from the round in progress."""
        if saved is None:
            self._since = update
            return
        self._batches, self._since = saved["batches"], saved["since"]
        self._counts = np.array([saved["counts"][name] for name in self._names])
        if "skipped" in saved:
            self._skipped = np.array([saved["skipped"][name] for name in self._names])
        for number, is_read in self._is_read.items():
            bits = np.asarray(saved["read"][self._drawing.mix.names[number]], np.uint8)
            is_read[:] = np.unpackbits(bits, count=len(is_read))

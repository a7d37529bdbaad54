"""A stand-in for fairseq's training loop, to drive iterators without a model."""

import io

import torch

from support.corpora import iterator


class Run:
    """The loop of fairseq-train over all ranks, with a count in place of the model."""

    def __init__(
        self, task_for, recipe, ranks=1, freq=1, flags="", saved=None, **options
    ):
        self.freq, self.updates = freq, saved["updates"] if saved else 0
        self.options = {"max_tokens": 100, **options}
        self.tasks = [
            task_for(recipe, f"--update-freq {freq} {flags}") for _ in range(ranks)
        ]
        for task in self.tasks:
            task.ext_meet_trainer(self)
        self._begin(saved["state"]["epoch"] if saved else 1, saved)

    def get_num_updates(self):
        return self.updates

    def _begin(self, epoch, saved=None):
        self.iterators = [
            iterator(
                t, epoch=epoch, num_shards=len(self.tasks), shard_id=n, **self.options
            )
            for n, t in enumerate(self.tasks)
        ]
        for own in self.iterators if saved else ():
            own.load_state_dict(saved["state"])
        self.steps = [own.next_epoch_itr() for own in self.iterators]

    def update(self, overflows=False):
        """Return the batches of the next update: by step, then by rank."""
        if not self.steps[0].has_next():
            self._begin(self.iterators[0].next_epoch_idx)
        batches = [next(own) for _ in range(self.freq) for own in self.steps]
        self.updates += not overflows
        return batches

    def saved(self):
        file = io.BytesIO()
        torch.save(
            {"updates": self.updates, "state": self.iterators[0].state_dict()}, file
        )
        file.seek(0)
        return torch.load(file, weights_only=True)

    @property
    def is_between_rounds(self):
        own = self.saved()["state"]["fairseq_ext"]
        return own.get("position", {}).get("round") is None

    def owed_rows(self):
        """Return (number of the corpus, row) for each row that was put back."""
        corpora = self.saved()["state"]["fairseq_ext"]["steering"]["corpora"]
        owed = [corpus["owed"] for corpus in corpora.values()]
        return [(n, int(row)) for n, rows in enumerate(owed) for row in rows]

    def rest_of_epoch(self):
        """Return the batches from here to the end of the epoch."""
        batches = []
        while self.steps[0].has_next():
            batches += self.update()
        return batches

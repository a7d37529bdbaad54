import pytest
from fairseq import tasks
from fairseq.data.iterators import GroupedIterator

from support.corpora import config, iterator, write_recipe


class Launch:
    """fairseq-train's loop on one rank, with a count in place of the model."""

    def __init__(self, folder, recipe, flags="", saved=None, save_dir="model"):
        (folder / save_dir).mkdir(exist_ok=True)
        path = write_recipe(folder, recipe)
        cfg = config(f"{folder / 'a'} --task ext_translation --recipe {path} {flags}")
        cfg.checkpoint.save_dir = str(folder / save_dir)
        self.task, self.freq = (
            tasks.setup_task(cfg.task),
            cfg.optimization.update_freq[0],
        )
        self.max_tokens = cfg.dataset.max_tokens or 100
        self.updates = saved["updates"] if saved else 0
        if saved:
            self.task.ext_iterators.tracing.start_from(saved)
        if cfg.checkpoint.reset_dataloader:
            saved = None
        self._open(saved["iterator"]["epoch"] if saved else 1, saved)

    def get_num_updates(self):
        return self.updates

    def _open(self, epoch, saved=None):
        self.task.ext_meet_trainer(self)
        self.iterator = iterator(self.task, epoch=epoch, max_tokens=self.max_tokens)
        if saved:
            self.iterator.load_state_dict(saved["iterator"])
        self._groups = GroupedIterator(self.iterator.next_epoch_itr(), self.freq)

    def train(self, turns, overflows=()):
        """Return the targets of each turn. Those at ``overflows`` make no update."""
        found = []
        for turn in range(turns):
            if not self._groups.has_next():
                self._open(self.iterator.next_epoch_idx)
            rows = [
                row for b in next(self._groups) if b for row in b["target"].tolist()
            ]
            found.append([[token for token in row if token != 1] for row in rows])
            self.updates += turn not in overflows
        return found

    def saved(self):
        state = {"updates": self.updates, "iterator": self.iterator.state_dict()}
        state["extra_state"] = {}
        self.task.ext_iterators.tracing.write(state)
        return state


@pytest.fixture
def launch(folder):
    return lambda *args, **options: Launch(folder, *args, **options)

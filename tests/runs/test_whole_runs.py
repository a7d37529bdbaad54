"""Whole runs of random recipes, against a ledger of the uses of every row.

A run trains, validates, resumes on another cluster, skips updates, is traced and has
its recipe or data edited, in any order. RUNS sets how many are tried, as in
``RUNS=2000 pytest tests/runs``.
"""

import itertools
import logging
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from fairseq.logging import metrics
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    rule,
    run_state_machine_as_test,
)

from fairseq_ext.cli.rows import traced_rows
from fairseq_ext.cli.verify import read_run
from fairseq_ext.epochs.steering import probes
from runs import recipes
from runs.ledger import Ledger
from runs.recipes import Corpus, spelled_rows, target_length
from runs.training import Cluster, Training
from support.corpora import assert_same

clusters = st.builds(
    Cluster,
    st.sampled_from([1, 2, 1, 3]),
    st.integers(1, 2),
    st.sampled_from([0] * 7 + [1]),
)
EDITS = ["reorder", "add", "remove", "reweigh", "append", "max_tokens"]


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def take(self):
        records, self.records = self.records, []
        return records


class Scores:
    """Stands in for the probes of ``adapt``, which need a model."""

    has_opinion = True

    def __call__(self, trainer, target, each, key, *args, **options):
        scores = np.random.default_rng(key).normal(size=len(list(each)))
        return (scores if self.has_opinion else scores * np.nan).tolist()


class WholeRun(RuleBasedStateMachine):
    def __init__(self, folder, log, scores, checks, mix=None):
        super().__init__()
        self.mix = mix
        self.folder, self.log, self.scores, self.checks = folder, log, scores, checks
        self.ledger, self.numbers, self.training = Ledger(), itertools.count(), None
        #: The figures that the log gave for each epoch.
        self.tables = {}
        #: The epochs in which a resume has put drawn rows back, each with their corpus.
        self.put_back = set()
        self.save_dir = Path(tempfile.mkdtemp(dir=folder))
        #: All the numbers that --skip-updates has had. Each launch is given them again.
        self.skips = []
        log.take()

    # Steps.

    @initialize(
        data=st.data(),
        cluster=clusters,
        max_tokens=st.sampled_from(recipes.MAX_TOKENS),
        one_corpus=st.sampled_from([False, False, True]),
    )
    def start(self, data, cluster, max_tokens, one_corpus):
        self.mix = self.mix or data.draw(recipes.mixes(self.numbers))
        self.max_tokens, self.one_corpus = max_tokens, one_corpus
        self.launch(cluster, None)
        self.update()

    @rule(updates=st.integers(1, 9), overflows=st.booleans())
    def train(self, updates, overflows):
        for number in range(updates):
            self.update(overflows and not number)

    @rule(
        split=st.sampled_from(["train", "valid"]),
        max_tokens=st.sampled_from([9, 30, 200]),
        max_positions=st.sampled_from([8, 1024]),
    )
    def validate(self, split, max_tokens, max_positions):
        mix = self.mix if split == "train" else None
        for batch in self.training.validate(split, max_tokens, max_positions):
            if batch:
                self.check_batch(batch, max_tokens, mix)
        self.log.take()  # Its tables are not training's.
        self.update()

    @rule(cluster=clusters, tries_an_edit=st.sampled_from([False] * 4 + [True]))
    def resume(self, cluster, tries_an_edit):
        checkpoint, epoch = self.training.checkpoint(), self.training.epoch
        if tries_an_edit and not self.training.is_at_epoch_end:
            self.mix.members.append(Corpus(1, 1, 50, 13, "binarized", None))
            with pytest.raises(ValueError, match=f"middle of epoch {epoch}"):
                self.launch(cluster, checkpoint)
            self.mix.members.pop()
            self.log.take()
        self.launch_and_update(cluster, checkpoint)

    @rule(
        data=st.data(),
        cluster=clusters,
        edits=st.lists(st.sampled_from(EDITS), min_size=1, max_size=2),
    )
    def edit_at_the_epochs_end(self, data, cluster, edits):
        self.finish_epoch()
        checkpoint, before = self.training.checkpoint(), self.kept_rows()
        had_whole_passes = self.is_whole_passes()
        reweighed = {self.edit(kind, data.draw) for kind in edits}
        # The uses of a corpus that has other rows within the limit are counted anew.
        now, corpora = self.kept_rows(), self.mix.corpora()
        restarted = [name for name in now if now[name] != before.get(name, now[name])]
        for name in restarted:
            self.ledger.uses[corpora[name].number].clear()
        text = self.launch_and_update(cluster, checkpoint, reweighed)
        if had_whole_passes or self.is_whole_passes():
            return  # Such a mix counts the rows over the limit too.
        for name in restarted:
            is_resized = len(now[name]) != len(before[name])
            assert (f"corpus {name!r} begins its pass again" in text) == is_resized

    @rule(
        data=st.data(),
        cluster=clusters,
        overflows=st.lists(
            st.sampled_from([False] * 4 + [True]), min_size=1, max_size=8
        ),
    )
    def go_back_and_skip(self, data, cluster, overflows):
        """Train on, then do so again without some updates. The others must recur."""
        checkpoint, epoch = self.training.checkpoint(), self.training.epoch
        self.launch(cluster, checkpoint)
        if self.training.epoch != epoch:
            self.ledger.begin_epoch()
        turns = [
            (self.training.updates + 1, is_dropped, self.update(is_dropped))
            for is_dropped in (*overflows, False)
        ]
        numbers = [n for n, is_dropped, _ in turns[:-1] if not is_dropped]
        new = [n for n in numbers if n not in self.skips and data.draw(st.booleans())]
        self.skips += new
        self.launch(cluster, checkpoint)
        for number, is_dropped, steps in turns:
            if is_dropped or number not in new:
                if self.training.is_at_epoch_end:
                    self.training.next_epoch()
                again = self.next_update(is_dropped)
                assert_same(list(map(list, again)), list(map(list, steps)), ignore=())
        self.checks["skips"] += len(new)
        self.log.take()  # The ledger has met these batches' tables already.

    @rule(data=st.data())
    def trace(self, data):
        numbers = st.integers(1, self.training.updates)
        self.check_rows(sorted(data.draw(st.sets(numbers, min_size=1, max_size=4))))

    def teardown(self):
        if self.training and self.training.updates:
            last = self.training.updates
            self.check_rows(sorted({*range(1, last, 1 + last // 6), last}))

    # What the steps are made of.

    def edit(self, kind, draw):
        """Change the recipe or the data. Return a reweighed mix's prefix, if any."""
        prefix, mix = draw(st.sampled_from(list(self.mix.mixes())))
        member = draw(st.sampled_from(mix.members))
        if kind == "reorder":
            mix.members.append(mix.members.pop(0))
        elif kind == "add":
            place = mix.members.index(member)
            mix.members.insert(place, draw(recipes.corpora(next(self.numbers))))
        elif kind == "remove" and len(mix.members) > 1:
            mix.members.remove(member)
        elif kind == "reweigh":
            member.share = (member.share + 2) % len(recipes.RATIOS)
            return prefix
        elif kind == "append" and getattr(member, "kind", "stream") != "stream":
            member.rows += draw(st.integers(1, 3))
        elif kind == "max_tokens":
            self.max_tokens = draw(st.sampled_from(recipes.MAX_TOKENS))
        return None

    def kept_rows(self):
        corpora = self.mix.corpora().items()
        return {n: c.kept(self.max_tokens) for n, c in corpora if c.kind != "stream"}

    def is_whole_passes(self):
        return all(
            mix.style == "ratios" and recipes.RATIOS[member.share] % 1 == 0
            for _, mix in self.mix.mixes()
            for member in mix.members
        )

    def launch(self, cluster, checkpoint):
        text = recipes.recipe_text(self.mix, self.folder)
        note(f"--max-tokens {self.max_tokens}\n{text}")
        (recipe := self.folder / "mix.yaml").write_text(text)
        data = recipes.files_of(self.folder, 0, 5)
        self.training = Training(
            *(data, recipe, cluster, self.max_tokens, self.one_corpus),
            *(checkpoint, self.save_dir, self.skips),
        )
        metrics.reset()
        assert self.training.corpus_names == list(self.mix.corpora())
        if "position" in self.training.position()["fairseq_ext"]:
            self.put_back |= {(self.training.epoch, name) for name in self.owing()}

    def launch_and_update(self, cluster, checkpoint, reweighed=()):
        """Resume, check what ``adapt`` has kept, and return the log's warnings."""
        before, epoch = self.adapted_weights(), self.training.epoch
        self.launch(cluster, checkpoint)
        if self.training.epoch != epoch:
            self.ledger.begin_epoch()
        warnings = [r.getMessage() for r in self.log.records if r.levelname != "INFO"]
        self.scores.has_opinion = False  # So that no decision moves the weights.
        try:
            self.update()
        finally:
            self.scores.has_opinion = True
        for prefix, now in self.adapted_weights().items():
            kept = [name for name in now if name in before.get(prefix, ())]
            if len(kept) > 1 and prefix not in reweighed:
                old, new = ([w[name] for name in kept] for w in (before[prefix], now))
                assert np.divide(new, sum(new)) == pytest.approx(
                    np.divide(old, sum(old)), rel=1e-3
                ), f"adapt had {before[prefix]}, and now has {now}"
                self.checks["kept weights"] += 1
        return "\n".join(warnings)

    def adapted_weights(self):
        """Return the metrics ``weight/NAME``, by the prefix of their mix."""
        found = {}
        for key, meter in (metrics.get_meters("train_inner") or {}).items():
            prefix, slash, name = key.removeprefix("weight/").rpartition("/")
            found.setdefault(prefix + slash, {})[name] = meter.val
        return found

    def owing(self):
        """Return the names of the corpora with rows that were drawn and put back."""
        steering = self.training.position()["fairseq_ext"].get("steering")
        cursors = steering["corpora"] if steering else {}
        return {name for name, cursor in cursors.items() if len(cursor["owed"])}

    def finish_epoch(self):
        while not self.training.is_at_epoch_end:
            self.update()

    def next_update(self, overflows):
        number, steps = self.training.updates + 1, self.training.update(overflows)
        self.ledger.enter_update(number, steps, self.mix.corpora(), self.folder)
        return steps

    def update(self, overflows=False):
        training = self.training
        if training.is_at_epoch_end:
            training.next_epoch()
            self.ledger.begin_epoch()
        switched_off = self.switched_off()
        steps = self.next_update(overflows)
        for step in steps:
            batches = [batch for batch in step if batch]
            seen = set()
            for batch in batches:
                seen |= self.check_batch(batch, self.max_tokens, self.mix)
                self.check_places(batch)
                self.ledger.enter(batch)
            assert not seen & switched_off
            assert len(seen) <= 1 or not self.one_corpus
        is_at_end = training.is_at_epoch_end
        for record in self.log.take():
            is_final = getattr(record, "is_counted", None) == self.mix.is_steered
            if is_final and record.args[0] == "train":
                self.tables[record.args[1]] = record.figures
        self.check_fairness(is_at_end)
        if is_at_end:
            self.check_epoch()
        return steps

    # Checks.

    def check_rows(self, updates):
        rows = list(traced_rows(read_run(self.save_dir), updates))
        for update in updates:
            self.ledger.check_traced(update, [r for r in rows if r["update"] == update])
        self.checks["traced"] += len(updates)
        self.log.take()

    def switched_off(self):
        """Return the names of the corpora that a weight of 0 now keeps out."""
        updates = self.training.updates + len(self.skips)
        moment, names = (self.training.epoch, updates), self.mix.corpora()
        return {
            name
            for prefix, mix in self.mix.mixes()
            for member, weight in zip(
                mix.members, mix.weights(*moment) or (), strict=False
            )
            for name in names
            if not weight and f"{name}/".startswith(f"{prefix}{member.name}/")
        }

    def check_batch(self, batch, max_tokens, mix):
        """Check the budget, the sides and ``corpus``. Return the batch's corpora."""
        source, target = batch["net_input"]["src_tokens"], batch["target"]
        assert max(source.numel(), target.numel()) <= max_tokens
        assert batch["ntokens"] == (target != 1).sum()
        if mix is None:
            return set()
        corpora = mix.corpora()
        names = [list(corpora)[number] for number in batch["corpus"].tolist()]
        for name, *sides in zip(names, source.tolist(), target.tolist(), strict=True):
            corpus, rows = corpora[name], spelled_rows(sides[1])
            assert {number for number, _ in rows} == {corpus.number}
            if corpus.noise in (None, "join"):
                assert spelled_rows(sides[0]) == rows
            if len(rows) > 1:
                self.check_join(corpus, [row for _, row in rows], max_tokens)
        return set(names)

    def check_places(self, batch):
        """The dataset tells each row's file and line from its ``id``."""
        corpora = {corpus.number: corpus for corpus in self.mix.corpora().values()}
        for index, target in zip(batch["id"], batch["target"].tolist(), strict=True):
            number, row = spelled_rows(target)[0]
            if corpora[number].kind != "stream":
                place = corpora[number].place(self.folder, row)
                assert f"{place} and " in self.training.locate(int(index))
                self.checks["places"] += 1

    def check_join(self, corpus, rows, max_tokens):
        """The rows follow one another, but for any that are over a length limit."""
        assert corpus.noise == "join"
        assert len(rows) <= 4 and rows == sorted(set(rows))
        for skipped in set(range(rows[0], rows[-1])) - set(rows):
            assert target_length(corpus.number, skipped) > min(max_tokens, 8)
        self.checks["joins"] += 1

    def check_fairness(self, is_at_end):
        """Uses are even between rounds, unless a resume has put drawn rows back."""
        if self.mix.is_steered:
            saved = self.training.position()["fairseq_ext"]
            if saved.get("position", {}).get("round") is not None:
                return
        elif not is_at_end:
            return
        owing = self.owing()
        for name, corpus in self.mix.corpora().items():
            if corpus.kind != "stream" and name not in owing:
                self.ledger.check_fair(corpus, self.max_tokens)
                self.checks["steered" if self.mix.is_steered else "plain"] += 1

    def check_epoch(self):
        epoch, corpora = self.training.epoch, self.mix.corpora()
        assert epoch in self.tables or not self.mix.is_steered
        if epoch in self.tables:  # A plain mix's is logged only when it changes.
            self.ledger.check_table(self.tables[epoch], corpora)
            self.checks["tables"] += 1
        if not self.mix.is_steered:
            self.ledger.check_shares(self.mix, epoch)
            self.checks["token shares"] += self.ledger.check_token_shares(
                self.mix, epoch, self.max_tokens
            )
        for name, corpus in corpora.items():
            # The epoch may end before a stream's turn comes again. The table counts the
            # rows that this leaves unused.
            if corpus.kind == "stream" and (epoch, name) not in self.put_back:
                self.ledger.check_window(corpus, epoch)
                self.checks["streams"] += 1


def mix_by_tokens():
    """Its corpora have numbers that no edit will give to another."""
    corpora = [Corpus(n, n, 40 + n, 41, "text", None) for n in range(3)]
    return recipes.Mix(0, 0, "tokens", None, 100, corpora)


@pytest.mark.slow
def test_a_whole_run_agrees_with_the_ledger(tmp_path, monkeypatch):
    log, scores, checks = Log(), Scores(), Counter()
    logger = logging.getLogger("fairseq_ext")
    monkeypatch.setattr(logger, "handlers", [log])
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(probes, "agreements", scores)
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        run_state_machine_as_test(
            lambda: WholeRun(tmp_path, log, scores, checks),
            settings=settings(
                max_examples=int(os.environ.get("RUNS", 20)), stateful_step_count=8
            ),
        )
        # Few random mixes are by tokens and unsteered, so one such is always tried.
        run_state_machine_as_test(
            lambda: WholeRun(tmp_path, log, scores, checks, mix_by_tokens()),
            settings=settings(max_examples=2, stateful_step_count=8),
        )
    finally:
        logger.setLevel(level)
        metrics.reset()
    print(f"checks made: {dict(checks)}")
    # Some checks apply only at some moments. None may have been passed over.
    assert set(+checks) == {
        "plain",
        "steered",
        "tables",
        "streams",
        "joins",
        "places",
        "token shares",
        "kept weights",
        "traced",
        "skips",
    }

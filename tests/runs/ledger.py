"""A count of the uses of every row, kept from the batches alone."""

from collections import Counter, defaultdict

from runs.recipes import DICTIONARY, Mix, spelled_rows, target_length


class Ledger:
    def __init__(self):
        #: By corpus number: each row's uses since the corpus last began its pass anew.
        self.uses = defaultdict(Counter)
        #: By update: each of its rows, as ``fairseq-ext rows`` is to show it.
        self.updates = {}
        self.begin_epoch()

    def begin_epoch(self):
        #: By corpus number, for this epoch: each row's uses, and the target tokens.
        self.epoch_uses, self.epoch_tokens = defaultdict(Counter), Counter()
        self.longest = 0

    def enter(self, batch):
        for target in batch["target"].tolist():
            corpus, row = spelled_rows(target)[0]  # A join is a use of its first row.
            self.uses[corpus][row] += 1
            self.epoch_uses[corpus][row] += 1
            tokens = sum(token != 1 for token in target)
            self.epoch_tokens[corpus] += tokens
            self.longest = max(self.longest, tokens)

    def enter_update(self, update, steps, corpora, folder):
        """Note the rows of an update, in place of any that had its number before."""
        names = {corpus.number: name for name, corpus in corpora.items()}
        found = self.updates[update] = []
        for rank, batch in (pair for step in steps for pair in enumerate(step)):
            sides = (batch["net_input"]["src_tokens"], batch["target"]) if batch else ()
            for source, target in zip(*sides, strict=True):
                rows = spelled_rows(target.tolist())
                name = names[rows[0][0]]
                lines = [(corpora[name].file(folder), row + 1) for _, row in rows]
                text = [DICTIONARY.string(side[side != 1]) for side in (source, target)]
                found.append((rank, name, lines, *text))

    def check_traced(self, update, rows):
        """``rows`` are what the journal gives for an update."""
        found = [
            (
                row["rank"],
                row["corpus"],
                [
                    (p["file"], p["line"] or p["row"])
                    for p in (row, *row.get("others", []))
                ],
                row["text"]["source"],
                row["text"]["target"],
            )
            for row in rows
        ]
        assert sorted(found) == sorted(self.updates[update])

    def rows_in_epoch(self, member):
        corpora = member.corpora().values() if isinstance(member, Mix) else [member]
        return sum(self.epoch_uses[corpus.number].total() for corpus in corpora)

    def tokens_in_epoch(self, member):
        corpora = member.corpora().values() if isinstance(member, Mix) else [member]
        return sum(self.epoch_tokens[corpus.number] for corpus in corpora)

    def check_fair(self, corpus, max_tokens):
        """Each row within the limit is used, and none twice more than another."""
        _check_even(self.uses[corpus.number], corpus.kept(max_tokens), corpus)

    def check_window(self, stream, epoch):
        """A stream's epoch is its next rows, used evenly."""
        window = range((epoch - 1) * stream.rows, epoch * stream.rows)
        _check_even(self.epoch_uses[stream.number], window, stream)

    def check_table(self, figures, corpora):
        """The log's table has the rows and tokens that the epoch's batches had."""
        logged = {}
        for name, own in figures.items():  # The ledger has the skipped batches too.
            skipped = own["drops"].get("--skip-updates", {"rows": 0, "tokens": 0})
            logged[name] = tuple(own[k] + skipped[k] for k in ("rows", "tokens"))
        assert logged == {
            name: (self.rows_in_epoch(corpus), self.epoch_tokens[corpus.number])
            for name, corpus in corpora.items()
        }
        for name, corpus in corpora.items():
            if corpus.kind == "stream":  # Its unused rows never come back.
                unused = corpus.rows - len(self.epoch_uses[corpus.number])
                drops = {**figures[name]["drops"], "--skip-updates": {"rows": 0}}
                assert sum(d["rows"] for d in drops.values()) == unused, name

    def check_shares(self, mix, epoch):
        """In an epoch whose weights are fixed, shares of rows are exact."""
        for _, own in mix.mixes():
            if own.style == "rows":
                weights = own.weights(epoch, 0)
                rows = [self.rows_in_epoch(member) for member in own.members]
                for given, weight in zip(rows, weights, strict=True):
                    assert abs(given - sum(rows) * weight / sum(weights)) < 1

    def check_token_shares(self, mix, epoch, max_tokens):
        """Shares of tokens are as close as whole rows allow. Returns a count."""
        # The next row that a corpus could have given may be longer than any it gave.
        lengths = (
            target_length(corpus.number, row)
            for corpus in mix.corpora().values()
            for row in corpus.kept(max_tokens)
        )
        joined = max_tokens * any(c.noise == "join" for c in mix.corpora().values())
        longest, checked = max(*lengths, min(joined, 36), self.longest), 0
        for _, own in mix.mixes():
            if own.style == "tokens":
                weights = own.weights(epoch, 0)
                tokens = [self.tokens_in_epoch(member) for member in own.members]
                # Each member but one may be a row off.
                margin = max((len(weights) - 1) * longest, 0.005 * sum(tokens))
                for given, weight in zip(tokens, weights, strict=True):
                    assert abs(given - sum(tokens) * weight / sum(weights)) <= margin
                    checked += 1
        return checked


def _check_even(uses, rows, corpus):
    assert uses.keys() <= set(rows), f"{corpus} gave rows that it should not have"
    counts = [uses[row] for row in rows]
    assert max(counts) - min(counts) <= 1, f"{corpus} was used unevenly: {counts}"

import pytest

from fairseq_ext.corpus.uses import Uses
from fairseq_ext.mix.windows import Windows


@pytest.fixture
def uses_alike(monkeypatch):
    """Undoes one correction, to show that nothing else has changed a run's batches.

    Until 0.3.0, all uses of a row in an epoch had the same noise and variant.
    """
    monkeypatch.setattr(Windows, "uses", lambda _, layout, *rest: Uses(layout.epoch))
    monkeypatch.setattr(Windows, "uses_at", lambda _, n, at, epoch, first: Uses(epoch))

"""Lets ``hubert_ctc`` be built on fairseq's main branch.

HubertEncoder.__init__ there reads ``cfg.autoregressive``, which only the settings of
``hubert_seq2seq`` have.
"""

import functools
from typing import Any

from ..source import mentions


class _WithAutoregressive:
    """Settings plus ``autoregressive``. Writes, as of ``w2v_args``, go through."""

    def __init__(self, cfg: Any) -> None:
        is_on = getattr(cfg, "autoregressive", False)
        vars(self).update(_cfg=cfg, autoregressive=is_on)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cfg, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._cfg, name, value)


def build_hubert_ctc() -> bool:
    """Make ``autoregressive`` false where the settings lack it."""
    if not mentions("fairseq.models.hubert.hubert_asr", "not cfg.autoregressive"):
        return False
    from fairseq.models.hubert.hubert_asr import HubertEncoder

    construct = HubertEncoder.__init__

    @functools.wraps(construct)
    def __init__(self: Any, cfg: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, _WithAutoregressive(cfg), *args, **kwargs)

    HubertEncoder.__init__ = __init__
    return True

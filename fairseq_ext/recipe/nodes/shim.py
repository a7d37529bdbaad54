"""SHIM: ``Node.options`` and ``Node(name, kind, where, options)``."""

from __future__ import annotations

from typing import Any


class OldNode(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not args:
            return super().__call__(**kwargs)
        from fairseq_ext.recipe.nodes.kinds import KINDS

        name, kind, where, options, *children = args
        return KINDS[kind].from_keys(
            options, {}, name=name, where=where, children=dict(*children)
        )


class OldOptions(dict[str, Any]):
    def __init__(self, node: Any) -> None:
        self._node = node
        for name, value in node.set_keys().items():
            is_nested = name in ("slice", "filter", "synthetic")
            super().__setitem__(name, value.set_keys() if is_nested else value)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._node, name, value)

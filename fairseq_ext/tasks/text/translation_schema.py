"""The rows of ``ext_translation``: their dictionaries, tags and collation."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

from fairseq_ext.collators import TranslationCollator
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.recipe.building.schema import RecipeCorpus
from fairseq_ext.recipe.nodes import FilesNode, FolderNode, Node, Pair, split_kind
from fairseq_ext.recipe.nodes.maps import PrependStep
from fairseq_ext.recipe.tags import M2M, MBART, mapped_onto_targets, spelt
from fairseq_ext.samples.padding import Collator
from fairseq_ext.tasks import run
from fairseq_ext.tasks.flags import OPTIONS, Options
from fairseq_ext.tasks.schema import TaskSchema
from fairseq_ext.tasks.split_dataset import Split
from fairseq_ext.tasks.text import tagging
from fairseq_ext.transforms import Append, Prepend, Truncate


class TranslationSchema(TaskSchema):
    fields = ("source", "target")
    kinds = ("binarized", "text", "records", "synthetic", "task", "python")
    dictionary_files = ()
    options: ClassVar[Options] = {
        **OPTIONS,
        "prepend_bos": (False, "begin sources and targets with <s>, as BART expects"),
    }
    pair: Pair

    def __init__(self, task: Any, stock_class: Any = None) -> None:
        super().__init__(task, stock_class)
        #: The ids of the language tags that targets have been given.
        self._target_tags: set[int] = set()

    def languages(self) -> Pair:
        return self.cfg.source_lang, self.cfg.target_lang

    def dictionary_name(self, field: str) -> str:
        language = self.pair[field == "target"]
        return str(self.settings.data_folder / f"dict.{language}.txt")

    @property
    def language_tags(self) -> list[str]:
        """The layout of tags: the decoded checkpoint's, or else the recipe's."""
        if self.trained is not None:
            return list(self.trained["language_tags"])
        return self.settings.recipe.language_tags if self.settings.recipe else []

    @property
    def prepends_bos(self) -> bool:
        """Whether ``<s>`` is each source's and each target's tag, as in BART."""
        saved = (self.trained or {}).get("prepend_bos")
        is_set = bool(saved or self.settings.get("task", "prepend_bos"))
        if is_set and self.language_tags:
            raise ValueError(
                "--prepend-bos and `language_tags` each begin the rows. Remove one"
            )
        return is_set

    @property
    def _mapped_tags(self) -> list[str]:
        """The language tags that ``prepend`` maps put, or did put, before targets."""
        saved = (self.trained or {}).get("target_tags", [])
        return sorted({*saved, *self._recipe_tags})

    @cached_property
    def _recipe_tags(self) -> list[str]:
        recipe = self.settings.recipe_if_present
        found = mapped_onto_targets(recipe, self.pair) if recipe else ()
        return [tag for step, tag in found if isinstance(step, PrependStep)]

    def target_tag_ids(self) -> set[int]:
        """Return the ids of the tags that a target has, or that the model may write."""
        layout, dictionary = self.language_tags, self.dictionary("target")
        tags = {self.token("target", tag) for tag in self._mapped_tags}
        if self.prepends_bos:
            tags.add(dictionary.bos())
        if layout not in (M2M, MBART):
            return tags
        tags |= {self._target_tag(self.pair[1]), *self._target_tags}
        if (source := spelt(self.pair[0], layout, dictionary)) in dictionary:
            tags.add(dictionary.index(source))
        return tagging.with_neighbours(tags, dictionary.symbols)

    def _target_tag(self, language: str) -> int:
        symbol = spelt(language, self.language_tags, self.dictionary("target"))
        tag = self.token("target", symbol)
        self._target_tags.add(tag)
        return tag

    def source_tags(self, pair: Pair) -> tuple[list[int], list[int]]:
        """Return the tags that go before a source, and those that go after it."""
        if self.prepends_bos:
            return [self.dictionary("source").bos()], []
        known = self.dictionary("source")
        before, after = (
            [self.token("source", tag) for tag in tags]
            for tags in tagging.source_tags(self.language_tags, pair, known)
        )
        return before, after

    def tagged(self, rows: DatasetView, pair: Pair) -> DatasetView:
        """Add the tags of a corpus's languages, and apply ``--truncate-source``."""
        cfg, layout = self.cfg, self.language_tags
        before, after = self.source_tags(pair)
        if before:
            rows = rows.map(Prepend(before))
        if cfg.truncate_source:
            eos = self.dictionary("source").eos()
            rows = rows.map(Truncate(cfg.max_source_positions - len(after), eos=eos))
        if after:
            rows = rows.map(Append(after, eos=None))
        if self.prepends_bos:
            first = Prepend(self.dictionary("target").bos(), field="target")
            rows = rows.map(tagging.TagTarget(first, None))
        if layout in (M2M, MBART):
            put = Prepend if layout == M2M else partial(Append, eos=None)
            step = put(self._target_tag(pair[1]), field="target")
            fault = None
            if pair[1] != self.pair[1]:
                fault = (
                    f"it has no references to carry the tag of {pair[1]}, so it would "
                    f"be translated into {self.pair[1]}. Decode it with -t {pair[1]}"
                )
            rows = rows.map(tagging.TagTarget(step, fault))
        return rows

    @cached_property
    def _has_two_dictionaries(self) -> bool:
        return bool(self.dictionary("source") != self.dictionary("target"))

    def finish(self, corpus: RecipeCorpus, split: str) -> DatasetView:
        pair, (source, target) = corpus.pair or self.pair, self.pair
        is_crossed = source != target and (pair[0] == target or pair[1] == source)
        node = corpus.node
        # These look their tokens up in the side's dictionary. Any other corpus has ids
        # of its own, which were checked against it.
        is_looked_up = isinstance(node, FilesNode) or (
            isinstance(node, FolderNode) and node.remap
        )
        if is_crossed and is_looked_up and self._has_two_dictionaries:
            raise ValueError(
                f"`pair: {'-'.join(pair)}` would read a language with the other's "
                f"dictionary: the model's source has dict.{source}.txt and its target "
                f"dict.{target}.txt, and they differ. Use one joined dictionary, as "
                "`fairseq-ext vocab` writes, or keep each language on its own side"
            )
        return self.tagged(corpus.rows, pair)

    def collator(self, split: str) -> Collator:
        cfg = self.cfg
        return TranslationCollator(
            self.dictionary("source"),
            left_pad_source=cfg.left_pad_source,
            left_pad_target=cfg.left_pad_target,
            pad_to_multiple=run.setting(cfg, "task", "required_seq_len_multiple", 1),
            start_with_last=self.language_tags == MBART,
        )

    def refused_flags(self, split: str) -> Mapping[str, Any]:
        cfg = self.cfg
        return {
            "--load-alignments": cfg.load_alignments,
            "--num-batch-buckets": cfg.num_batch_buckets,
            # A stock checkpoint may hold this flag, which only training heeds.
            "--upsample-primary": cfg.upsample_primary not in (-1, 1)
            and split_kind(split) not in ("valid", "test"),
        }

    def finish_stock_split(self, rows: DatasetView, split: str) -> DatasetView:
        if not (self.language_tags or self.prepends_bos):
            return rows
        rows = self.tagged(rows, self.pair)
        is_mbart = self.language_tags == MBART
        return rows.collate(self.collator(split)) if is_mbart else rows

    def link_to_stock(self, dataset: Split, node: Node) -> None:
        keys = {node.kind, "split", "pair"}
        is_bare = isinstance(node, FolderNode) and node.set_keys().keys() <= keys
        is_changed = self.language_tags or self.prepends_bos or self.cfg.truncate_source
        dataset.is_as_stock = is_bare and not is_changed

    def own_state(self) -> dict[str, Any]:
        model = self.settings.recipe.tokenizer if self.settings.recipe else None
        return {
            "language_tags": self.language_tags,
            "tokenizer": str(model) if isinstance(model, Path) else None,
            **({"target_tags": self._mapped_tags} if self._mapped_tags else {}),
            **({"prepend_bos": True} if self.prepends_bos else {}),
        }

    def load_own_state(self, state: dict[str, Any]) -> None:
        # In an ensemble, `trained` is the state of the checkpoint before this one.
        is_known = self.trained or self.settings.given_recipe
        given = self.language_tags if is_known else []
        if (given or self.trained) and given != state["language_tags"]:
            raise ValueError(
                f"the checkpoint was trained with the language tags "
                f"{state['language_tags']}, but the recipe or another checkpoint has "
                f"{given}. Remove `language_tags`: decoding takes it from the "
                "checkpoint"
            )
        super().load_own_state(state)

    def compare_own_state(self, state: dict[str, Any]) -> Iterator[str]:
        if state.get("prepend_bos", False) != self.prepends_bos:
            yield (
                "the checkpoint expects <s> before each source and target, but this "
                "run lacks --prepend-bos"
                if state.get("prepend_bos")
                else "the checkpoint was trained without --prepend-bos"
            )
        before = state.get("language_tags", [])
        if before != self.language_tags:
            yield (
                f"the checkpoint was trained with the language tags {before}, but "
                f"this run has {self.language_tags}"
            )

"""Corpus mixing and composable datasets for fairseq.

Importing this package registers the ``ext_*`` tasks.
"""

from fairseq_ext.compat import require_fairseq

require_fairseq()

# ruff: noqa: E402
from fairseq_ext import augment, collators, testing, transforms
from fairseq_ext.augment import AugmentedDataset
from fairseq_ext.collators import (
    ClassificationCollator,
    LanguageModelCollator,
    TranslationCollator,
)
from fairseq_ext.corpus.sources.binarized import BinarizedDataset
from fairseq_ext.corpus.sources.records import Feature, ImageFeature, RecordDataset
from fairseq_ext.corpus.sources.scalar import ScalarDataset
from fairseq_ext.corpus.sources.stream import StreamDataset
from fairseq_ext.corpus.sources.synthetic import SyntheticDataset
from fairseq_ext.corpus.sources.text import TextDataset
from fairseq_ext.corpus.view import DatasetView
from fairseq_ext.corpus.wrapper import Wrapper
from fairseq_ext.datasets.cached import CachedDataset
from fairseq_ext.datasets.collating import CollatingDataset
from fairseq_ext.datasets.concat import ConcatDataset
from fairseq_ext.datasets.filtered import FilteredDataset
from fairseq_ext.datasets.mapped import MappedDataset
from fairseq_ext.datasets.shuffled import ShuffledDataset
from fairseq_ext.datasets.subset import SubsetDataset
from fairseq_ext.datasets.weighted import MixedDataset
from fairseq_ext.datasets.zipped import ZipDataset
from fairseq_ext.formats.vectors import load_word_vectors
from fairseq_ext.loader import BatchLoader
from fairseq_ext.samples.rows import Rows
from fairseq_ext.tasks.opening import open_recipe
from fairseq_ext.tasks.registration import register_recipe_task

__all__ = [
    "AugmentedDataset",
    "BatchLoader",
    "BinarizedDataset",
    "CachedDataset",
    "ClassificationCollator",
    "CollatingDataset",
    "ConcatDataset",
    "DatasetView",
    "Feature",
    "FilteredDataset",
    "ImageFeature",
    "LanguageModelCollator",
    "MappedDataset",
    "MixedDataset",
    "RecordDataset",
    "Rows",
    "ScalarDataset",
    "ShuffledDataset",
    "StreamDataset",
    "SubsetDataset",
    "SyntheticDataset",
    "TextDataset",
    "TranslationCollator",
    "Wrapper",
    "ZipDataset",
    "augment",
    "collators",
    "load_word_vectors",
    "open_recipe",
    "register_recipe_task",
    "testing",
    "transforms",
]

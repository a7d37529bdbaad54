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
from fairseq_ext.datasets.combine.cached import CachedDataset
from fairseq_ext.datasets.combine.collating import CollatingDataset
from fairseq_ext.datasets.combine.mapped import MappedDataset
from fairseq_ext.datasets.combine.zip import ZipDataset
from fairseq_ext.datasets.mixing.concat import ConcatDataset
from fairseq_ext.datasets.mixing.weighted import MixedDataset
from fairseq_ext.datasets.select.filtered import FilteredDataset
from fairseq_ext.datasets.select.shuffled import ShuffledDataset
from fairseq_ext.datasets.select.subset import SubsetDataset
from fairseq_ext.datasets.sources.binarized import BinarizedDataset
from fairseq_ext.datasets.sources.records import Feature, ImageFeature, RecordDataset
from fairseq_ext.datasets.sources.scalar import ScalarDataset
from fairseq_ext.datasets.sources.stream import StreamDataset
from fairseq_ext.datasets.sources.synthetic import SyntheticDataset
from fairseq_ext.datasets.sources.text import TextDataset
from fairseq_ext.datasets.view import DatasetView
from fairseq_ext.datasets.wrapper import Wrapper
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

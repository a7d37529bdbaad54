"""Collators that give the batches of fairseq's stock tasks, padding each field once."""

from fairseq_ext.collators.classification import ClassificationCollator
from fairseq_ext.collators.language_model import LanguageModelCollator
from fairseq_ext.collators.translation import TranslationCollator

__all__ = ["ClassificationCollator", "LanguageModelCollator", "TranslationCollator"]

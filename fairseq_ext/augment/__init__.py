"""Changes to raw text, made before the tokenizer: capitals, typos and the like."""

from fairseq_ext.augment.case import LowerCase, TitleCase, UpperCase
from fairseq_ext.augment.change import Change, FunctionChange
from fairseq_ext.augment.dataset import AugmentedDataset
from fairseq_ext.augment.drawing import Augmentation
from fairseq_ext.augment.punctuation import StripPunctuation
from fairseq_ext.augment.typos import Typos

#: Each change by its name in a recipe.
CHANGES: dict[str, type[Change]] = {
    change.name: change
    for change in (
        UpperCase,
        TitleCase,
        LowerCase,
        StripPunctuation,
        Typos,
        FunctionChange,
    )
}

__all__ = [
    "Augmentation",
    "AugmentedDataset",
    "FunctionChange",
    "LowerCase",
    "StripPunctuation",
    "TitleCase",
    "Typos",
    "UpperCase",
]

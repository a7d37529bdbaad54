from fairseq_ext.epochs.iterator import RecipeIterator as SteeredIterator  # SHIM

__all__ = ["SteeredIterator"]

"""Making a released checkpoint ready for a recipe: ``fairseq-ext adopt``."""

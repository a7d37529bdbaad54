"""The checks before training, which a recipe's ``allow`` can overrule."""

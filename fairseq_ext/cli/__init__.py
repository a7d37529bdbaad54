"""The `fairseq-ext` commands, one module each."""

"""An epoch under fairseq's trainer: its plan, its iterator, and the position in it."""

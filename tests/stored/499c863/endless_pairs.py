"""The endless source that stream.yaml reads."""

import itertools


def pairs(task, split):
    for row in itertools.count():
        words = [f"w{(row * 7 + at * at) % 60}" for at in range(2 + row * 5 % 9)]
        yield {"source": " ".join(words), "target": " ".join(words[::-1])}

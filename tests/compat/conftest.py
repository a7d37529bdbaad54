import random

import pytest

from compat.stock import run


@pytest.fixture(scope="session")
def stock_data(tmp_path_factory):
    """Raw text, binarized as pairs (`pairs`) and as one side (`mono`)."""
    folder = tmp_path_factory.mktemp("stock")
    rng = random.Random(0)
    for name in ("text.de", "text.en"):
        lines = [rng.choices("abcdefgh", k=rng.randint(3, 9)) for _ in range(16)]
        (folder / name).write_text("".join(" ".join(line) + "\n" for line in lines))
    splits = "--trainpref {0} --validpref {0} --testpref {0}".format
    pairs = f"-s de -t en {splits('text')} --joined-dictionary --destdir pairs"
    run("preprocess", pairs, cwd=folder)
    run("preprocess", f"--only-source {splits('text.en')} --destdir mono", cwd=folder)
    return folder

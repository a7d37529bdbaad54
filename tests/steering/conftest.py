import zlib

import pytest

from support.corpora import set_up, write_recipe


@pytest.fixture
def task_for(folder):
    """As the usual one, but fairseq parses each line once: that takes a second."""
    parsed = {}

    def make(recipe, flags=""):
        path = write_recipe(folder, recipe, f"{zlib.crc32(recipe.encode())}.yaml")
        line = f"{folder / 'a'} --task ext_translation --recipe {path} {flags}"
        if line not in parsed:
            parsed[line] = set_up(line)
        return type(parsed[line]).setup_task(parsed[line].cfg)

    return make

import functools

import pytest

from fairseq_ext.cli import adopt as command
from support.corpora import write_recipe
from support.stand_ins import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Returns the folder of a layout's stand-in, which has learnt its toy corpus."""
    return functools.cache(lambda name: release(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def adopt(tmp_path, capsys):
    """Adopts into `start`. Returns the arguments for training, and all that it said."""

    def run(folder, recipe, flags="-s de -t en"):
        recipe = write_recipe(tmp_path, recipe.replace("HERE", str(folder)))
        line = (
            f"{folder}/checkpoint.pt --dict {folder}/dict.txt --recipe {recipe} "
            f"--dest {tmp_path / 'start'} {flags}"
        )
        assert command.main(line.split()) == 0
        out, err = capsys.readouterr()
        training = out.splitlines()[-1].removeprefix("fairseq-train ")
        return training.replace(' --user-dir "$(fairseq-ext path)"', ""), out + err

    return run

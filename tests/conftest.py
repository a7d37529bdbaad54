import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# The models are tiny, and the suite already runs on every core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    # The longest first, so that neither core is left waiting at the end.
    items.sort(key=lambda item: item.path.name != "test_real_corpora.py")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAIRSEQ_EXT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def private_working_folder(tmp_path_factory):
    """fairseq's default --save-dir is relative, and two runs cannot share one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real corpora are not beside this checkout")
    return folder


@pytest.fixture
def folder(tmp_path):
    """Three binarized corpora, a, b and c, whose rows spell the seeds 0, 1 and 2."""
    from support.corpora import write_pairs

    for seed, (name, rows) in enumerate({"a": 120, "b": 40, "c": 200}.items()):
        write_pairs(tmp_path / name, rows, seed)
    return tmp_path


@pytest.fixture
def task_for(folder):
    """Sets up ext_translation on a recipe's text, with corpus a as the data folder."""
    from support.corpora import set_up, write_recipe

    def make(recipe, flags=""):
        path = write_recipe(folder, recipe)
        return set_up(f"{folder / 'a'} --task ext_translation --recipe {path} {flags}")

    return make

"""What release 4bdfb90 (0.2.0) stored must give the same batches, with nothing built.

record.py made the folder of that name by running the release. Never edit it to pass.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from stored import runs

RELEASE = Path(__file__).parent / "4bdfb90"
POSITIONS = torch.load(RELEASE / "positions.pt", weights_only=True)
RESULTS = json.loads((RELEASE / "results.json").read_text())


@pytest.fixture
def copy(tmp_path, monkeypatch):
    folder = Path(shutil.copytree(RELEASE, tmp_path / "run"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(folder / "cache"))
    return folder


def written(cache):
    """Return the time at which each entry's oldest file was written."""
    return {
        f"{entry.parent.name}/{entry.name}": min(
            file.stat().st_mtime_ns for file in entry.iterdir()
        )
        for entry in runs.entries(cache)
    }


@pytest.fixture
def built(copy):
    """Gives the entries of the cache that the test has added or made again."""
    before = written(copy / "cache")
    return lambda: sorted(dict(written(copy / "cache").items() - before.items()))


def test_the_stored_cache_has_every_kind_of_entry():
    assert {entry.parent.name for entry in runs.entries(RELEASE / "cache")} == {
        *("arrays", "checks", "digests", "hashes", "joined", "lines", "manifests"),
        *("selections", "tables", "tokenizers", "tokens"),
    }


@pytest.mark.parametrize("ranks", [2, 1])
@pytest.mark.parametrize("name", POSITIONS)
def test_a_position_resumes_to_the_same_batches(name, ranks, built):
    stored = POSITIONS[name]
    expected = stored["following"][ranks]
    found, _ = runs.play(stored["run"], len(expected), ranks, stored["state"])
    assert found == expected
    assert built() == []


@pytest.mark.parametrize("run", runs.RUNS)
def test_a_new_run_on_an_empty_cache_gives_the_same_batches(run, copy):
    shutil.rmtree(copy / "cache")
    stored = POSITIONS[run]
    expected = stored["opening"] + stored["following"][2]
    assert runs.play(run, len(expected), 2)[0] == expected


def test_cleaning_again_reuses_the_hashes(copy, built):
    shutil.rmtree(copy / "cache/v1/selections")
    expected = POSITIONS["cleaned"]["opening"]
    assert runs.play("cleaned", len(expected), 2)[0] == expected
    assert {name.partition("/")[0] for name in built()} == {"selections"}


def test_the_loader_gives_the_same_batches(built):
    assert runs.loader_batches() == RESULTS["loader"]
    assert built() == []


@pytest.mark.slow
def test_the_trainer_resumes_the_checkpoint_in_mid_round(built):
    assert runs.resume_training() == RESULTS["checkpoint"]["training"]
    assert built() == []


@pytest.mark.slow
def test_the_card_gives_the_tokenizer_and_the_tags(copy, built):
    (copy / "pieces/spm.model").unlink()
    (copy / "adapt.yaml").unlink()
    assert runs.encode_with_checkpoint() == RESULTS["checkpoint"]["encoded"]
    assert built() == []


@pytest.mark.slow
def test_the_card_refuses_another_dictionary(copy):
    for path in copy.glob("pieces/dict.*.txt"):
        first, second, *rest = path.read_text("utf-8").splitlines(keepends=True)
        path.write_text("".join([second, first, *rest]), "utf-8")
    with pytest.raises(ValueError, match="line 1: the checkpoint was trained with"):
        runs.encode_with_checkpoint()

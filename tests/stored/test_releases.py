"""What 4bdfb90 (0.2.0) and 499c863 (0.3.0) stored must give the same batches today.

record.py made the folders of those names by running each release. Never edit them to
pass. Every test starts on an empty cache.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from stored import runs

HERE = Path(__file__).parent
RELEASES = ["4bdfb90", "499c863"]
POSITIONS = {
    (release, name): stored
    for release in RELEASES
    for name, stored in torch.load(
        HERE / release / "positions.pt", weights_only=True
    ).items()
}
LOADERS = torch.load(HERE / "499c863/loaders.pt", weights_only=True)
#: The runs that use a row with noise twice in an epoch, or variants in part of a pass.
#: For each, whether that touches the rest of the epoch in which it stopped.
CORRECTED = {
    ("4bdfb90", "tokens"): True,
    ("4bdfb90", "steered"): True,
    ("4bdfb90", "steered, with rows owed"): False,
    ("499c863", "noise_at_ratio_3"): True,
    ("499c863", "augment_at_a_quarter"): False,
}


@pytest.fixture
def copy(release, tmp_path, monkeypatch):
    """Makes a copy of the release's folder the working directory."""
    folder = Path(shutil.copytree(HERE / release, tmp_path / "run"))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FAIRSEQ_EXT_CACHE", str(folder / "cache"))
    modules = [path.stem for path in folder.glob("*.py")]
    yield folder
    for module in modules:  # Or the next test would get this copy's.
        sys.modules.pop(module, None)


def results(release):
    return json.loads((HERE / release / "results.json").read_text())


@pytest.mark.parametrize("ranks", [2, 1])
@pytest.mark.parametrize(("release", "name"), POSITIONS)
def test_a_position_resumes_to_the_same_batches(release, name, ranks, copy, request):
    if (release, name) in CORRECTED:
        request.getfixturevalue("uses_alike")
    stored = POSITIONS[release, name]
    expected = stored["following"][ranks]
    found, _ = runs.play(stored["run"], len(expected), ranks, stored["state"])
    assert found == expected


@pytest.mark.parametrize(
    ("release", "run"), [key for key in POSITIONS if "opening" in POSITIONS[key]]
)
def test_a_new_run_gives_the_same_batches(release, run, copy, request):
    if (release, run) in CORRECTED:
        request.getfixturevalue("uses_alike")
    stored = POSITIONS[release, run]
    expected = stored["opening"] + stored["following"][2]
    assert runs.play(run, len(expected), 2)[0] == expected


@pytest.mark.parametrize("ranks", [2, 1])
@pytest.mark.parametrize(("release", "name"), CORRECTED)
def test_a_corrected_epoch_goes_on_only_if_its_rows_stay(release, name, ranks, copy):
    stored = POSITIONS[release, name]
    run, state = stored["run"], stored["state"]
    if CORRECTED[release, name]:
        with pytest.raises(
            ValueError, match=r"(?s)0\.3\.0.*new noise.*--restart-epoch"
        ):
            runs.start(run, ranks, state)
        epochs = runs.start(run, ranks, state, "--restart-epoch")
        assert len(list(epochs.next_epoch_itr())) == len(epochs)
        assert epochs.epoch == state["epoch"]
    else:
        rest = list(
            map(runs.fingerprint, runs.start(run, ranks, state).next_epoch_itr())
        )
        assert rest == stored["following"][ranks][: len(rest)] != []


@pytest.mark.parametrize("release", ["4bdfb90"])
def test_the_loader_gives_the_same_batches(release, copy, uses_alike):
    assert runs.loader_batches() == results(release)["loader"]


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("release", ["499c863"])
def test_a_loader_resumes_to_the_same_batches(name, copy):
    stored = LOADERS[name]
    for ranks, expected in stored["following"].items():
        found, _ = runs.play_loader(name, len(expected), ranks, stored["state"])
        assert found == expected
    unbroken = stored["opening"] + stored["following"][2]
    assert runs.play_loader(name, len(unbroken), 2)[0] == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_trainer_resumes_the_checkpoint_in_mid_round(release, copy):
    assert runs.resume_training() == results(release)["checkpoint"]["training"]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_card_gives_the_tokenizer_and_the_tags(release, copy, monkeypatch):
    # The card of 499c863 also holds the module of the recipe's `preprocess`.
    monkeypatch.setenv("FAIRSEQ_EXT_TRUST_CHECKPOINT", "1")
    for path in [copy / "pieces/spm.model", copy / "adapt.yaml", *copy.glob("*.py")]:
        path.unlink()
    assert runs.encode_with_checkpoint() == results(release)["checkpoint"]["encoded"]


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_the_card_refuses_another_dictionary(copy):
    for path in copy.glob("pieces/dict.*.txt"):
        first, second, *rest = path.read_text("utf-8").splitlines(keepends=True)
        path.write_text("".join([second, first, *rest]), "utf-8")
    with pytest.raises(ValueError, match="line 1: the checkpoint was trained with"):
        runs.encode_with_checkpoint()

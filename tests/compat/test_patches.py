"""The patches that no stock run reaches, and the limits of those that one does."""

import argparse
import fractions
import pickle
import zipfile

import numpy as np
import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.data import data_utils
from fairseq.logging.meters import StopwatchMeter
from fairseq.modules import DynamicCRF
from omegaconf import OmegaConf

from fairseq_ext.compat import require_fairseq
from fairseq_ext.compat.patches import apply_patches


def save(path, payload):
    history = {"criterion_name": "", "optimizer_name": "", "num_updates": 0}
    state = {
        "model": {},
        "optimizer_history": [{**history, "lr_scheduler_state": {}}],
        "extra_state": {"train_iterator": {}},
        "payload": payload,
    }
    torch.save(state, path)
    return path


def load(path):
    return checkpoint_utils.load_checkpoint_to_cpu(str(path))["payload"]


def rename_module(path, old, new):
    """Rewrites a checkpoint as a library with another layout would have saved it."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old.encode(), new.encode()))
    return path


@pytest.mark.parametrize(
    "payload", [fractions.Fraction(1, 3), np.array([None], dtype=object)], ids=repr
)
def test_a_checkpoint_with_an_unlisted_type_is_refused(tmp_path, payload):
    with pytest.raises(pickle.UnpicklingError, match="Weights only load failed"):
        load(save(tmp_path / "model.pt", payload))


def test_the_allow_list_is_left_as_the_user_set_it(tmp_path, request):
    path = save(tmp_path / "model.pt", [argparse.Namespace(), fractions.Fraction(1)])
    # The block below removes Namespace from the list, and later tests need it there.
    request.addfinalizer(
        lambda: torch.serialization.add_safe_globals([argparse.Namespace])
    )
    with torch.serialization.safe_globals([argparse.Namespace, fractions.Fraction]):
        before = set(torch.serialization.get_safe_globals())
        assert load(path) == [argparse.Namespace(), 1]
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.filterwarnings("ignore:numpy.core")
def test_arrays_saved_under_numpy_1_load(tmp_path):
    path = save(tmp_path / "model.pt", [np.arange(3), np.float32(0.5)])
    array, scalar = load(rename_module(path, "numpy._core.", "numpy.core."))
    assert (array.tolist(), scalar) == ([0, 1, 2], 0.5)


def test_meters_saved_by_old_releases_load(tmp_path):
    path = save(tmp_path / "model.pt", StopwatchMeter())
    meter = load(rename_module(path, "fairseq.logging.meters", "fairseq.meters"))
    assert isinstance(meter, StopwatchMeter)


def test_options_saved_as_omegaconf_nodes_load(tmp_path):
    options = {"model": {"name": "a", "layers": [1, 2.5, True, None]}}
    assert load(save(tmp_path / "model.pt", OmegaConf.create(options))) == options


def test_masks_that_may_not_overlap():
    mask = data_utils.compute_mask_indices((2, 50), None, 0.4, 2, no_overlap=True)
    assert mask.shape == (2, 50) and mask.any()


def test_bucket_boundaries_are_lengths_that_occur():
    assert data_utils.get_buckets([1, 2, 10, 20], 2).tolist() == [2, 20]


def test_crf_gives_a_log_likelihood():
    targets = torch.tensor([[1, 2, 3]])
    crf = DynamicCRF(5, low_rank=2, beam_size=3)
    assert crf(torch.zeros(1, 3, 5), targets, targets > 0).item() < 0


def test_numpy_and_torch_themselves_are_untouched():
    assert "int" not in vars(np)
    assert np.percentile.__module__.startswith("numpy")
    assert torch.load.__module__ == "torch.serialization"


def test_patches_are_applied_once():
    before = apply_patches(), checkpoint_utils.torch, data_utils.np
    require_fairseq()
    assert (apply_patches(), checkpoint_utils.torch, data_utils.np) == before

"""``score`` and ``translate`` use the GPU, and agree there with the CPU."""

import pytest
import torch

from support.by_line import ENGLISH, GERMAN, Project

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("gpu"),
    pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no GPU"),
]


def test_the_gpu_gives_the_cpus_scores_and_translations(tmp_path_factory, tmp_path):
    place = Project(tmp_path_factory.mktemp("project")).at(tmp_path)
    place.write(crawl_de=GERMAN, crawl_en=ENGLISH)
    recipe = "train: {text: crawl}"
    on_cpu = torch.tensor(place.scores(recipe, "--cpu"))
    for flags, tolerance in ("", 1e-3), ("--fp16", 3e-2):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        on_gpu = torch.tensor(place.scores(recipe, flags))
        assert torch.cuda.max_memory_allocated() > before
        assert torch.allclose(on_gpu, on_cpu, atol=tolerance)
        assert place.translations(recipe, flags) == ENGLISH

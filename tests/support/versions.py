"""Telling fairseq's git main from release 0.12.2, whose number it still has."""

import pytest
from fairseq.tasks import denoising


def skip_on_git_main(reason):
    if hasattr(denoising, "DenoisingConfig"):
        pytest.skip(f"on fairseq's git main, {reason}")

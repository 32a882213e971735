import os

import pytest

from slimecp.cpu.scheduling import avoid_preemption_on_wakeup
from slimecp.cpu.transformers import use_torch_kernels

# Ranks are forked from this process, and a thread pool does not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
avoid_preemption_on_wakeup()
use_torch_kernels()  # before any test file imports one of transformers' models


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint(family, **options)` writes each distinct tiny model once."""
    from harness.models import tiny_checkpoint

    made = {}

    def get(family, **options):
        key = repr((family, options))
        if key not in made:
            made[key] = tiny_checkpoint(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return get

import pytest

from harness.shapes import qwen35_shapes
from slimecp.config import parse_config


@pytest.fixture(scope="session")
def configure(tmp_path_factory):
    folder = qwen35_shapes(tmp_path_factory.mktemp("shapes"), "0.8B")
    base = ["--hf-checkpoint", str(folder), "--actor-num-gpus-per-node", "1"]
    return lambda flags="": parse_config([*base, *flags.split()], "plan")

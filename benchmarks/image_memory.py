"""The first stage of the reference job trains Qwen3.5-27B and its vision tower on the null GPU.

python -m benchmarks.image_memory [FLAGS]

One sample of 128K tokens has 100 images of a megapixel, and another starts with an image of 16 megapixels.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.tables import table
from harness import null_gpu
from harness.shapes import REFERENCE_JOB, qwen35_shapes
from slimecp.config import parse_config
from slimecp.config.tower import VISION_SPEC
from slimecp.planner.estimate import GIB, Estimator
from slimecp.planner.plan import DEFAULT_CARD

_STEP = "--colocate --rollout-batch-size 2 --n-samples-per-prompt 2 --global-batch-size 4 --num-rollout 1"


def first_stage(config):
    from harness.null_gpu.trainer_rehearsal import rehearse_trainer

    seen = rehearse_trainer(config, iterations=1, weights=False)
    training = seen.memory["training"]
    return {
        "GiB allocated": training.allocated / GIB,
        "planned": training.planned / GIB,
        "reserved": training.reserved / GIB,
        "plan's peak, with allowances": Estimator(config, DEFAULT_CARD).peak(config, 131072) / GIB,
        "faults": "; ".join(seen.faults),
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        model = qwen35_shapes(Path(folder), "27B")
        flags = [*f"{REFERENCE_JOB} {_STEP} --hf-checkpoint {model} --spec".split(), *VISION_SPEC, *sys.argv[1:]]
        row = null_gpu.call(first_stage, parse_config(flags, "plan"), compile_kernels=False, timeout=1800)
    print(table([row]))
    return int(bool(row["faults"]))


if __name__ == "__main__":
    from benchmarks import image_memory  # the null GPU's process finds functions by their module's name

    sys.exit(image_memory.main())

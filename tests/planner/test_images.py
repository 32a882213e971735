"""The plan of a job with images. The rehearsal's row compares it with an allocator."""

import pytest

from harness.shapes import REFERENCE_JOB
from slimecp.config.tower import VISION_SPEC
from slimecp.planner.estimate import GIB, Estimator
from slimecp.planner.tower import recomputed_blocks
from slimecp.planner.workload import Workload

IMAGES = f"--spec {' '.join(VISION_SPEC)}"
TOWER_PARAMETERS = 460_730_096  # of the 27B, as transformers builds it


def stages(config):
    return Estimator(config, 80 * GIB).stages(config, Workload.of(config, 131072))


def test_the_first_stage_holds_the_tower_and_the_reference_job_fits(config_for):
    config = config_for("27B", REFERENCE_JOB, IMAGES)
    (first, last), (text_first, text_last) = stages(config), stages(config_for("27B", REFERENCE_JOB))
    assert "images" not in text_first.phases | last.phases
    assert last.phases["backward"].tensors == text_last.phases["backward"].tensors
    with_tower, without = first.phases["backward"], text_first.phases["backward"]
    assert with_tower.weights - without.weights == 2 * TOWER_PARAMETERS
    assert with_tower.gradients - without.gradients == 4 * TOWER_PARAMETERS
    assert with_tower.optimizer - without.optimizer == pytest.approx(12 * TOWER_PARAMETERS / 8)
    assert first.peak < 80 * GIB
    room = first.phases["images"].working
    assert recomputed_blocks(config, 4096, room) == 0 < recomputed_blocks(config, 16384, room)


@pytest.mark.parametrize(
    ("text", "images", "most"),
    [("", "--freeze-params-name-list visual", 0), ("--lora-rank 8 --target-modules all-linear", "", 0.01)],
)
def test_a_frozen_tower_has_no_gradient_and_an_adapted_one_little(config_for, text, images, most):
    first, plain = (stages(config_for("27B", REFERENCE_JOB, text, *more))[0] for more in ((IMAGES, images), ()))
    added = (first.phases["backward"].gradients - plain.phases["backward"].gradients) / (4 * TOWER_PARAMETERS)
    assert most / 2 <= added <= most
    assert (first.phases["images"].working > 4 * GIB) == bool(most)

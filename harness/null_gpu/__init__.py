"""A GPU that computes nothing, so that all the real code above the driver can run without a card.

`native/` stands in for the CUDA runtime, the driver, NVML, cuBLAS and NCCL. It has to be loaded when a process starts,
so everything here starts one. Inside it, `probes` counts and injects faults, and `rank` plays one rank of a job.
docs/rehearsal.md says what this can show.
"""

from harness.null_gpu.library import CARDS, environment, is_active
from harness.null_gpu.processes import Process, call, run

__all__ = ["CARDS", "Process", "call", "environment", "is_active", "run"]

"""These checks run through scripts/gpu-check.sh only: a process that has used a GPU can no longer fork ranks."""

import os

collect_ignore_glob = [] if os.environ.get("SLIMECP_GPU_CHECK") else ["test_*.py"]

"""Builds the library on first use, and says what a process needs in its environment to load it."""

import hashlib
import os
import shutil
import subprocess
import sysconfig
import tempfile
from functools import cache
from pathlib import Path
from unittest import SkipTest

CARDS = ("sm_90", "sm_100")  # an H100 and a B200

_HERE = Path(__file__).resolve().parent
_PROJECT = _HERE.parents[1]
_CACHE = _PROJECT / ".tools/null_gpu"
_NAME = "libcuda.so.1"
_OTHER_NAMES = ("libcuda.so", "libnvidia-ml.so.1")
_OPTIONS = ("-std=gnu11", "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}")


def is_active() -> bool:
    return "NULL_GPU" in os.environ


def environment(card: str = "sm_90", devices: int = 8, compile_kernels: bool = True) -> dict[str, str]:
    """The variables to add for a process, and all that it starts. Without gcc, this skips the test that called it.

    Without `compile_kernels`, kernels that would be compiled at first use are not: see `site/sitecustomize.py`.
    """
    if card not in CARDS or not 1 <= devices <= 16:
        raise ValueError(f"the null GPU has 1 to 16 cards of {' or '.join(CARDS)}, not {devices} of {card}")
    folder = _built()
    return {
        "NULL_GPU": card,
        "NULL_GPU_DEVICES": str(devices),
        "NULL_GPU_COMPILES": str(int(compile_kernels)),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(devices))),
        "LD_PRELOAD": str(folder / _NAME),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": _before("PYTHONPATH", _HERE / "site", _PROJECT),
        "TRITON_LIBCUDA_PATH": str(folder),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "CUTE_DSL_ARCH": f"{card}a",  # it would ask the driver in a way that is not stood in for
        "FLASHINFER_NO_DOWNLOAD": "1",  # it would fetch Blackwell's kernels from the internet
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _before(variable: str, *folders: Path) -> str:
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])


@cache
def _built() -> Path:
    if not shutil.which("gcc"):
        raise SkipTest("the null GPU is built with gcc, which is not installed")
    sources = sorted((_HERE / "native").iterdir())
    headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
    inputs = [repr(_OPTIONS).encode(), *(path.read_bytes() for path in [*sources, headers / "driver_types.h"])]
    folder = _CACHE / hashlib.sha256(b"".join(inputs)).hexdigest()[:16]
    if folder.is_dir():
        return folder
    _CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        files = [path for path in sources if path.suffix == ".c"]
        subprocess.run(["gcc", *_OPTIONS, "-isystem", headers, *files, "-o", draft / _NAME, "-ldl"], check=True)
        for name in _OTHER_NAMES:
            (draft / name).symlink_to(_NAME)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():  # or another process was first
                raise
    return folder

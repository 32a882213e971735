"""Checks of the installed packages and the host. They need no torch, which may be what is broken."""

import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

from slimecp.cli.doctor.finding import Finding

REINSTALL = "reinstall the pinned stack: in a checkout, `rm -r .venv && bash scripts/setup.sh`"
_PIN = re.compile(r"([\w.-]+)(?:\[.*\])?==([^\s;]+)")
_MAIN_PACKAGES = ("torch", "triton", "megatron-core", "sglang", "ray", "transformers")
_IMPORT_SECONDS = 300
_LEAST_SHARED_GIB, _LEAST_OPEN_FILES = 1, 8192


def check_versions() -> Iterator[Finding]:
    system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    if (platform.system(), platform.machine(), sys.version_info[:2]) == ("Linux", "x86_64", (3, 12)):
        yield Finding("ok", system)
    else:
        yield Finding("problem", system, "the pinned stack is built for Python 3.12 on Linux x86_64")
    if _installed("slimecp") is None:
        yield Finding("problem", "slimecp is on the path but not installed, so its pins are unknown", REINSTALL)
        return
    pins = {pin[1]: pin[2] for line in metadata.requires("slimecp") or () if (pin := _PIN.fullmatch(line))}
    differences = [
        f"{name} is {found or 'not installed'}, and the pin is {pin}"
        for name, pin in pins.items()
        if (found := _installed(name)) != pin
    ]
    if differences:
        yield Finding("problem", "\n".join(differences), REINSTALL)
    else:
        main = ", ".join(f"{name} {pins[name]}" for name in _MAIN_PACKAGES)
        yield Finding("ok", f"All {len(pins)} packages match their pins: {main}")


def stack_imports(on_gpu: bool) -> dict[str, str]:
    """What the processes of a job import, by component."""
    prepare = "import slimecp.engine.server_main as server; server.hide_megatron(); "
    prepare += "" if on_gpu else "import slimecp.cpu.sglang as cpu; cpu.install(); "
    return {
        "The trainer (Megatron)": "import slimecp.trainer",
        "The engine (SGLang)": f"{prepare}import sglang.srt.entrypoints.http_server",
        "The cluster (Ray, sglang-router)": "import ray, sglang_router.launch_router",
    }


def check_imports(statements: Mapping[str, str]) -> Iterator[Finding]:
    """Each in a process of its own, as in a job: a mismatched compiled library can crash it."""
    with ThreadPoolExecutor() as pool:
        yield from pool.map(lambda name: check_in_python(name, "import", statements[name], {}), statements)


def check_host() -> Iterator[Finding]:
    shared = shutil.disk_usage("/dev/shm").free / 2**30
    text = f"{shared:.1f} GiB of shared memory is free"
    remedy = "Ray and NCCL pass data through /dev/shm; start a container with `--ipc host` or a larger `--shm-size`"
    yield Finding("ok", text) if shared >= _LEAST_SHARED_GIB else Finding("warning", text, remedy)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    text = f"A process may open {files:,} files"
    remedy = "each request in flight takes one; raise the hard limit, as with `docker run --ulimit nofile=65536`"
    yield Finding("ok", text) if files >= _LEAST_OPEN_FILES else Finding("warning", text, remedy)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name).partition("+")[0]  # without a build tag such as +cu130
    except metadata.PackageNotFoundError:
        return None


def check_in_python(subject: str, verb: str, program: str, variables: Mapping[str, str]) -> Finding:
    """Whether `program` succeeds in a new Python."""
    command, environment = [sys.executable, "-P", "-c", program], {**os.environ, **variables}
    try:
        result = subprocess.run(
            command, env=environment, capture_output=True, errors="replace", timeout=_IMPORT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        text = f"{subject} did not {verb} in {_IMPORT_SECONDS} s"
        return Finding("problem", text, "if the environment is on a slow network disk, install it on a local one")
    if result.returncode == 0:
        return Finding("ok", f"{subject} {verb}s")
    last_line = result.stderr.strip().rpartition("\n")[2]
    cause = f"killed by signal {-result.returncode}" if result.returncode < 0 else last_line
    remedy = "install the system package that holds this library" if "cannot open shared object" in cause else REINSTALL
    return Finding("problem", f"{subject} does not {verb}: {cause}", remedy)

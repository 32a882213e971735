"""OmegaConf's interpolations, as in slime's evaluation files: `${oc.env:NAME,default}` and `${another.key}`."""

import multiprocessing
import resource
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import psutil

from slimecp.config.yaml_files import check_expansion
from slimecp.errors import UsageError

MAX_CPU_SECONDS = 2
MAX_MEMORY = 256 * 2**20


def resolve_interpolations(content: dict[str, Any], where: str) -> dict[str, Any]:
    """OmegaConf has no limit on what a few lines expand to, so it works in a process that has one."""
    if "${" not in repr(content):
        return content
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_resolved, content, where).result()
        except (BrokenProcessPool, MemoryError):
            raise UsageError(
                f"{where}: its interpolations expand beyond the limit of {MAX_MEMORY >> 20} MiB "
                f"or {MAX_CPU_SECONDS} s of work"
            ) from None


def _resolved(content: dict[str, Any], where: str) -> Any:
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    memory = psutil.Process().memory_info().vms + MAX_MEMORY
    resource.setrlimit(resource.RLIMIT_AS, (memory, resource.getrlimit(resource.RLIMIT_AS)[1]))
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # its signal ends the process
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(content, flags={"allow_objects": True}), resolve=True)
    except OmegaConfBaseException as error:
        if "MemoryError" in str(error):
            raise MemoryError from None
        raise UsageError(
            f"{where}: an interpolation in {error.full_key} failed: {str(error).splitlines()[0]}"
        ) from None
    check_expansion(resolved, where)
    return resolved

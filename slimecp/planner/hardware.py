"""The rated speeds of cards and their links, from NVIDIA's data sheets. The time model and the MFU stand on them."""

import re
from dataclasses import dataclass, replace

from slimecp.config import Config
from slimecp.planner.card import card_name

_TERA, _GIGA = 1e12, 1e9


@dataclass(frozen=True)
class Gpu:
    """Speeds are per second and per GPU. Those of links are bytes in one direction."""

    name: str
    memory_gib: int
    flops: float  # dense bf16
    memory_speed: float
    nvlink: float
    network: float  # one InfiniBand port, as in a DGX
    host_link: float


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("A100", 80, 312 * _TERA, 2.0 * _TERA, 300 * _GIGA, 25 * _GIGA, 32 * _GIGA),
        Gpu("H100", 80, 989 * _TERA, 3.35 * _TERA, 450 * _GIGA, 50 * _GIGA, 64 * _GIGA),
        Gpu("H800", 80, 989 * _TERA, 3.35 * _TERA, 200 * _GIGA, 50 * _GIGA, 64 * _GIGA),
        Gpu("H200", 140, 989 * _TERA, 4.8 * _TERA, 450 * _GIGA, 50 * _GIGA, 64 * _GIGA),
        Gpu("B200", 179, 2250 * _TERA, 8.0 * _TERA, 900 * _GIGA, 50 * _GIGA, 64 * _GIGA),
    )
}
DEFAULT_GPU = GPUS["H100"]


def recognized(device_name: str) -> Gpu | None:
    """From the driver's name for a card. The PCIe and NVL variants are slower, and are not listed."""
    words = set(re.split(r"[\s-]", device_name.upper()))
    return None if words & {"PCIE", "NVL", "MIG"} else next((GPUS[name] for name in GPUS if name in words), None)


def gpu_of(config: Config) -> Gpu:
    """The card to plan for: --gpu-type, else this machine's, else an H100."""
    cluster = config.cluster
    gpu = GPUS[cluster.gpu_type] if cluster.gpu_type else recognized(card_name() or "") or DEFAULT_GPU
    return replace(gpu, network=cluster.gpu_network_gbps * _GIGA / 8) if cluster.gpu_network_gbps else gpu

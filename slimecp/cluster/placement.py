"""Which GPUs of which nodes hold the trainer's ranks and the engines."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from slimecp.cluster.actors import HostActor, NodeFacts
from slimecp.cluster.remote import RemoteObject, start_actor
from slimecp.config import Config
from slimecp.config.engine_groups import evaluation_group, rollout_groups
from slimecp.engine.server import EngineNode
from slimecp.errors import JobError, UsageError
from slimecp.system.network import LOOPBACK
from slimecp.system.threads import for_each

logger = logging.getLogger(__name__)

_QUIET_WAIT_SECONDS = 10
_WAIT_SECONDS = 120  # for nodes that are still joining, or a job that is still ending
_HOST_SECONDS = 600  # its first answer may wait for Ray to set up the job's environment on the node
_MAX_THREADS = 16


@dataclass(frozen=True)
class Bundle:
    """Some GPUs of one node, which Ray reserves as a whole. On a CPU each is just a process."""

    index: int
    size: int
    host: HostActor
    node: NodeFacts
    address: str  # where its servers listen


@dataclass(frozen=True)
class Slot:
    """The place of one process: a trainer rank, or a rank of an engine."""

    bundle: Bundle
    local_rank: int


@dataclass(frozen=True)
class PlacedEngine:
    config: Config  # of its group
    nodes: list[EngineNode]
    first_gpu: int  # counted over all groups. When colocated, it is the trainer rank on that GPU


@dataclass(frozen=True)
class Placement:
    group: PlacementGroup
    trainer: list[Slot]  # by rank; neighbouring ranks share a node, which keeps tensor parallelism inside it
    engines: list[PlacedEngine]
    on_one_node: bool


def bundle_sizes(config: Config) -> tuple[list[int], list[int]]:
    """GPU counts of the trainer's bundles, one per node, and of the engines' own, one per engine and node."""
    cluster = config.cluster
    trainer = [] if config.debug.debug_rollout_only else [cluster.actor_num_gpus_per_node] * cluster.actor_num_nodes
    node = cluster.actor_num_gpus_per_node
    for group, first, size in _engine_gpus(config):
        if group.cluster.colocate and first % node + size > node and (first % node or size % node):
            flag = "--sglang-config's size" if config.fleets.models else "--rollout-num-gpus-per-engine"
            raise UsageError(
                f"colocated engines of {flag} {size} would be split unevenly over nodes of "
                f"--actor-num-gpus-per-node {node}: one would begin at GPU {first}"
            )
    return trainer, [size for group in _groups(config) for size in _own_bundles(group)]


def _groups(config: Config) -> list[Config]:
    return [*rollout_groups(config), *filter(None, [evaluation_group(config)])]


def _engine_gpus(config: Config) -> Iterator[tuple[Config, int, int]]:
    """Each engine's group, its first GPU and how many it has."""
    offset = 0
    for group in _groups(config):
        gpus, size = group.cluster.rollout_num_gpus, group.cluster.rollout_num_gpus_per_engine
        if group.fleets.role != "placeholder":
            yield from ((group, first, size) for first in range(offset, offset + gpus, size))
        offset += gpus


def _own_bundles(group: Config) -> list[int]:
    cluster = group.cluster
    width = min(cluster.rollout_num_gpus_per_engine, cluster.num_gpus_per_node)
    return [] if cluster.colocate else [width] * (cluster.rollout_num_gpus // width)


@contextlib.contextmanager
def place(config: Config, private: bool) -> Iterator[Placement]:
    trainer_sizes, engine_sizes = bundle_sizes(config)
    sizes = trainer_sizes + engine_sizes
    on_gpu = config.device == "cuda"
    _check_devices(config, sum(sizes), private)
    # A bundle may not be empty, so on a CPU it takes a token share of a core.
    resources = [{"GPU": float(size)} if on_gpu else {"CPU": 0.01} for size in sizes] or [{"CPU": 0.01}]
    group = placement_group(resources, strategy="SPREAD" if not on_gpu and len(trainer_sizes) > 1 else "PACK")
    try:
        _wait_for(group, sizes)
        bundles = _start_hosts(group, sizes, on_gpu, may_use_loopback=_engines_are_local(config))
        trainer = _slots(bundles[: len(trainer_sizes)])
        engines = list(_place_engines(config, trainer, iter(bundles[len(trainer_sizes) :])))
        yield Placement(group, trainer, engines, all(bundle.address == LOOPBACK for bundle in bundles))
    finally:
        remove_placement_group(group)  # which also ends every actor in it


def thread_count(slot: Slot, peers: Sequence[Slot], spare_cores: int = 0) -> int:
    """An even share of the node's cores. Trainer and engines mostly take turns, so each side divides all of them."""
    sharing = sum(peer.bundle.node.ip == slot.bundle.node.ip for peer in peers)
    return max(1, min(_MAX_THREADS, (slot.bundle.node.cores - spare_cores) // sharing))


def _check_devices(config: Config, needed: int, private: bool) -> None:
    found = int(ray.cluster_resources().get("GPU", 0))
    if config.device == "cuda" and private and found < needed:
        raise UsageError(
            f"the job needs {needed} GPUs (--actor-num-nodes x --actor-num-gpus-per-node, plus --rollout-num-gpus "
            f"without --colocate, plus --eval-num-gpus), but this machine has {found}; for several nodes, use "
            "`ray job submit`"
        )
    # Declared GPUs have no accelerator type unless Ray has seen a real one.
    real = any(name.startswith("accelerator_type:") for name in ray.cluster_resources())
    if config.device == "cpu" and config.cluster.device == "auto" and found and real:
        raise UsageError("the cluster has GPUs but the node that runs train.py has none; give --device cuda (or cpu)")


def _wait_for(group: PlacementGroup, sizes: list[int]) -> None:
    if group.wait(_QUIET_WAIT_SECONDS):
        return
    logger.warning("Waiting up to %d s for Ray to find %d GPUs", _WAIT_SECONDS, sum(sizes))
    if not group.wait(_WAIT_SECONDS):
        nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        raise JobError(
            f"Ray could not place the job. It needs {sum(sizes)} GPUs in groups of {sizes}, each within one node "
            "(see --actor-num-gpus-per-node, --rollout-num-gpus and --num-gpus-per-node). "
            f"The cluster's nodes have {nodes}, of which {ray.available_resources().get('GPU', 0):g} are free"
        )


def _engines_are_local(config: Config) -> bool:
    """Whether every server that the user runs for us is on loopback, and so can reach ours there."""
    named = [*(config.cluster.rollout_external_engine_addrs or ()), config.engine.sglang_router_ip or LOOPBACK]
    return all(address.split("://")[-1].startswith(("127.", "localhost")) for address in named)


def _start_hosts(group: PlacementGroup, sizes: list[int], on_gpu: bool, may_use_loopback: bool) -> list[Bundle]:
    hosts = []
    for index, size in enumerate(sizes):
        actor = start_actor(HostActor, group=group, bundle=index, gpus=size if on_gpu else 0, environment={})
        hosts.append(cast(HostActor, RemoteObject(actor, f"the host of GPU group {index}", _HOST_SECONDS)))
    nodes = for_each(hosts, lambda host: host.facts())
    loopback = may_use_loopback and all(node.ip == ray.util.get_node_ip_address() for node in nodes)
    return [
        Bundle(index, size, host, node, LOOPBACK if loopback else node.ip)
        for index, (size, host, node) in enumerate(zip(sizes, hosts, nodes, strict=True))
    ]


def _slots(bundles: list[Bundle]) -> list[Slot]:
    ordered = sorted(bundles, key=lambda bundle: (bundle.node.ip, bundle.node.gpus))
    return [Slot(bundle, local_rank) for bundle in ordered for local_rank in range(bundle.size)]


def _place_engines(config: Config, trainer: list[Slot], bundles: Iterator[Bundle]) -> Iterator[PlacedEngine]:
    pool = trainer[: config.cluster.rollout_num_gpus] if config.cluster.colocate else []
    for group in _groups(config):
        pool += _slots([next(bundles) for _ in _own_bundles(group)])
    for group, first, size in _engine_gpus(config):
        yield PlacedEngine(group, _engine_nodes(pool[first : first + size], pool), first)


def _engine_nodes(share: Sequence[Slot], pool: Sequence[Slot]) -> list[EngineNode]:
    nodes = []
    for bundle, members in itertools.groupby(share, key=lambda slot: slot.bundle):
        slots = list(members)
        gpus = bundle.node.gpus[slots[0].local_rank : slots[-1].local_rank + 1]
        # One core is left to the HTTP servers and the driver, which are busy whenever an engine is.
        nodes.append(EngineNode(bundle.host, bundle.address, gpus, thread_count(slots[0], pool, spare_cores=1)))
    return nodes

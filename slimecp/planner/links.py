"""How long bytes take to reach a rank from the others of its group, within a node and between nodes."""

from slimecp.config import Config
from slimecp.planner.hardware import Gpu

LINK_EFFICIENCY = 0.7  # of rated speed; assumed
_LATENCY = {False: 1e-5, True: 4e-5}  # seconds, by whether a collective crosses nodes


class Links:
    """Megatron numbers ranks by TP first, then CP, DP and PP. For experts it is EP first, then their replicas."""

    def __init__(self, config: Config, gpu: Gpu) -> None:
        parallel, self._gpu, self._node = config.parallel, gpu, config.cluster.actor_num_gpus_per_node
        tp, ep = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
        stage = config.world_size // parallel.pipeline_model_parallel_size
        # The size of each group, and the distance between its ranks.
        self._groups = {
            "tp": (tp, 1),
            "cp": (parallel.context_parallel_size, tp),
            "dp": (stage // tp, tp),
            "ep": (ep, 1),
            "expert_dp": (stage // ep, ep),
            "pp": (parallel.pipeline_model_parallel_size, stage),
        }

    def ranks(self, group: str) -> int:
        return self._groups[group][0]

    def seconds(self, group: str, size: float) -> float:
        ranks, distance = self._groups[group]
        if ranks == 1 or not size:
            return 0.0
        neighbours = min(max(self._node // distance, 1), ranks)  # on this rank's node, itself included
        if neighbours == ranks:
            through_port = 0.0
        elif group == "pp":
            through_port = size
        elif group == "ep":  # each rank's rows are different, and come straight from their sender
            through_port = size * (ranks - neighbours) / (ranks - 1)
        else:  # a ring enters a node once, and NCCL runs one through each of the neighbours' ports
            through_port = size / neighbours
        slowest = max(size / self._gpu.nvlink, through_port / self._gpu.network)
        return _LATENCY[neighbours < ranks] + slowest / LINK_EFFICIENCY

    def host_seconds(self, size: float) -> float:
        return size / self._gpu.host_link / LINK_EFFICIENCY

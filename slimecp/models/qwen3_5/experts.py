"""Megatron's own mixture-of-experts layer around our experts. Models use `slimecp.models.moe`."""

from functools import partial

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP

from slimecp.models.common import ModelConfig
from slimecp.models.experts import GroupedExperts

__all__ = ["GroupedExperts", "moe_layer"]


def moe_layer(config: ModelConfig, groups: ProcessGroupCollection, layer_number: int, mlp: MLPSubmodules) -> MoELayer:
    submodules = MoESubmodules(experts=GroupedExperts, shared_experts=partial(SharedExpertMLP, submodules=mlp))
    return MoELayer(config, submodules, layer_number=layer_number, pg_collection=groups)

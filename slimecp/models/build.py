"""Builds this rank's stage of the model, and says which weights it holds."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.hybrid import PipelineSplit
from megatron.core.models.hybrid.hybrid_block import HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec

from slimecp.blocks import Moe
from slimecp.blocks.model_table import EMBEDDING_PARAMETER, OUTPUT_PARAMETER, padded_vocab_size
from slimecp.blocks.table import Entry, Split
from slimecp.config import Config
from slimecp.models.common import MegatronConfig, RMSNorm
from slimecp.models.layer import DecoderLayer
from slimecp.models.stack import Stack
from slimecp.weights.shards import Shard


def build_model(config: Config, groups: ProcessGroupCollection) -> HybridModel:
    """Its parameters are uninitialised until weights are loaded."""
    model_config = _model_config(config)
    layer_config = MegatronConfig.from_config(model_config)
    layer_config.layer_type = DecoderLayer
    layers = [entry for count in config.stage_layers for entry in (*[layer_config] * count, PipelineSplit)][:-1]
    shape = config.architecture
    model = HybridModel(
        model_config,
        ModuleSpec(module=Stack, submodules=HybridStackSubmodules(final_norm=RMSNorm)),
        vocab_size=padded_vocab_size(shape, groups.tp.size()),
        max_sequence_length=shape.max_positions,
        hybrid_layer_config_list=layers,
        pre_process=groups.pp.rank() == 0,
        post_process=groups.pp.rank() == groups.pp.size() - 1,
        share_embeddings_and_output_weights=shape.tied_embeddings,
        pg_collection=groups,
    )
    return model


def local_shards(model: HybridModel, table: Sequence[Entry], groups: ProcessGroupCollection) -> list[Shard]:
    """Pairs every parameter of this rank with its entry; a parameter without one is a KeyError."""
    entries = {(entry.layer, entry.parameter): entry for entry in table}
    split_groups = {Split.ROWS: groups.tp, Split.COLUMNS: groups.tp, Split.EXPERTS: groups.ep}
    shards = []
    for name, parameter in model.named_parameters():
        layer = None
        if name.startswith("decoder.layers."):
            position, name = name.removeprefix("decoder.layers.").split(".", 1)
            layer = model.decoder.layers[int(position)].layer_number - 1
        is_tied = name == OUTPUT_PARAMETER and model.share_embeddings_and_output_weights
        entry = entries[layer, EMBEDDING_PARAMETER if is_tied else name]
        group = split_groups.get(entry.split)
        rank, ranks = (group.rank(), group.size()) if group else (0, 1)
        is_copy = is_tied or (group is None and groups.tp.rank() > 0)
        shards.append(Shard(entry, rank, ranks, parameter, is_copy))
    return shards


def _model_config(config: Config) -> MegatronConfig:
    shape, parallel = config.architecture, config.parallel
    dtype, flags = getattr(torch, config.dtype), shape.shape_flags()
    return MegatronConfig(
        architecture=shape,
        gdn_backend=config.model.gdn_backend,
        num_layers=shape.layers,
        hidden_size=shape.hidden_size,
        ffn_hidden_size=flags.get("ffn_hidden_size"),
        # Megatron only checks that TP divides them, and has to be given some.
        num_attention_heads=flags.get("num_attention_heads", parallel.tensor_model_parallel_size),
        num_query_groups=flags.get("num_query_groups"),
        kv_channels=flags.get("kv_channels"),
        normalization="RMSNorm",
        layernorm_epsilon=shape.norm_eps,
        layernorm_zero_centered_gamma=shape.zero_centered_norm,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        transformer_impl="local",
        perform_initialization=False,
        tensor_model_parallel_size=parallel.tensor_model_parallel_size,
        context_parallel_size=parallel.context_parallel_size,
        pipeline_model_parallel_size=parallel.pipeline_model_parallel_size,
        sequence_parallel=parallel.sequence_parallel,
        variable_seq_lengths=True,
        deallocate_pipeline_outputs=True,
        recompute_granularity=None if parallel.recompute_granularity == "auto" else parallel.recompute_granularity,
        recompute_method=parallel.recompute_method,
        recompute_num_layers=parallel.recompute_num_layers,
        # Gradients are summed, never averaged: the loss already carries the whole step's divisor.
        calculate_per_token_loss=True,
        moe_token_dispatcher_type="alltoall",
        **_moe_options(config),
    )


def _moe_options(config: Config) -> dict[str, Any]:
    moe = config.architecture.find(Moe)
    if moe is None:
        return {}
    return {
        "num_moe_experts": moe.shape.experts,
        "moe_ffn_hidden_size": moe.shape.expert_size,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "expert_model_parallel_size": config.parallel.expert_model_parallel_size,
        "expert_tensor_parallel_size": 1,
    }

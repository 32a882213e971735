"""Builds a rank's part of the model, and loads every set of weights that the job needs into it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import nn

from slimecp.blocks.model_table import draft_table, padded_vocab_size
from slimecp.blocks.table import Entry
from slimecp.config import Config
from slimecp.config.fp8 import LEAST_CAPABILITY, OLD_CARD
from slimecp.config.freezing import frozen_parameters
from slimecp.config.tower import PixelScale
from slimecp.errors import JobError, UsageError
from slimecp.lora.adapters import Adapters
from slimecp.losses.head import check_head_kernels
from slimecp.models.build import build_model, local_shards
from slimecp.models.common import RMSNorm
from slimecp.models.layer import MODULES
from slimecp.models.tower import Tower
from slimecp.ops import KernelCheck
from slimecp.planner.pieces import head_tile
from slimecp.trainer.heads import ModelHead
from slimecp.trainer.host_weights import ReferenceWeights, WithoutAdapters
from slimecp.trainer.rounding import scale_kinds
from slimecp.trainer.side_head import SideHead, SideModel
from slimecp.weights.draft import draft_source
from slimecp.weights.load import load_weights
from slimecp.weights.shards import Shard
from slimecp.weights.start import StartPoint, WeightSource
from slimecp.weights.teacher import find_teacher
from slimecp.weights.tower import by_source


@dataclass(frozen=True)
class Assembly:
    model: nn.Module  # with the weights that training starts from
    shards: Sequence[Shard]
    reference: ReferenceWeights | None
    teacher: ReferenceWeights | None
    adapters: Adapters | None


def assemble(config: Config, groups: ProcessGroupCollection, head: ModelHead[Any], start: StartPoint) -> Assembly:
    model = build_model(config, groups)
    head.attach(model)
    if (spec := config.architecture.tower) and model.pre_process:
        tower = Tower(spec, PixelScale.of(config.model_dir), model.config.params_dtype, torch.cuda.current_device())
        model.model = nn.ModuleDict({"visual": tower})  # its path in the checkpoint
    shards = _freezing(config, local_shards(model, head.table, groups))

    def load(source: WeightSource) -> None:
        for place, stored in by_source(source, config.architecture, head.stored_table(source), config.model_dir):
            entries = set(stored)
            load_weights(place, config.architecture, stored, [each for each in shards if each.entry in entries])

    def kept_on_host(source: WeightSource | None) -> ReferenceWeights | None:
        if source is None:
            return None
        load(source)
        return ReferenceWeights(model.parameters(), is_saved=bool(config.algorithm.ref_update_interval))

    teacher, reference = kept_on_host(find_teacher(config)), kept_on_host(start.reference)
    if start.actor != start.reference:
        load(start.base or start.actor)
    if not start.base:
        return Assembly(model, shards, reference, teacher, None)
    adapters = Adapters(config, start, model, head.table, shards, groups)
    reference = _starting_policy(config, start, adapters) if config.algorithm.needs_reference else None
    adapters.load(start)
    return Assembly(model, shards, reference, teacher and WithoutAdapters(adapters, teacher), adapters)


def assemble_side(
    config: Config,
    groups: ProcessGroupCollection,
    side: SideHead,
    policy: Any,
    table: Sequence[Entry],
    start: StartPoint,
) -> tuple[SideModel, list[Shard]]:
    """A side head, with its weights. `table` is the whole model's."""
    shape, model = config.architecture, SideModel(policy.config)
    if not policy.post_process:
        return model, []
    side.attach(model)
    shards = _freezing(config, local_shards(model, table, groups))
    load_weights(draft_source(start, shape, config.model_dir), shape, draft_table(shape), shards)
    return model, shards


def _freezing(config: Config, shards: list[Shard]) -> list[Shard]:
    frozen = frozen_parameters(config)
    for shard in shards:
        if (shard.entry.layer, shard.entry.parameter) in frozen:
            shard.parameter.requires_grad_(False)
    return shards


def _starting_policy(config: Config, start: StartPoint, adapters: Adapters) -> ReferenceWeights:
    """The base, with the adapter that the run began from. A checkpoint that holds that adapter restores it later."""
    is_in_checkpoint = bool(start.resumed and start.resumed.has_reference)
    if not (is_in_checkpoint or config.lora.lora_adapter_path):
        return WithoutAdapters(adapters)
    if not is_in_checkpoint:
        adapters.load_starting_values()
    return ReferenceWeights((shard.parameter for shard in adapters.shards), is_saved=True)


def check_kernels(config: Config, device: torch.device) -> None:
    """Compares every kernel that will train with the torch back end, on this device and at this model's shapes."""
    shape, ranks = config.architecture, config.parallel.tensor_model_parallel_size
    dtype, cp_size = getattr(torch, config.dtype), config.parallel.context_parallel_size
    if device.type == "cuda" and scale_kinds(config) and torch.cuda.get_device_capability() < LEAST_CAPABILITY:
        raise UsageError(OLD_CARD)
    try:
        check = KernelCheck(config.model.gdn_backend, dtype, device, cp_size)
        for spec in shape.specs:
            if check_block := getattr(MODULES[type(spec)], "check_kernels", None):
                check_block(spec, shape, ranks, check)
        RMSNorm.check_kernels(shape, check)
        # Only the rank on which the vocabulary ends can have a tile of an odd width.
        last_entries = shape.vocab_size % (padded_vocab_size(shape, ranks) // ranks)
        check_head_kernels(check, last_entries % head_tile(config)[1])
        for kind in scale_kinds(config):
            check.compare_quantiser(kind)
    except RuntimeError as error:
        raise JobError(f"--gdn-backend {config.model.gdn_backend}: {error}") from None

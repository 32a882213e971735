"""A rank's LoRA adapters: where they start, how they are switched off, merged for the engines, and exported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.blocks.lora import adapter_table, plan_adapters
from slimecp.blocks.patterns import ParameterKey
from slimecp.blocks.table import Entry
from slimecp.config import Config
from slimecp.lora.factors import fill, merged, starting_value, with_updates
from slimecp.lora.modules import LowRank
from slimecp.lora.peft_folder import PeftFolder, write_peft
from slimecp.lora.start import adapter_record
from slimecp.models.layer import DecoderLayer
from slimecp.weights.load import load_weights
from slimecp.weights.shards import Gathering, Shard, WeightGatherer
from slimecp.weights.start import StartPoint
from slimecp.weights.transforms import Transform


class Adapters:
    """Construction and `gathered` are collective."""

    def __init__(
        self,
        config: Config,
        start: StartPoint,
        model: nn.Module,
        table: Sequence[Entry],
        base: Sequence[Shard],
        groups: ProcessGroupCollection,
    ) -> None:
        """`base` is this rank's part of `table`. The factors have no values until `load`."""
        lora = config.lora.settings
        assert lora is not None and start.base is not None
        self._config, self._lora, self._planned = config, lora, plan_adapters(config.architecture, lora, table)
        held = {(shard.entry.layer, shard.entry.parameter): shard for shard in base}
        layers: dict[int | None, nn.Module] = {None: model} | {
            layer.layer_number - 1: layer for layer in model.modules() if isinstance(layer, DecoderLayer)
        }
        self._modules: dict[ParameterKey, LowRank] = {}  # by the weight that each adapts
        for adapter in self._planned:
            if shard := held.get((adapter.base.layer, adapter.base.parameter)):
                module = LowRank(adapter, shard, lora.scale, groups, config.parallel.sequence_parallel)
                module.attach(layers[adapter.base.layer])
                self._modules[shard.entry.layer, shard.entry.parameter] = module
        self._table = adapter_table(self._planned)
        self.shards = [shard for module in self._modules.values() for shard in module.shards]
        self.record = adapter_record(config, start.base)
        self._device = base[0].parameter.device
        self.merge: Transform = _Merge(self._modules, self._device)
        self._gatherer: WeightGatherer | None = None

    @contextmanager
    def off(self) -> Iterator[None]:
        try:
            for module in self._modules.values():
                module.enabled = False
            yield
        finally:
            for module in self._modules.values():
                module.enabled = True

    def gathered(self, parked: Mapping[Tensor, Tensor], of_base: WeightGatherer) -> dict[str, Tensor]:
        """The whole factors, in the first rank's host memory. The other ranks get none."""
        if self._gatherer is None:
            self._gatherer = WeightGatherer(self._table, self.shards, self._device, like=of_base)
        tensors = self._gatherer.named_tensors(parked, Gathering(on_every_rank=False))
        return {name: tensor.cpu() for name, tensor in tensors}

    def merged_whole(
        self, base: Iterable[tuple[str, Tensor]], factors: Mapping[str, Tensor]
    ) -> Iterator[tuple[str, Tensor]]:
        return with_updates(base, self._planned, factors, self._lora.scale)

    def export(self, factors: Mapping[str, Tensor], folder: Path) -> None:
        write_peft(folder, factors, self._config.architecture, self._config.model_dir, self.record)

    def load(self, start: StartPoint) -> None:
        if start.resumed:
            load_weights(start.actor, self._config.architecture, self._table, self.shards)
        else:
            self.load_starting_values()

    def load_starting_values(self) -> None:
        config = self._config
        path = config.lora.lora_adapter_path
        stored = PeftFolder(Path(path), self._lora, self._planned) if path else None
        new = partial(starting_value, seed=config.rollout.seed)
        for shard in self.shards:
            fill(shard, {each.name: stored.read(each.name) if stored else new(each) for each in shard.entry.tensors})


class _Merge(Transform):
    """Adds its update to each adapted weight."""

    def __init__(self, modules: Mapping[ParameterKey, LowRank], device: torch.device) -> None:
        self._modules, self._device = modules, device

    def apply(self, entry: Entry, matrix: Tensor, stand_ins: Mapping[Tensor, Tensor]) -> list[Tensor]:
        if (module := self._modules.get((entry.layer, entry.parameter))) is None:
            return [matrix]
        a, b = (stand_ins.get(factor, factor).detach().to(self._device) for factor in (module.a, module.b))
        weight = matrix.view(*b.shape[:-2], -1, matrix.shape[1])  # experts have a matrix each
        return [merged(module.adapter, weight, a, b, module.scale, module.base.ranks).view(matrix.shape)]

"""LoRA's low-rank updates, added to the outputs of frozen projections.

The update is never merged into the trainer's weights, where bf16 would round a small one away. Only the narrow
values between its two factors cross the TP ranks.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from slimecp.blocks.lora import Adapter
from slimecp.blocks.table import Entry, Part, Split
from slimecp.lora.factors import factor_shape, spread
from slimecp.models.common import marked, new_parameter
from slimecp.models.experts import grouped_product
from slimecp.weights.shards import Shard

_ALIGNMENT = 8  # a grouped product needs rows of a multiple of 16 bytes, and other products are faster with them


class LowRank(nn.Module):
    """The factors are float32, and so their own master copies. Products are in the model's dtype."""

    def __init__(
        self, adapter: Adapter, base: Shard, scale: float, groups: ProcessGroupCollection, sequence_parallel: bool
    ) -> None:
        super().__init__()
        self.adapter, self.base, self.scale, self.enabled = adapter, base, scale, True
        self._tp, self._sequence_parallel = groups.tp, sequence_parallel
        self.a, self.b = self._factor(adapter.a), self._factor(adapter.b)

    @property
    def shards(self) -> list[Shard]:
        return [
            Shard(entry, 0, 1, factor, is_copy=self._tp.rank() > 0)
            if entry.split is Split.NONE
            else Shard(entry, self.base.rank, self.base.ranks, factor)
            for entry, factor in ((self.adapter.a, self.a), (self.adapter.b, self.b))
        ]

    def attach(self, layer: nn.Module) -> None:
        path, _, name = self.adapter.base.parameter.rpartition(".")
        module = layer.get_submodule(path)
        if self.adapter.base.split is Split.EXPERTS:
            module.get_submodule("adapters").add_module(name, self)
        elif self.adapter.base.part is Part.TOWER:
            module.adapter = self
            module.register_forward_hook(lambda _, inputs, out: self(inputs[0], out))
        else:
            module.adapter = self
            module.register_forward_hook(self._after_projection)  # a module that is never called asks for `narrowed`

    def forward(self, x: Tensor, out: Tensor, counts: Tensor | None = None) -> Tensor:
        """`out` is the frozen projection of `x`. Experts' rows come with the number that each expert has."""
        if not self.enabled:
            return out
        if counts is not None:
            a, b = self._aligned(x.dtype)
            return grouped_product(grouped_product(x, a, counts), b, counts).add_(out)
        narrow, b = self.narrowed(x)
        return torch.addmm(out.flatten(0, -2), narrow, b.T).view(out.shape)

    def narrowed(self, x: Tensor) -> tuple[Tensor, ...]:
        """`narrow` and `b`, where the update is `narrow @ b.T`. Nothing, while it is switched off."""
        if not self.enabled:
            return ()
        a, b = self._aligned(x.dtype)
        return self._exchange(x.flatten(0, -2) @ a.T), b

    def _aligned(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        padding = -self.a.shape[-2] % _ALIGNMENT
        a = F.pad(self.a.to(dtype), (0, 0, 0, padding))
        return a, F.pad(spread(self.adapter, (self.scale * self.b).to(dtype), self.base.ranks), (0, padding))

    def _after_projection(self, _: nn.Module, inputs: tuple[Tensor], outputs: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        return self(inputs[0], outputs[0]), outputs[1]

    def _exchange(self, narrow: Tensor) -> Tensor:
        """What the frozen projection does to its input if it is column-parallel, and if row-parallel to its output."""
        if self.adapter.base.split is Split.NONE:
            return narrow
        if self.adapter.base.split is Split.ROWS:
            if self._sequence_parallel:
                return tensor_parallel.gather_from_sequence_parallel_region(narrow, group=self._tp)
            return tensor_parallel.copy_to_tensor_model_parallel_region(narrow, group=self._tp)
        if self._sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow, group=self._tp)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow, group=self._tp)

    def _factor(self, entry: Entry) -> nn.Parameter:
        factor = new_parameter(*factor_shape(entry, self.base.ranks), dtype=torch.float32)
        if entry.split is Split.EXPERTS:
            return marked(factor, allreduce=False)
        if entry.part is Part.TOWER:  # it meets only this rank's images
            return marked(factor, sum_gradients_across_tp_domain=True)
        if entry.split is Split.NONE:  # under sequence parallelism it meets only this rank's tokens
            return marked(factor, sum_gradients_across_tp_domain=self._sequence_parallel)
        return marked(factor, tensor_model_parallel=True)

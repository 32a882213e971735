"""A rank's share of the weights, and the whole tensors that all shares add up to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from slimecp.weights.table import Block, Entry, HfTensor, matrix_shape


@dataclass(frozen=True)
class Shard:
    """The cut of one table entry that this rank holds."""

    entry: Entry
    rank: int
    ranks: int
    parameter: torch.Tensor
    is_copy: bool = (
        False  # another rank of the same replica has it: tied embeddings, or a weight that TP does not split
    )

    def blocks(self) -> Iterator[Block]:
        return self.entry.blocks(self.rank, self.ranks)

    @property
    def matrix(self) -> torch.Tensor:
        return self.parameter.detach().view(self.entry.local_shape(self.ranks))


@dataclass(frozen=True)
class _Holders:
    dtype: torch.dtype
    by_cut: list[list[int]]  # the global ranks that hold each cut


class WeightGatherer:
    """Puts shards together again, one parameter at a time. Construction and iteration are collective."""

    def __init__(self, table: Sequence[Entry], shards: Sequence[Shard], device: torch.device) -> None:
        self._table, self._device = table, device
        position = {id(entry): index for index, entry in enumerate(table)}
        self._shards = {position[id(shard.entry)]: shard for shard in shards}
        mine = [(index, shard.rank, shard.ranks, shard.parameter.dtype) for index, shard in self._shards.items()]
        everyone: list = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
        self._holders: dict[int, _Holders] = {}
        for global_rank, held in enumerate(everyone):
            for index, cut, cuts, dtype in held:
                holders = self._holders.setdefault(index, _Holders(dtype, [[] for _ in range(cuts)]))
                holders.by_cut[cut].append(global_rank)

    def named_tensors(
        self, stand_ins: Mapping[torch.Tensor, torch.Tensor] | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors, on every rank. `stand_ins` gives the values of parameters that have left the device.

        A tensor is yielded as soon as it is complete, so only one rank's experts are ever held at once.
        """
        for index, entry in enumerate(self._table):
            holders = self._holders[index]
            unfinished: dict[HfTensor, tuple[torch.Tensor, int]] = {}
            for cut in range(len(holders.by_cut)):
                matrix = self._fetch(index, cut, stand_ins or {})
                for block in entry.blocks(cut, len(holders.by_cut)):
                    tensor = block.tensor
                    if tensor not in unfinished:
                        unfinished[tensor] = matrix.new_empty(matrix_shape(tensor.shape)), 0
                    whole, filled = unfinished.pop(tensor)
                    whole[block.in_tensor] = matrix[block.in_parameter]
                    filled += block.height * block.width
                    if filled == math.prod(tensor.shape):
                        yield tensor.name, whole.view(tensor.shape)
                    else:
                        unfinished[tensor] = whole, filled

    def _fetch(self, index: int, cut: int, stand_ins: Mapping[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        holders = self._holders[index]
        shape = self._table[index].local_shape(len(holders.by_cut))
        owners = holders.by_cut[cut]
        held_by_all = len(owners) == dist.get_world_size()
        if held_by_all or dist.get_rank() == owners[0]:
            parameter = self._shards[index].parameter
            matrix = stand_ins.get(parameter, parameter).detach().to(self._device).view(shape)
        else:
            matrix = torch.empty(shape, dtype=holders.dtype, device=self._device)
        if not held_by_all:
            dist.broadcast(matrix, src=owners[0])
        return matrix

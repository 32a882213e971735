"""A rank's share of the weights, and the whole tensors that all shares add up to."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from slimecp.blocks.table import Block, Entry, matrix_shape
from slimecp.weights.rounds import Cut, Piece, Round, Teams, plan_rounds
from slimecp.weights.transforms import Transform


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
class Gathering:
    """How the weights are wanted."""

    bucket_bytes: int = 512 << 20  # exchanged at a time
    transforms: tuple[Transform, ...] = ()
    on_every_rank: bool = True  # else only rank 0 gets tensors, and only the ranks that it needs do any work


type Held = dict[int, tuple[int, int, torch.dtype]]  # a rank's cut, the number of cuts and the dtype, by table position

AS_IN_A_CHECKPOINT = Gathering()


@dataclass(frozen=True)
class _Sent:
    """An entry that the transforms make."""

    entry: Entry
    dtype: torch.dtype
    origin: int  # the position in the table of the entry that it is made from
    number: int  # among those made from that


class WeightGatherer:
    """Puts shards together again, a bucket at a time; `rounds` says how. Construction and iteration are collective."""

    def __init__(
        self,
        table: Sequence[Entry],
        shards: Sequence[Shard],
        device: torch.device,
        node_width: int = 1,
        timeout: timedelta | None = None,
        like: "WeightGatherer | None" = None,
    ) -> None:
        """It shares the process groups of `like`, whose weights must be cut at least as finely."""
        self._table, self._device = table, device
        position = {id(entry): index for index, entry in enumerate(table)}
        self._shards = {position[id(shard.entry)]: shard for shard in shards}
        everyone = self._everyones_share(
            {index: (shard.rank, shard.ranks, shard.parameter.dtype) for index, shard in self._shards.items()}
        )
        self._dtypes = {index: dtype for held in everyone for index, (_, _, dtype) in held.items()}
        self._holdings = [
            {index: Cut(cut, cuts, dtype.itemsize) for index, (cut, cuts, dtype) in held.items()} for held in everyone
        ]
        self._teams: Teams = like._teams if like else Teams.of(self._holdings, node_width)
        self._team: Any = like._team if like else _own_group(self._teams.members(), timeout)
        self._peers: Any = like._peers if like else _own_group(self._teams.peers(), timeout)
        self._plans: dict[tuple[int, tuple[Transform, ...]], tuple[list[_Sent], list[Round]]] = {}

    def groups_in_use(self, on_every_rank: bool) -> list[dist.ProcessGroup]:
        rank, teams = dist.get_rank(), self._teams
        uses = (self._team, rank < teams.size), (self._peers, rank % teams.stage_size < teams.size)
        return [group for group, serves_rank_0 in uses if group is not None and (on_every_rank or serves_rank_0)]

    def named_tensors(
        self, stand_ins: Mapping[torch.Tensor, torch.Tensor] | None = None, wanted: Gathering = AS_IN_A_CHECKPOINT
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Whole tensors, each as soon as it is complete. `stand_ins` gives values to use in place of parameters."""
        rank, teams = dist.get_rank(), self._teams
        if not wanted.on_every_rank and rank % teams.stage_size >= teams.size:
            return
        sent, rounds = self._plan(wanted)
        own_rows = _OwnRows(self._shards, stand_ins or {}, wanted.transforms, sent)
        unfinished: dict[str, tuple[torch.Tensor, int]] = {}
        for round_ in rounds:
            slots = self._exchange(round_, sent, own_rows, whole=wanted.on_every_rank or rank < teams.size)
            for piece in round_.pieces if wanted.on_every_rank or rank == 0 else ():
                rows = own_rows(piece) if slots is None else _rows_in(slots[piece.member], piece, sent)
                for block in piece.blocks:
                    tensor = block.tensor
                    if tensor.name not in unfinished:
                        empty = torch.empty(matrix_shape(tensor.shape), dtype=rows.dtype, device=self._device)
                        unfinished[tensor.name] = empty, 0
                    whole, filled = unfinished.pop(tensor.name)
                    whole[block.in_tensor].copy_(rows[block.in_parameter], non_blocking=whole.is_cuda)
                    filled += block.height * block.width
                    if filled == math.prod(tensor.shape):
                        yield tensor.name, whole.view(tensor.shape)
                    else:
                        unfinished[tensor.name] = whole, filled
                    del whole
                del rows
            del slots  # before the next round's are made

    def _everyones_share(self, own: Held) -> list[Held]:
        everyone = [own] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        return everyone

    def _plan(self, wanted: Gathering) -> tuple[list[_Sent], list[Round]]:
        key = wanted.bucket_bytes, wanted.transforms
        if key not in self._plans:
            sent = []
            for origin, entry in enumerate(self._table):
                outputs = [(entry, self._dtypes[origin])]
                for transform in wanted.transforms:
                    outputs = [made for given in outputs for made in transform.outputs(*given)]
                sent += [_Sent(*output, origin, number) for number, output in enumerate(outputs)]
            holdings = [
                {
                    position: held[each.origin]._replace(item_bytes=each.dtype.itemsize)
                    for position, each in enumerate(sent)
                    if each.origin in held
                }
                for held in self._holdings
            ]
            rounds = plan_rounds([each.entry for each in sent], holdings, self._teams, wanted.bucket_bytes)
            self._plans[key] = sent, rounds
        return self._plans[key]

    def _exchange(self, round_: Round, sent: list[_Sent], own_rows: "_OwnRows", whole: bool) -> torch.Tensor | None:
        """The round's slots, of which only this rank's is filled unless `whole`. None if it holds every weight."""
        if self._team is None and self._peers is None:
            return None
        stage, place = divmod(dist.get_rank(), self._teams.stage_size)
        member = place % self._teams.size
        slots = torch.empty(self._teams.size, round_.slot_bytes, dtype=torch.uint8, device=self._device)
        for piece in round_.pieces if stage == round_.stage else ():
            if piece.member == member:
                _rows_in(slots[member], piece, sent).copy_(own_rows(piece), non_blocking=slots.is_cuda)
        if self._peers is not None:
            dist.broadcast(slots[member], group=self._peers, group_src=round_.stage)
        if self._team is not None and whole:
            dist.all_gather_into_tensor(slots.view(-1), slots[member], group=self._team)
        return slots


class _OwnRows:
    """Reads pieces from this rank's parameters. It transforms each once, and holds only one's results at a time."""

    def __init__(
        self,
        shards: Mapping[int, Shard],
        stand_ins: Mapping[torch.Tensor, torch.Tensor],
        transforms: Sequence[Transform],
        sent: Sequence[_Sent],
    ) -> None:
        self._shards, self._stand_ins, self._transforms, self._sent = shards, stand_ins, transforms, sent
        self._origin = -1
        self._made: list[tuple[Entry, torch.Tensor]] = []

    def __call__(self, piece: Piece) -> torch.Tensor:
        sent = self._sent[piece.entry]
        if sent.origin != self._origin:
            self._origin, shard = sent.origin, self._shards[sent.origin]
            values = self._stand_ins.get(shard.parameter, shard.parameter).detach()
            self._made = [(shard.entry, values.view(shard.entry.local_shape(shard.ranks)))]
            for transform in self._transforms:
                self._made = [made for given in self._made for made in self._apply(transform, *given)]
        return self._made[sent.number][1][piece.rows]

    def _apply(self, transform: Transform, entry: Entry, matrix: torch.Tensor) -> Iterator[tuple[Entry, torch.Tensor]]:
        entries = (output for output, _ in transform.outputs(entry, matrix.dtype))
        return zip(entries, transform.apply(entry, matrix, self._stand_ins), strict=True)


def _rows_in(slot: torch.Tensor, piece: Piece, sent: Sequence[_Sent]) -> torch.Tensor:
    return slot[piece.start : piece.end].view(sent[piece.entry].dtype).view(-1, piece.width)


def _own_group(groups: list[list[int]], timeout: timedelta | None) -> Any:
    """None for a group of one."""
    if len(groups[0]) == 1:
        return None
    if len(groups) == 1:
        return dist.group.WORLD
    return dist.new_subgroups_by_enumeration(groups, timeout)[0]

"""Log-probs and entropy straight from hidden states, without ever holding tokens x vocabulary.

With logits z = h Wᵀ / temperature and p = softmax(z):
    log p[y] = z[y] - logsumexp(z)            d/dz = onehot(y) - p
    entropy  = logsumexp(z) - Σ p z           d/dz = -p (log p + entropy)
The logits exist one tile of tokens x vocabulary at a time, and backward computes them again. Square tiles spare a GPU
a pass over the weight's gradient for every few tokens, and fit a CPU's cache. Exponentials are in base 2, which is
cheaper, so `z` and whatever is derived from it are in bits until they are returned.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NATS_PER_BIT = math.log(2)


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [padded vocabulary / TP, H]
    vocab_size: int  # without padding
    temperature: float
    tile: tuple[int, int]  # tokens, vocabulary entries
    group: dist.ProcessGroup | None = None  # the ranks that split the vocabulary

    def score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """hidden [N, H], targets [N] -> log-probs and entropies, [N] float32, equal on all ranks of the group.

        The gradient of `hidden` is this rank's share; the caller sums it over the group.
        """
        return _Score.apply(hidden, self.weight, targets, self)


class _Tiles:
    """One pass over this rank's logits, padding left out. All tiles use the same two buffers."""

    def __init__(self, head: Head, hidden: Tensor, targets: Tensor) -> None:
        first_token = head.group.rank() * len(head.weight) if head.group else 0
        self._weight = head.weight[: max(head.vocab_size - first_token, 0)]
        self._hidden, self._targets = hidden, targets - first_token
        self.scale = 1 / (head.temperature * _NATS_PER_BIT)  # from a product to z
        self.rows, self.columns = _cut(len(hidden), head.tile[0]), _cut(len(self._weight), head.tile[1])
        self._starts = torch.arange(0, len(self._weight), head.tile[1], device=hidden.device)[:, None, None]
        self._widths = (len(self._weight) - self._starts).clamp(max=head.tile[1])
        size = min(head.tile[0], len(hidden)) * min(head.tile[1], len(self._weight))
        self._buffers = [hidden.new_empty(size, dtype=torch.float32) for _ in range(2)]

    def locate(self, rows: slice) -> tuple[Tensor, Tensor]:
        """Each target's column within each tile, and whether it is in that tile at all: [tiles, rows, 1]."""
        columns = self._targets[rows, None] - self._starts
        here = (columns >= 0) & (columns < self._widths)
        return columns * here, here

    def across(self, rows: slice) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields each tile's h Wᵀ in the model's dtype, and two float32 tensors of its shape to work in.

        The product lies in the first of those under float32, and otherwise in the second.
        """
        hidden = self._hidden[rows]
        for columns in self.columns:
            weight = self._weight[columns]
            size = len(hidden) * len(weight)
            first, second = (buffer[:size] for buffer in self._buffers)
            product = first if hidden.dtype == first.dtype else second.view(hidden.dtype)[:size]
            product, first, second = (flat.view(len(hidden), -1) for flat in (product, first, second))
            yield torch.mm(hidden, weight.T, out=product), first, second


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        tiles = _Tiles(head, hidden, targets)
        local = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for rows in tiles.rows:
            local[:, rows] = _summarize(tiles, rows)
        normalizer, mean, target = _merge(*_from_all_ranks(local, head.group).unbind(1))
        entropy = (normalizer - mean) * _NATS_PER_BIT
        ctx.head = head
        ctx.save_for_backward(hidden, targets, normalizer, entropy)
        ctx.set_materialize_grads(False)
        return (target - normalizer) * _NATS_PER_BIT, entropy

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, normalizer, entropy = ctx.saved_tensors
        head: Head = ctx.head
        tiles = _Tiles(head, hidden, targets)
        # The product's gradient is p (offset + slope log2 p), plus `at_target` in the target's column.
        at_target = torch.zeros_like(entropy) if d_log_probs is None else d_log_probs / head.temperature
        offset, slope = -at_target, None
        if d_entropy is not None:
            offset = offset - d_entropy * entropy / head.temperature
            slope = d_entropy * (-_NATS_PER_BIT / head.temperature)
        d_hidden = torch.empty_like(hidden)
        # Under Megatron, tiles add straight into its float32 gradient buffer, which saves a copy of the weight.
        buffer = getattr(head.weight, "main_grad", None)
        d_weight = torch.zeros_like(head.weight, dtype=torch.float32) if buffer is None else buffer
        for rows in tiles.rows:
            target_columns, here = tiles.locate(rows)
            d_targets, shift, row_offset = at_target[rows, None] * here, -normalizer[rows, None], offset[rows, None]
            d_rows = torch.zeros_like(hidden[rows], dtype=torch.float32)
            for index, (product, first, second) in enumerate(tiles.across(rows)):
                log_p = torch.add(shift, product, alpha=tiles.scale, out=first)
                factor = (
                    row_offset if slope is None else torch.addcmul(row_offset, log_p, slope[rows, None], out=second)
                )
                d_product = log_p.exp2_().mul_(factor).scatter_add_(1, target_columns[index], d_targets[index])
                d_product, columns = product.copy_(d_product), tiles.columns[index]
                _add_product(d_rows, d_product, head.weight[columns])
                _add_product(d_weight[columns], d_product.T, hidden[rows])
            d_hidden[rows] = d_rows
        return d_hidden, d_weight.to(head.weight.dtype) if buffer is None else None, None, None


def _summarize(tiles: _Tiles, rows: slice) -> Tensor:
    """[3, rows]: logsumexp(z), Σ p z and z[y] over this rank's vocabulary. z[y] is 0 if another rank has y."""
    target_columns, here = tiles.locate(rows)
    shifts, totals, weighted, targets = here.new_empty(4, *here.shape, dtype=torch.float32)
    for index, (product, first, second) in enumerate(tiles.across(rows)):
        targets[index] = product.gather(1, target_columns[index])
        shift = shifts[index].copy_(product.amax(1, keepdim=True)).mul_(-tiles.scale)
        shifted = torch.add(shift, product, alpha=tiles.scale, out=first)
        exponentials = torch.exp2(shifted, out=second)
        torch.sum(exponentials, 1, keepdim=True, out=totals[index])
        torch.sum(exponentials.mul_(shifted), 1, keepdim=True, out=weighted[index])
    return torch.stack(_merge(totals.log2() - shifts, weighted / totals - shifts, targets * here * tiles.scale))[..., 0]


def _merge(normalizers: Tensor, means: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Joins the summaries of parts of the vocabulary, stacked on the first axis. No parts give -inf, 0 and 0."""
    if len(normalizers) == 0:
        return normalizers.sum(0).fill_(-math.inf), means.sum(0), targets.sum(0)
    peak = normalizers.amax(0)
    shares = (normalizers - peak).exp2()
    total = shares.sum(0)
    return peak + total.log2(), (shares * means).sum(0) / total, targets.sum(0)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)


def _cut(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _from_all_ranks(local: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None or group.size() == 1 or local.numel() == 0:
        return local[None]
    gathered = local.new_empty(group.size(), *local.shape)
    dist.all_gather(list(gathered), local, group=group)
    return gathered

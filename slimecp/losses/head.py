"""Log-probs and entropy straight from hidden states, without ever holding tokens x vocabulary.

With logits z = h Wᵀ / temperature and p = softmax(z):
    log p[y] = z[y] - logsumexp(z)            d/dz = onehot(y) - p
    entropy  = logsumexp(z) - Σ p z           d/dz = -p (log p + entropy)
The logits exist one tile of tokens x vocabulary at a time, and backward computes them again. Square tiles spare a GPU
a pass over the weight's gradient for every few tokens, and fit a CPU's cache. Exponentials are in base 2, which is
cheaper, so `z` and whatever is derived from it are in bits until they are returned.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from slimecp.losses.tiles import FusedTiles, Terms, Tiles, TorchTiles
from slimecp.ops import KernelCheck, resolve_backend
from slimecp.ops.products import add_product

_NATS_PER_BIT = math.log(2)


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [padded vocabulary / TP, H]
    vocab_size: int  # without padding
    temperature: float
    tile: tuple[int, int]  # tokens, vocabulary entries
    group: dist.ProcessGroup | None = None  # the ranks that split the vocabulary
    backend: str = "auto"  # as for the ops: all but torch fuse the passes over a tile

    def score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """hidden [N, H], targets [N] -> log-probs and entropies, [N] float32, equal on all ranks of the group.

        The gradient of `hidden` is this rank's share; the caller sums it over the group.
        """
        return _Score.apply(hidden, self.weight, targets, self, None)

    def score_and_rank(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probs, and whether no token is likelier than each target. It takes no further product."""
        best = hidden.new_full((len(hidden),), -math.inf, dtype=torch.float32)
        log_probs, _ = _Score.apply(hidden, self.weight, targets, self, best)
        return log_probs, torch.isclose(log_probs.detach(), best, atol=1e-5)


def check_head_kernels(check: KernelCheck, last_width: int) -> None:
    """On a whole tile and the last one. All that is compiled in of a width is whether it is 1, or 16 divides it."""
    whole = 4608 if check.on_gpu else 32  # more than one step of a kernel's loop
    vocabulary = whole + min(last_width, 16 + last_width % 16)
    targets = torch.linspace(0, vocabulary - 1, check.rows, device=check.device).long()

    def score(hidden: Tensor, weight: Tensor, backend: str) -> tuple[Tensor, Tensor]:
        return Head(weight, vocabulary, 0.7, (check.rows, whole), backend=backend).score(hidden, targets)

    check.compare("output head", score, hidden=check.normal(check.rows, 64), weight=check.normal(vocabulary, 64) / 4)


def _tiles(head: Head, hidden: Tensor, targets: Tensor) -> Tiles:
    first_token = head.group.rank() * len(head.weight) if head.group else 0
    weight = head.weight[: max(head.vocab_size - first_token, 0)]
    kind = TorchTiles if resolve_backend(head.backend, hidden.device) == "torch" else FusedTiles
    return kind(hidden, weight, targets - first_token, 1 / (head.temperature * _NATS_PER_BIT), head.tile)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head, best: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`best` starts at -inf, and gets each row's largest log-prob."""
        tiles = _tiles(head, hidden, targets)
        tiles.peaks = best
        local = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for rows in tiles.rows:
            local[:, rows] = torch.stack(_merge(*tiles.summaries(rows)))
        normalizer, mean, target = _merge(*_from_all_ranks(local, head.group).unbind(1))
        entropy = (normalizer - mean) * _NATS_PER_BIT
        if best is not None:
            best.copy_((_from_all_ranks(best, head.group).amax(0) - normalizer) * _NATS_PER_BIT)
        ctx.head = head
        ctx.save_for_backward(hidden, targets, normalizer, entropy)
        ctx.set_materialize_grads(False)
        return (target - normalizer) * _NATS_PER_BIT, entropy

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, normalizer, entropy = ctx.saved_tensors
        head: Head = ctx.head
        tiles = _tiles(head, hidden, targets)
        at_target = torch.zeros_like(entropy) if d_log_probs is None else d_log_probs / head.temperature
        terms = Terms(normalizer, -at_target, None, at_target)
        if d_entropy is not None:
            d_entropy = d_entropy / head.temperature
            terms = Terms(normalizer, -at_target - d_entropy * entropy, d_entropy * -_NATS_PER_BIT, at_target)
        d_hidden, d_weight, buffer = torch.empty_like(hidden), None, getattr(head.weight, "main_grad", None)
        # Under Megatron, tiles add straight into its float32 gradient buffer. The weight is not marked as done, so a
        # tied embedding's own gradient is still added there afterwards.
        if ctx.needs_input_grad[1]:
            d_weight = torch.zeros_like(head.weight, dtype=torch.float32) if buffer is None else buffer
        for rows in tiles.rows:
            d_rows = torch.zeros_like(hidden[rows], dtype=torch.float32)
            for columns, d_product in zip(tiles.columns, tiles.gradients(rows, terms), strict=True):
                add_product(d_rows, d_product, head.weight[columns])
                if d_weight is not None:
                    add_product(d_weight[columns], d_product.T, hidden[rows])
            d_hidden[rows] = d_rows
        returned = None if d_weight is None or d_weight is buffer else d_weight.to(head.weight.dtype)
        return d_hidden, returned, None, None, None


def _merge(normalizers: Tensor, means: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Joins the summaries of parts of the vocabulary, stacked on the first axis. No parts give -inf, 0 and 0."""
    if len(normalizers) == 0:
        return normalizers.sum(0).fill_(-math.inf), means.sum(0), targets.sum(0)
    peak = normalizers.amax(0)
    shares = (normalizers - peak).exp2()
    total = shares.sum(0)
    return peak + total.log2(), (shares * means).sum(0) / total, targets.sum(0)


def _from_all_ranks(local: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None or group.size() == 1 or local.numel() == 0:
        return local[None]
    gathered = local.new_empty(group.size(), *local.shape)
    dist.all_gather(list(gathered), local, group=group)
    return gathered

"""Log-probs and entropy straight from hidden states, without ever holding tokens x vocabulary.

With logits z = h Wᵀ / temperature and p = softmax(z):
    log p[y] = z[y] - logsumexp(z)            d/dz = onehot(y) - p
    entropy  = logsumexp(z) - Σ p z           d/dz = -p (z - Σ p z)
Forward keeps only logsumexp(z) and Σ p z per token. Backward computes each chunk's logits again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# Stands for -inf in padded columns, because 0 x -inf is NaN.
_NEVER = -1e30


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [padded vocabulary / TP, H]
    vocab_size: int  # without padding
    temperature: float
    chunk_tokens: int
    group: dist.ProcessGroup | None = None  # the ranks that split the vocabulary

    def score(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """hidden [N, H], targets [N] -> log-probs and entropies, [N] float32, equal on all ranks of the group.

        The gradient of `hidden` is this rank's share; the caller sums it over the group.
        """
        return _Score.apply(hidden, self.weight, targets, self)

    @property
    def first_token(self) -> int:
        return self.group.rank() * len(self.weight) if self.group else 0

    def chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields rows, their float32 logits, and scratch space like those. All chunks use the same two buffers."""
        real_columns = max(self.vocab_size - self.first_token, 0)
        shape = (min(self.chunk_tokens, len(hidden)), len(self.weight))
        buffers = [hidden.new_empty(shape, dtype=torch.float32) for _ in range(2)]
        for start in range(0, len(hidden), self.chunk_tokens):
            rows = slice(start, start + self.chunk_tokens)
            logits, scratch = (buffer[: len(hidden) - start] for buffer in buffers)
            logits.copy_(torch.mm(hidden[rows], self.weight.T, out=_in_dtype(hidden.dtype, logits, scratch)))
            if self.temperature != 1:
                logits /= self.temperature
            logits[:, real_columns:] = _NEVER
            yield rows, logits, scratch

    def locate(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's column on this rank, [N, 1], and whether this rank has it at all, [N]."""
        columns = targets - self.first_token
        here = (columns >= 0) & (columns < len(self.weight))
        return (columns * here)[:, None], here


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, head: Head) -> tuple[Tensor, Tensor]:
        columns, here = head.locate(targets)
        local = hidden.new_empty(3, len(hidden), dtype=torch.float32)  # logsumexp, Σ p z and z[y], of this rank
        for rows, logits, scratch in head.chunks(hidden):
            local[2, rows] = logits.gather(1, columns[rows])[:, 0]
            peak = logits.amax(1)
            exponentials = torch.exp(logits.sub_(peak[:, None]), out=scratch)
            total = exponentials.sum(1)
            local[0, rows] = peak + total.log()
            local[1, rows] = peak + exponentials.mul_(logits).sum(1) / total
        local[2] *= here
        normalizers, means, target_logits = _from_all_ranks(local, head.group).unbind(1)
        normalizer = normalizers.logsumexp(0)
        mean = ((normalizers - normalizer).exp() * means).sum(0)
        ctx.head = head
        ctx.save_for_backward(hidden, targets, normalizer, mean)
        ctx.set_materialize_grads(False)
        return target_logits.sum(0) - normalizer, normalizer - mean

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, normalizer, mean = ctx.saved_tensors
        head: Head = ctx.head
        columns, here = head.locate(targets)
        d_log_probs = torch.zeros_like(mean) if d_log_probs is None else d_log_probs / head.temperature
        d_hidden = torch.empty_like(hidden)
        # Under Megatron, chunks add straight into its float32 gradient buffer, which saves a copy of the weight.
        buffer = getattr(head.weight, "main_grad", None)
        d_weight = torch.zeros_like(head.weight, dtype=torch.float32) if buffer is None else buffer
        for rows, logits, scratch in head.chunks(hidden):
            factor = -d_log_probs[rows, None]
            if d_entropy is not None:
                deviations = torch.sub(logits, mean[rows, None], out=scratch)
                factor = deviations.mul_(d_entropy[rows, None] / -head.temperature).add_(factor)
            d_logits = logits.sub_(normalizer[rows, None]).exp_().mul_(factor)
            d_logits = d_logits.scatter_add_(1, columns[rows], (d_log_probs[rows] * here[rows])[:, None])
            d_logits = _in_dtype(hidden.dtype, logits, scratch).copy_(d_logits)
            torch.mm(d_logits, head.weight, out=d_hidden[rows])
            if d_weight.dtype == hidden.dtype:
                d_weight.addmm_(d_logits.T, hidden[rows])
            else:
                d_weight.add_(d_logits.T @ hidden[rows])
        return d_hidden, d_weight.to(head.weight.dtype) if buffer is None else None, None, None


def _in_dtype(dtype: torch.dtype, logits: Tensor, scratch: Tensor) -> Tensor:
    """Where the logits lie in the model's dtype. In float32 that is where they are, and copying does nothing."""
    return logits if dtype == logits.dtype else scratch.view(-1).view(dtype)[: logits.numel()].view(logits.shape)


def _from_all_ranks(local: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    if group is None or group.size() == 1 or local.numel() == 0:
        return local[None]
    gathered = local.new_empty(group.size(), *local.shape)
    dist.all_gather(list(gathered), local, group=group)
    return gathered

"""The delta rule's chunk form in torch, for a batch of chunks.

Within a chunk, G is the running sum of g and D[i, j] = exp(G_i - G_j) for i >= j. With S the incoming state:

    E  = (I + strict(K K' * D) diag(beta))^-1 (V - exp(G) K S)      what the state fails to predict of each value
    O  = exp(G) Q S + (Q K' * D) diag(beta) E
    S+ = exp(G_last) S + (beta exp(G_last - G) K)' E

Only the lines with S run chunk by chunk. Tensors are [chunks, key heads, value heads per key head, tokens, ...].
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from slimecp.ops.constants import MIN_LOG_DECAY, NORM_EPS


def floored_exp(log: Tensor) -> Tensor:
    """exp, kept away from overflow above the diagonal and from denormals, which are slow on many CPUs."""
    return log.clamp(MIN_LOG_DECAY, 0).exp_()


def row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1)


def _steps(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Per chunk, each tensor's batch of matrices."""
    return list(zip(*(x.flatten(1, 2).unbind() for x in tensors), strict=True))


class Chunks:
    """The terms that do not depend on the state. q and k have one value head per key head; padding rows are zero."""

    def __init__(self, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> None:
        self.q_scale, self.k_scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().add_(NORM_EPS).rsqrt_() for x in (q, k)
        )
        self.q_scale *= q.shape[-1] ** -0.5
        self.q, self.k, self.beta = q * self.q_scale, k * self.k_scale, beta
        self._apply_decay(g)

    def _apply_decay(self, g: Tensor) -> None:
        """Sets the terms that the scans read."""
        beta = self.beta
        total = g.clamp(min=MIN_LOG_DECAY).cumsum(-1)
        self.from_start, self.to_end = floored_exp(total), floored_exp(total[..., -1:] - total)
        self.carry = self.from_start[..., -1:, None]
        self.decay = floored_exp(total.unsqueeze(-1) - total.unsqueeze(-2)).tril_()
        self.kk = (self.k @ self.k.mT).tril_(-1)
        # The decay is a diagonal similarity, so it can be applied after the inverse.
        self.inverse = self._inverted().mul_(self.decay)
        self.read_k = self.k * self.from_start.unsqueeze(-1)
        self.write_k = self.k * (beta * self.to_end).unsqueeze(-1)

    def _inverted(self) -> Tensor:
        system = self.kk * self.beta.unsqueeze(-2)
        identity = torch.eye(system.shape[-1], dtype=system.dtype, device=system.device)
        return torch.linalg.solve_triangular(system.mT, identity, upper=True, unitriangular=True).mT

    @cached_property
    def qk(self) -> Tensor:
        return self.q @ self.k.mT

    @cached_property
    def scores(self) -> Tensor:
        return (self.decay * self.qk).mul_(self.beta.unsqueeze(-2))

    @cached_property
    def read_q(self) -> Tensor:
        return self.q * self.from_start.unsqueeze(-1)

    def _new_states(self, v: Tensor) -> Tensor:
        return v.new_empty(len(v) + 1, *v.shape[1:3], self.k.shape[-1], v.shape[-1])

    def scan_fwd(self, v: Tensor, resets: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """Returns the state before each chunk and after the last, and E. `resets` replaces a chunk's incoming state."""
        states, errors = self._new_states(v), torch.empty_like(v)
        steps = _steps(states[:-1], states[1:], errors, v, self.read_k, self.write_k.mT, self.inverse, self.carry)
        for reset, (state, after, error, value, read_k, write_k, inverse, carry) in zip(resets, steps, strict=True):
            if reset is not None:
                state.copy_(reset)
            torch.bmm(inverse, torch.baddbmm(value, read_k, state, alpha=-1), out=error)
            torch.mul(state, carry, out=after).baddbmm_(write_k, error)
        return states, errors

    def outputs(self, states: Tensor, errors: Tensor) -> Tensor:
        out = self.scores @ errors
        out.flatten(0, 2).baddbmm_(self.read_q.flatten(0, 2), states[:-1].flatten(0, 2))
        return out

    def scan_bwd(self, d_out: Tensor, resets: Sequence[Tensor | None]) -> tuple[Tensor, Tensor]:
        """The mirror of `scan_fwd`: the gradients of the states and of v. `resets` replaces an outgoing state's."""
        d_states, d_v = self._new_states(d_out), torch.empty_like(d_out)
        d_errors = self.scores.mT @ d_out
        torch.bmm(self.read_q.mT.flatten(0, 2), d_out.flatten(0, 2), out=d_states[:-1].flatten(0, 2))
        steps = _steps(
            d_states[:-1], d_states[1:], d_errors, d_v, self.read_k.mT, self.write_k, self.inverse.mT, self.carry
        )
        for reset, step in zip(resets[::-1], steps[::-1], strict=True):
            d_state, d_after, d_error, d_value, read_k, write_k, inverse, carry = step
            if reset is not None:
                d_after.copy_(reset)
            torch.bmm(inverse, d_error.baddbmm_(write_k, d_after), out=d_value)
            d_state.addcmul_(d_after, carry).baddbmm_(read_k, d_value, alpha=-1)
        return d_states, d_v

    def gradients(
        self, d_out: Tensor, d_v: Tensor, errors: Tensor, states: Tensor, d_states: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients of the raw q and k, of g and of beta."""
        states, d_after = states[:-1], d_states[1:]
        q, k, beta = self.q, self.k, self.beta

        # Through the state.
        d_read_q = (d_out @ states.mT).mul_(self.from_start.unsqueeze(-1))
        d_read_k = (d_v @ states.mT).mul_(self.from_start.unsqueeze(-1))
        d_write = (errors @ d_after.mT).mul_(self.to_end.unsqueeze(-1))
        d_total = row_dots(d_read_q, q) - row_dots(d_read_k, k)
        d_beta = row_dots(d_write, k)
        written = d_beta * beta
        d_q = d_read_q.sum(2, keepdim=True)
        d_k = d_write.mul_(beta.unsqueeze(-1)).sub_(d_read_k).sum(2, keepdim=True)

        # Within the chunk.
        d_qk = (d_out @ errors.mT).mul_(self.decay)
        d_kk = (d_v @ errors.mT).mul_(self.decay).tril_(-1)  # negated
        pairs = (d_qk * self.qk).addcmul_(d_kk, self.kk, value=-1)
        d_beta += pairs.sum(-2)
        pairs.tril_(-1).mul_(beta.unsqueeze(-2))  # the diagonal would cancel, and leave only its rounding error
        d_total += pairs.sum(-1) - pairs.sum(-2)
        d_qk, d_kk = (x.mul_(beta.unsqueeze(-2)).sum(2, keepdim=True) for x in (d_qk, d_kk))
        d_q += d_qk @ k
        d_k += d_qk.mT @ q
        d_k -= (d_kk + d_kk.mT) @ k

        # A token's decay scales what is read from it onwards, what was written before it, and the carried state.
        d_g = d_total.flip(-1).cumsum(-1).flip(-1)
        d_g[..., 1:] += written[..., :-1].cumsum(-1)
        d_g += (row_dots(states.flatten(-2), d_after.flatten(-2)) * self.from_start[..., -1]).unsqueeze(-1)
        return *self._through_norms(d_q, d_k), d_g, d_beta

    def _through_norms(self, d_q: Tensor, d_k: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self.q, self.k
        d_q.addcmul_(q, row_dots(d_q, q).unsqueeze(-1), value=-q.shape[-1]).mul_(self.q_scale)
        d_k.addcmul_(k, row_dots(d_k, k).unsqueeze(-1), value=-1).mul_(self.k_scale)
        return d_q, d_k

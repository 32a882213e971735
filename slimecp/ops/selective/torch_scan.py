"""The selective scan's torch back end: one chunk at a time, all heads at once.

A group's states lie side by side, as [G, Dk, heads x Dv], so that its queries and keys meet them in one product.
"""

from collections.abc import Iterator
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.backend import accumulator_dtype
from slimecp.ops.constants import MIN_LOG_DECAY
from slimecp.ops.retention.scan import DecayingScan
from slimecp.ops.scan.spans import Span
from slimecp.ops.selective.scan import CHUNK, Inputs

_LOWEST_EXPONENT = -50.0  # far below any rounding. Lower ones lead to subnormal numbers, on which a CPU is very slow


def _decayed(exponents: Tensor) -> Tensor:
    return exponents.clamp(_LOWEST_EXPONENT, 0).exp_()


class _Chunk:
    def __init__(self, inputs: Inputs, steps: Tensor, log_decays: Tensor, tokens: slice) -> None:
        self.tokens, self.step, self.total = tokens, steps[tokens], log_decays[tokens].cumsum(0)  # [tokens, H]
        self.q, self.k = (x[tokens].to(steps.dtype).transpose(0, 1) for x in inputs[:2])  # [G, tokens, Dk]
        self.v = self.load(inputs.v)
        self.read, self.write = _decayed(self.total), _decayed(self.total[-1] - self.total)
        self.whole = self.read[-1].view(len(self.q), 1, -1, 1)

    def load(self, x: Tensor) -> Tensor:
        return x[self.tokens].to(self.step.dtype)

    def by_group(self, x: Tensor) -> Tensor:
        """[tokens, H, Dv] as [G, tokens, heads x Dv]."""
        return x.reshape(len(x), len(self.q), -1).transpose(0, 1)

    def through(self, rows: Tensor, state: Tensor) -> Tensor:
        """Queries or keys times a state, as [tokens, H, Dv]."""
        return (rows @ state).transpose(0, 1).reshape(self.v.shape)

    def advance(self, state: Tensor | None, keys: Tensor, values: Tensor) -> Tensor:
        if state is None:
            return keys.mT @ values
        return (state.unflatten(2, (-1, self.v.shape[2])) * self.whole).flatten(2).baddbmm_(keys.mT, values)

    def written(self) -> Tensor:
        return self.by_group(self.v * (self.write * self.step).unsqueeze(2))

    def d_read(self, d_out: Tensor) -> Tensor:
        return self.by_group(d_out * self.read.unsqueeze(2))

    def squares(self) -> tuple[Tensor, Tensor]:
        """The scores [G, 1, reader, writer], which are causal, and L [G, heads, reader, writer], which is not."""
        total = self.total.T.contiguous()
        pairs = (total.unsqueeze(2) - total.unsqueeze(1)).clamp_(_LOWEST_EXPONENT, 0).exp_()
        return (self.q @ self.k.mT).tril_().unsqueeze(1), pairs.unflatten(0, (len(self.q), -1))


class TorchSelective(DecayingScan[Inputs]):
    """It saves the spans' first states. Backward holds the states of one span's chunks."""

    inputs_type = Inputs

    def summarise_fwd(self, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if span.later:
                state = None
                for chunk in self._chunks(span):
                    state = chunk.advance(state, chunk.k, chunk.written())
                self._store(summaries[span.slot], state)
                log_decay = self._gates[1][span.start : span.start + span.length].sum(0)
                summaries[span.slot, ..., -1] = _decayed(log_decay).unsqueeze(1)

    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor:
        self.saved = (self.edge_states(gathered, reverse=False, summaries=summaries),)
        out, skips = self.inputs.v.new_empty(self.inputs.v.shape), self.inputs.skips.unsqueeze(1)
        for span in self.plan.spans:
            for chunk, state in self._states(span):
                scores, pairs = chunk.squares()
                values = (chunk.v * chunk.step.unsqueeze(2)).transpose(0, 1)
                result = (pairs.mul_(scores).flatten(0, 1) @ values).transpose(0, 1).addcmul_(chunk.v, skips)
                if state is not None:
                    result.addcmul_(chunk.through(chunk.q, state), chunk.read.unsqueeze(2))
                out[chunk.tokens] = result
        return out

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if span.earlier:
                d_state = None
                for chunk in self._chunks(span, reverse=True):
                    d_state = chunk.advance(d_state, chunk.q, chunk.d_read(chunk.load(d_out)))
                self._store(summaries[span.slot], d_state)

    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> list[Tensor]:
        inputs, (steps, log_decays) = self.inputs, self._gates
        d_outgoing = self.edge_states(gathered, reverse=True, summaries=summaries)
        # Those of q, k and v; then, for each token and head, of the step, the log-decay and the skip.
        results = [*(x.new_empty(x.shape) for x in inputs[:3]), *steps.new_empty(3, *steps.shape)]
        for span in self.plan.spans:
            d_state = self._side_by_side(d_outgoing[span.slot]) if span.later else None
            for chunk, state in reversed(list(self._states(span))):
                d_state, parts = self._backward(chunk, chunk.load(d_out), state, d_state)
                for result, part in zip(results, parts, strict=True):
                    result[chunk.tokens] = part
        d_steps, d_decays, d_skips = results[3:]
        d_decays.masked_fill_(log_decays <= MIN_LOG_DECAY, 0).mul_(self._rates)
        d_dt = d_steps.add_(d_decays).mul_((inputs.dt.to(steps.dtype) + inputs.step_bias).sigmoid_())
        wide = d_dt, d_decays.mul_(steps).sum(0), d_dt.sum(0), d_skips.sum(0)
        return [*results[:3], *(gradient.to(x.dtype) for gradient, x in zip(wide, inputs[3:], strict=True))]

    def _backward(
        self, chunk: _Chunk, d_out: Tensor, state: Tensor | None, d_state: Tensor | None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The gradient of the state that enters the chunk, and the chunk's part of the results."""
        (scores, pairs), d_by_head, step = chunk.squares(), d_out.transpose(0, 1), chunk.step.unsqueeze(2)
        d_pairs = d_by_head @ chunk.v.permute(1, 2, 0)
        d_skip = d_pairs.diagonal(dim1=1, dim2=2).T.clone()
        d_pairs = d_pairs.view_as(pairs).mul_(pairs)
        column_steps = chunk.step.T.contiguous().view(*pairs.shape[:2], 1, -1)
        d_scores = (d_pairs * column_steps).sum(1).tril_()
        diagonal = d_pairs.mul_(scores).flatten(0, 1).diagonal(dim1=1, dim2=2)
        by_own = diagonal.T.clone()
        diagonal.zero_()
        by_write = d_pairs.sum(2).flatten(0, 1).T
        d_total = d_pairs.mul_(column_steps).sum(3).flatten(0, 1).T
        d_q, d_k, d_read = d_scores @ chunk.k, d_scores.mT @ chunk.q, chunk.d_read(d_out)
        d_values = (pairs.mul_(scores).flatten(0, 1).mT @ d_by_head).transpose(0, 1)
        at_start = torch.zeros_like(d_total[0])  # <S, dS>
        if state is not None:
            d_q.baddbmm_(d_read, state.mT)
            by_read = (
                (chunk.q @ state).mul_(d_read).unflatten(2, (-1, self.value_dim)).sum(3).transpose(0, 1).flatten(1)
            )
            d_total += by_read
            at_start += by_read.sum(0)
        if d_state is not None:
            d_k.baddbmm_(chunk.written(), d_state.mT)
            d_written = chunk.through(chunk.k, d_state).mul_(chunk.write.unsqueeze(2))
            d_values += d_written
            by_write += d_written.mul_(chunk.v).sum(2)
            if state is not None:
                at_start += chunk.read[-1] * (state * d_state).sum(1).view(self.value_heads, -1).sum(1)
        d_total.addcmul_(by_write, chunk.step, value=-1)
        d_decay = at_start - (d_total.cumsum(0) - d_total)
        d_v = d_values.mul_(step).addcmul_(d_out, self.inputs.skips.unsqueeze(1))
        parts = d_q.transpose(0, 1), d_k.transpose(0, 1), d_v, by_own + by_write, d_decay, d_skip
        return chunk.advance(d_state, chunk.q, d_read), parts

    @property
    def _rates(self) -> Tensor:
        return -self.inputs.log_rates.to(accumulator_dtype(self.inputs.v)).exp()

    @cached_property
    def _gates(self) -> tuple[Tensor, Tensor]:
        """The steps and the log-decays, both [T, H]."""
        steps = F.softplus(self.inputs.dt.to(accumulator_dtype(self.inputs.v)) + self.inputs.step_bias)
        return steps, (steps * self._rates).clamp_(min=MIN_LOG_DECAY)

    def _chunks(self, span: Span, reverse: bool = False) -> Iterator[_Chunk]:
        starts = range(span.start, span.start + span.length, CHUNK)
        for start in reversed(starts) if reverse else starts:
            yield _Chunk(self.inputs, *self._gates, slice(start, min(start + CHUNK, starts.stop)))

    def _states(self, span: Span) -> Iterator[tuple[_Chunk, Tensor | None]]:
        """Each chunk, and the state that enters it."""
        state = self._side_by_side(self.saved[0][span.slot]) if span.earlier else None
        for chunk in self._chunks(span):
            yield chunk, state
            if chunk.tokens.stop < span.start + span.length:
                state = chunk.advance(state, chunk.k, chunk.written())

    def _side_by_side(self, state: Tensor) -> Tensor:
        return state.unflatten(0, (self.key_heads, -1)).transpose(1, 2).flatten(2)

    def _store(self, summary: Tensor, state: Tensor | None) -> None:
        assert state is not None
        summary[..., :-1] = state.unflatten(2, (-1, self.value_dim)).transpose(1, 2).flatten(0, 1)

"""KDA's torch back end. scan.py says what levels and windows are."""

from collections.abc import Iterator

import torch
from torch import Tensor

from slimecp.ops.delta_rule.torch_chunks import Chunks, floored_exp, row_dots
from slimecp.ops.delta_rule.torch_scan import TorchScan


class KimiChunks(Chunks):
    """g has a column for each key channel. `qk` and `kk` include the decay."""

    def _apply_decay(self, g: Tensor) -> None:
        q, k, self.g = self.q, self.k, g
        self.onwards = g.new_ones(g.shape[-2], g.shape[-2]).triu_(1)  # the window from each token to the chunk's end
        self.from_start, self.to_end = floored_exp(g.cumsum(-2)), floored_exp(self.onwards @ g)
        self.carry = self.from_start[..., -1:, :].mT
        self.qk = torch.diag_embed(row_dots(q, k))
        self.kk = torch.zeros_like(self.qk)
        for _, pairs, decay in self._levels():
            keys = k * decay
            self.kk.addcmul_(keys @ keys.mT, pairs)
            self.qk.addcmul_(decay.mul_(q) @ keys.mT, pairs)
        self.scores, self.inverse = self.qk * self.beta.unsqueeze(-2), self._inverted()
        self.read_q, self.read_k = q * self.from_start, k * self.from_start
        self.write_k = (k * self.to_end).mul_(self.beta.unsqueeze(-1))

    def _levels(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each level's windows, the pairs that it parts, and the decay between each token and its cut."""
        columns = torch.arange(self.g.shape[-2], device=self.g.device)
        rows = columns.unsqueeze(-1)
        for level in range((len(rows) - 1).bit_length()):
            cuts = (rows | (2**level - 1)) & ~(2**level)  # the last token before the cut
            windows = ((columns > rows) ^ (columns > cuts)).to(self.g.dtype)
            pairs = ((rows ^ columns) >> level == 1) & (rows > columns)
            yield windows, pairs.to(self.g.dtype), floored_exp(windows @ self.g)

    def gradients(
        self, d_out: Tensor, d_v: Tensor, errors: Tensor, states: Tensor, d_states: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        states, d_after = states[:-1], d_states[1:]
        q, k, beta = self.q, self.k, self.beta

        # Through the state.
        d_q = (d_out @ states.mT).mul_(self.from_start)
        d_k = (d_v @ states.mT).mul_(self.from_start).neg_()
        d_write = (errors @ d_after.mT).mul_(self.to_end)
        d_beta = row_dots(d_write, k)
        d_write *= beta.unsqueeze(-1)
        d_g = (1 - self.onwards).mT @ (d_q * q).addcmul_(d_k, k)
        d_g += self.onwards.mT @ (d_write * k)
        d_g += row_dots(states, d_after).unsqueeze(-2) * self.carry.mT
        d_k += d_write

        # Within the chunk.
        d_qk, d_kk = d_out @ errors.mT, (d_v @ errors.mT).neg_()
        d_beta += (d_qk * self.qk).addcmul_(d_kk, self.kk).sum(-2)
        d_qk, d_kk = (x.mul_(beta.unsqueeze(-2)) for x in (d_qk, d_kk))
        own = d_qk.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        d_q.addcmul_(k, own)
        d_k.addcmul_(q, own)
        for windows, pairs, decay in self._levels():
            keys, via_q, via_k = k * decay, d_qk * pairs, d_kk * pairs
            d_queries = (via_q @ keys).mul_(decay)
            d_keys = (via_q.mT @ (q * decay)).add_((via_k + via_k.mT) @ keys).mul_(decay)
            d_q += d_queries
            d_k += d_keys
            d_g += windows.mT @ d_queries.mul_(q).addcmul_(d_keys, k)
        return *self._through_norms(d_q, d_k), d_g, d_beta


class TorchKimi(TorchScan):
    """Takes the delta rule's inputs, with g [T, H, Dk] already floored."""

    chunks_type, largest_chunk = KimiChunks, 32  # every level costs a product over the whole chunk

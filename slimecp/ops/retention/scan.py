"""What retention's back ends share.

With d the decay, the output is `o_t = sum over s <= t of d^(t-s) (q_t . k_s) v_s`. Every gradient is the same sum with
the tensors in other roles, so a back end needs only a sweep in either direction:

    dq_t = sum over s <= t of d^(t-s) (do_t . v_s) k_s      which reads the state S = sum of k v', transposed
    dv_s = sum over t >= s of d^(t-s) (k_s . q_t) do_t      which reads its gradient dS = sum of q do'
    dk_s = sum over t >= s of d^(t-s) (v_s . do_t) q_t      which reads dS, transposed

Token i of n reads an incoming state times d^(i+1), and reaches the outgoing one times d^(n-1-i). In reverse the two
factors change places.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slimecp.ops.scan.driver import SpanScan


class Inputs(NamedTuple):
    q: Tensor  # [T, H, Dk]
    k: Tensor  # [T, H, Dk]
    v: Tensor  # [T, H, Dv]
    log_decay: Tensor  # [H]


class Sweep(NamedTuple):
    """A state that sums `keys values'` along every span."""

    keys: Tensor
    values: Tensor
    reverse: bool


class Read(NamedTuple):
    """Queries that are matched with a sweep's keys and collect its values or, if transposed, the other way round."""

    queries: Tensor
    transposed: bool = False


class DecayingScan[Tensors: tuple[Tensor, ...]](SpanScan[Tensors]):
    """Nothing is erased, so M is a multiple of the identity. A summary holds its diagonal, as one column."""

    @property
    def transition_columns(self) -> int:
        return 1

    def advance(self, summary: Tensor, state: Tensor, *, reverse: bool) -> Tensor:
        offset, diagonal = summary.split([self.value_dim, 1], dim=-1)
        return torch.addcmul(offset, diagonal, state)


class RetentionScan(DecayingScan[Inputs]):
    inputs_type = Inputs

    @abstractmethod
    def summarise(self, sweep: Sweep, summaries: Tensor) -> None:
        """Write B, the state that a span leaves if it starts from zero, for the spans that another one follows."""

    @abstractmethod
    def read(self, sweep: Sweep, incoming: Tensor, reads: Sequence[Read]) -> list[Tensor]:
        """One result per read. `incoming` holds the first states of the linked spans, by slot."""

    def summarise_fwd(self, summaries: Tensor) -> None:
        _, k, v, log_decay = self.inputs
        self.summarise(Sweep(k, v, reverse=False), summaries)
        for span in self.plan.spans:
            if span.earlier and span.later:
                summaries[span.slot, ..., -1] = (span.length * log_decay.to(summaries.dtype)).exp()[:, None]

    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor:
        q, k, v, _ = self.inputs
        self.saved = (self.edge_states(gathered, reverse=False, summaries=summaries),)
        return self.read(Sweep(k, v, reverse=False), self.saved[0], [Read(q)])[0]

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        self.d_out = d_out
        self.summarise(Sweep(self.inputs.q, d_out, reverse=True), summaries)

    def recompute(self) -> None:
        _, k, v, _ = self.inputs
        (self.d_q,) = self.read(Sweep(k, v, reverse=False), self.saved[0], [Read(self.d_out, transposed=True)])

    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, _ = self.inputs
        d_outgoing = self.edge_states(gathered, reverse=True, summaries=summaries)
        d_k, d_v = self.read(Sweep(q, d_out, reverse=True), d_outgoing, [Read(v, transposed=True), Read(k)])
        return self.d_q, d_k, d_v, None

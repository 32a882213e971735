"""flash-linear-attention's kernel as a back end, through its public function alone.

It shares no kernel with the Triton back end, so it is the way out if that one fails on some card. Under context
parallelism it pays for the summaries with extra passes.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from slimecp.ops.delta_rule.scan import Inputs, Scan
from slimecp.ops.local_blocks import upload
from slimecp.ops.scan.spans import Span, SpanPlan


def fla_delta_rule(inputs: Inputs, plan: SpanPlan, incoming: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Differentiable outputs of all the spans and, if `incoming` gives their states, their outgoing states."""
    device = inputs.v.device
    if ("fla", device) not in plan.tables:
        edges = np.array([*(span.start for span in plan.spans), len(inputs.v)])
        plan.tables["fla", device] = {"cu_seqlens": upload(edges, device), "cu_seqlens_cpu": torch.from_numpy(edges)}
    return _call(inputs, incoming, **plan.tables["fla", device])


def _call(inputs: Sequence[Tensor], incoming: Tensor | None, **edges: Tensor) -> tuple[Tensor, Tensor]:
    out, outgoing = chunk_gated_delta_rule(
        *(x.unsqueeze(0) for x in inputs),
        initial_state=incoming,
        output_final_state=incoming is not None,
        use_qk_l2norm_in_kernel=True,
        **edges,
    )
    return out.squeeze(0), outgoing


class FlaScan(Scan):
    def summarise_fwd(self, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if span.later:
                inputs = self._tokens_of(span)
                state = self.new_states(1, self.value_dim + (self.key_dim if span.earlier else 0)).zero_()
                # M is what becomes of an identity state when all values are zero.
                state[..., self.value_dim :].diagonal(dim1=2, dim2=3).fill_(1)
                inputs = inputs._replace(v=F.pad(inputs.v, (0, state.shape[-1] - self.value_dim)))
                summaries[span.slot, ..., : state.shape[-1]] = _call(inputs, state)[1][0]

    def outputs(self, summaries: Tensor, gathered: Tensor) -> Tensor:
        self.saved = (self.edge_states(gathered, reverse=False, summaries=summaries),)
        return fla_delta_rule(self.inputs, self.plan, self._per_span(self.saved[0], reverse=False))[0]

    def summarise_bwd(self, d_out: Tensor, summaries: Tensor) -> None:
        for span in self.plan.spans:
            if span.earlier:
                state = self.new_states(1, self.value_dim).zero_().requires_grad_()
                with torch.enable_grad():
                    out, _ = _call(self._tokens_of(span), state)
                (d_state,) = torch.autograd.grad(out, state, d_out[span.start : span.start + span.length])
                summaries[span.slot, ..., : self.value_dim] = d_state[0]

    def recompute(self) -> None:
        self.leaves = Inputs(*(x.detach().requires_grad_() for x in self.inputs))
        with torch.enable_grad():
            self.results = fla_delta_rule(self.leaves, self.plan, self._per_span(self.saved[0], reverse=False))

    def gradients(self, d_out: Tensor, summaries: Tensor, gathered: Tensor) -> Inputs:
        d_outgoing = self._per_span(self.edge_states(gathered, reverse=True, summaries=summaries), reverse=True)
        return Inputs(*torch.autograd.grad(self.results, self.leaves, (d_out, d_outgoing)))

    def _tokens_of(self, span: Span) -> Inputs:
        return Inputs(*(x.detach()[span.start : span.start + span.length] for x in self.inputs))

    def _per_span(self, edge_states: Tensor, *, reverse: bool) -> Tensor:
        states = self.new_states(len(self.plan.spans), self.value_dim).zero_()
        for index, span in enumerate(self.plan.spans):
            if span.links(reverse):
                states[index] = edge_states[span.slot]
        return states

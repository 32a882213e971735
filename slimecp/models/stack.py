"""A pipeline stage's layers, recomputed in backward as each micro-batch's `Pack` says.

No random state is saved for the replay, since no layer draws any.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack
from megatron.core.utils import make_viewless_tensor
from torch import Tensor

from slimecp.blocks.recomputation import Run, by_run, plain_runs
from slimecp.models.common import Pack
from slimecp.models.layer import DecoderLayer
from slimecp.ops.replay import Tape


class Stack(HybridStack):
    def forward(self, hidden_states: Tensor, *_: Any, packed_seq_params: Pack, **__: Any) -> Tensor:
        hidden, pack, config = hidden_states if self.pre_process else self.input_tensor, packed_seq_params, self.config
        if self.pre_process and (scale := config.architecture.embedding_scale) != 1:
            hidden = hidden * scale
        embeddings = hidden.detach() if pack.carries_embeddings else None
        if embeddings is not None and not self.pre_process:
            hidden, embeddings = hidden[: len(hidden) // 2], embeddings[len(hidden) // 2 :]
        runs = pack.runs or plain_runs(len(self.layers), config.recompute_method, config.recompute_num_layers)
        for run, layers in by_run(runs, list(self.layers)):
            if run.recomputed and torch.is_grad_enabled() and (hidden.requires_grad or _any_trained(layers)):
                # Behind frozen weights the input needs no gradient, and backward would never come here.
                hidden = hidden if hidden.requires_grad else hidden.detach().requires_grad_()
                hidden = _Recomputed.apply(hidden, _taped(run, layers, pack))
            else:
                for layer in layers:
                    hidden = layer(hidden, packed_seq_params=pack)
        if self.post_process:
            hidden = self.final_norm(hidden)
            if embeddings is not None:
                pack.embeddings = embeddings
        elif embeddings is not None:
            hidden = torch.cat([hidden, embeddings])
        return make_viewless_tensor(hidden, hidden.requires_grad, keep_graph=True)  # the schedule frees it once sent


def _any_trained(layers: Sequence[DecoderLayer]) -> bool:
    return any(parameter.requires_grad for layer in layers for parameter in layer.parameters())


def _taped(run: Run, layers: Sequence[DecoderLayer], pack: Pack) -> Callable[[Tensor], Tensor]:
    tapes = [*map(Tape, run.kept[:-1]), Tape(run.kept[-1], unread=layers[-1].spec.unread)]

    def forward(hidden: Tensor) -> Tensor:
        for layer, tape in zip(layers, tapes, strict=True):
            with tape.running():
                hidden = layer(hidden, packed_seq_params=pack)
        return hidden

    return forward


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, forward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.replay = forward
        return forward(hidden)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        hidden = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            out = torch.autograd.graph.get_gradient_edge(ctx.replay(hidden))  # its values are freed at once
        torch.autograd.backward(out, d_out)
        return hidden.grad, None

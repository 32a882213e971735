"""The GDN layer as slime runs it under CP: every rank gathers the whole sequence and computes all of it.

It keeps our kernels, so a comparison shows the cost of the layout alone.
"""

from dataclasses import replace

import torch

from slimecp.models.gated_delta_net import GatedDeltaNet
from slimecp.ops import SequenceLayout


class GatheredGatedDeltaNet(GatedDeltaNet):
    def forward(self, hidden, pack):
        whole = _GatherSequence.apply(hidden, pack.layout)
        return pack.layout.shard(super().forward(whole, replace(pack, layout=SequenceLayout(pack.layout.seq_lens))))


class _GatherSequence(torch.autograd.Function):
    """Unlike `layout.gather`, it sums the gradient over the ranks, because each uses its own part of the result."""

    @staticmethod
    def forward(ctx, local, layout):
        ctx.layout = layout
        return layout.gather(local)

    @staticmethod
    def backward(ctx, grad):
        layout = ctx.layout
        gathered = grad.new_zeros(layout.cp_size * layout.local_tokens, *grad.shape[1:])
        for block, part in zip(layout.stream_blocks(gathered), grad.split(layout.block_tokens), strict=False):
            block[: len(part)] = part
        return layout.start_reduce_scatter(gathered)(), None

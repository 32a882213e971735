"""The gated delta rule, packed and context-parallel. docs/context-parallelism.md derives it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from slimecp.ops.backend import resolve_backend
from slimecp.ops.delta_rule.scan import Inputs, Scan
from slimecp.ops.delta_rule.spans import SpanPlan, plan_spans
from slimecp.ops.delta_rule.torch_scan import TorchScan
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.replay import remembered


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, layout: SequenceLayout, backend: str = "auto"
) -> Tensor:
    """Per value head, from S = 0 at each sample: `S <- exp(g) S`, `S <- S + k (beta (v - S'k))'`, `o = S'q`.

    q and k are [T, Hk, Dk] and raw: both are L2-normalised here, and q is scaled by Dk**-0.5. v is [T, Hv, Dv]; the
    log-decay g and beta are [T, Hv]. Value head j uses key head j // (Hv / Hk). Returns [T, Hv, Dv].
    """
    inputs = Inputs(q, k, v, g, beta)
    _check(inputs, layout)
    backend = resolve_backend(backend, v.device)
    if backend == "fla":
        from slimecp.ops.delta_rule.fla_scan import FlaScan, fla_delta_rule

        if layout.cp_size == 1:
            return fla_delta_rule(inputs, plan_spans(layout))[0]
        return _DeltaRule.apply(FlaScan, plan_spans(layout), layout, *inputs)
    if backend == "triton":
        from slimecp.ops.delta_rule.triton_scan import TritonScan, plan_for_card

        return _DeltaRule.apply(TritonScan, plan_for_card(layout, inputs), layout, *inputs)
    return _DeltaRule.apply(TorchScan, plan_spans(layout), layout, *inputs)


def _check(inputs: Inputs, layout: SequenceLayout) -> None:
    q, k, v, g, beta = inputs
    if not (q.ndim == v.ndim == 3 and q.shape == k.shape and g.shape == beta.shape == v.shape[:2]):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs._asdict().items())
        raise ValueError(f"expected q and k [T, Hk, Dk], v [T, Hv, Dv], g and beta [T, Hv], got {shapes}")
    if v.shape[1] % k.shape[1]:
        raise ValueError(f"{v.shape[1]} value heads cannot be shared evenly among {k.shape[1]} key heads")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    layout.check_tokens(q=q, v=v)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scan_type: type[Scan], plan: SpanPlan, layout: SequenceLayout, *inputs: Tensor) -> Tensor:
        def run() -> tuple[Tensor, ...]:
            scan = scan_type(Inputs(*inputs), plan)
            summaries = scan.new_states(plan.slots, scan.value_dim + scan.key_dim)
            scan.summarise_fwd(summaries)
            out = scan.outputs(summaries, layout.all_gather(summaries[: plan.shared_slots]))
            # Other ranks' transitions travel again in backward: saving them would grow with the group.
            return out, scan.keep(summaries), *scan.saved

        out, *saved = remembered("scan", run)
        ctx.save_for_backward(*inputs, *saved)
        ctx.scan_type, ctx.plan, ctx.layout = scan_type, plan, layout
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, g, beta, kept, *saved = ctx.saved_tensors
        scan = ctx.scan_type(Inputs(q, k, v, g, beta), ctx.plan, tuple(saved))
        summaries = scan.restore(kept)
        scan.summarise_bwd(d_out, summaries)
        gathered = ctx.layout.start_all_gather(summaries[: ctx.plan.shared_slots])
        scan.recompute()
        return None, None, None, *scan.gradients(d_out, summaries, gathered())

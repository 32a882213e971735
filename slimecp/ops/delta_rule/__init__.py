"""The gated delta rule, packed and context-parallel. docs/context-parallelism.md derives it."""

from torch import Tensor

from slimecp.ops.backend import resolve_backend
from slimecp.ops.delta_rule.scan import Inputs
from slimecp.ops.delta_rule.torch_scan import TorchScan
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.scan.driver import ScanFunction
from slimecp.ops.scan.spans import plan_spans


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

        if layout.cp_size == 1 and not layout.shares_prefixes:
            return fla_delta_rule(inputs, plan_spans(layout))[0]
        return ScanFunction.apply(FlaScan, plan_spans(layout), layout, *inputs)
    if backend == "triton":
        from slimecp.ops.delta_rule.triton_scan import TritonScan, plan_for_card

        return ScanFunction.apply(TritonScan, plan_for_card(layout, inputs), layout, *inputs)
    return ScanFunction.apply(TorchScan, plan_spans(layout), layout, *inputs)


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

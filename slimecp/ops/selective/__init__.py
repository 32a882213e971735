"""Mamba-2's selective scan, packed and context-parallel: retention with a decay for each token."""

from torch import Tensor

from slimecp.ops.backend import resolve_backend
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.scan.driver import ScanFunction
from slimecp.ops.scan.spans import plan_spans
from slimecp.ops.selective.scan import Inputs
from slimecp.ops.selective.torch_scan import TorchSelective


def selective_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dt: Tensor,
    log_rates: Tensor,
    step_bias: Tensor,
    skips: Tensor,
    layout: SequenceLayout,
    backend: str = "auto",
) -> Tensor:
    """Per head, from S = 0 at each sample: `S <- exp(-exp(log_rate) step) S + step k v'`, `o = S'q + skip v`.

    The step is `softplus(dt + step_bias)`. Mamba-2 calls q, k and v C, B and x, and the three weights A_log, dt_bias
    and D. q and k are [T, G, Dk], v is [T, H, Dv], dt is [T, H], and the weights are [H]. Head j uses group
    j // (H / G). Heads may have any size. Returns [T, H, Dv]. The `fla` back end runs our Triton kernels.

    The weights' gradients are this rank's share: sum them over the group.
    """
    inputs = Inputs(q, k, v, dt, log_rates, step_bias, skips)
    _check(inputs, layout)
    if resolve_backend(backend, v.device) == "torch":
        return ScanFunction.apply(TorchSelective, plan_spans(layout), layout, *inputs)
    from slimecp.ops.selective.triton_scan import TritonSelective

    return ScanFunction.apply(TritonSelective, plan_spans(layout), layout, *inputs)


def _check(inputs: Inputs, layout: SequenceLayout) -> None:
    q, k, v, dt, *weights = inputs
    per_token = q.ndim == v.ndim == 3 and q.shape == k.shape and dt.shape == v.shape[:2]
    if not (per_token and all(weight.shape == v.shape[1:2] for weight in weights)):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs._asdict().items())
        raise ValueError(f"expected q and k [T, G, Dk], v [T, H, Dv], dt [T, H] and three weights [H], got {shapes}")
    if v.shape[1] % k.shape[1]:
        raise ValueError(f"{v.shape[1]} heads cannot be shared evenly among {k.shape[1]} groups")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    layout.check_tokens(q=q, v=v)

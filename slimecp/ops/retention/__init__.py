"""RetNet's retention, packed and context-parallel: the delta rule's scheme with a scalar transition."""

from torch import Tensor

from slimecp.ops.backend import resolve_backend
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.retention.torch_scan import TorchRetention
from slimecp.ops.scan.driver import ScanFunction
from slimecp.ops.scan.spans import plan_spans


def causal_retention(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, layout: SequenceLayout, backend: str = "auto"
) -> Tensor:
    """Per head, from S = 0 at each sample: `S <- exp(log_decay) S + k v'`, `o = S'q`.

    q and k are [T, H, Dk] and are used as they are; v is [T, H, Dv]. Heads may have any size. log_decay is [H], at
    most 0 and constant: it gets no gradient. Returns [T, H, Dv]. The `fla` back end runs our Triton kernels.
    """
    if not (q.ndim == v.ndim == 3 and q.shape == k.shape and q.shape[1:2] == v.shape[1:2] == log_decay.shape):
        shapes = f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}, log_decay {list(log_decay.shape)}"
        raise ValueError(f"expected q and k [T, H, Dk], v [T, H, Dv] and log_decay [H], got {shapes}")
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if log_decay.requires_grad:
        raise ValueError("log_decay is a constant and would get no gradient; detach it")
    layout.check_tokens(q=q, v=v)
    if resolve_backend(backend, v.device) == "torch":
        return ScanFunction.apply(TorchRetention, plan_spans(layout), layout, q, k, v, log_decay)
    from slimecp.ops.retention.triton_scan import TritonRetention

    return ScanFunction.apply(TritonRetention, plan_spans(layout), layout, q, k, v, log_decay)

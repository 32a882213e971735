"""Kimi delta attention (KDA), packed and context-parallel: the delta rule with a decay for each key channel."""

import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.backend import accumulator_dtype, resolve_backend
from slimecp.ops.constants import MIN_LOG_DECAY
from slimecp.ops.kimi_delta.scan import Inputs
from slimecp.ops.kimi_delta.torch_scan import TorchKimi
from slimecp.ops.layout import SequenceLayout
from slimecp.ops.scan.driver import ScanFunction
from slimecp.ops.scan.spans import plan_spans


def kimi_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    log_rates: Tensor,
    step_bias: Tensor,
    layout: SequenceLayout,
    backend: str = "auto",
) -> Tensor:
    """Per head, from S = 0 at each sample: `S <- diag(exp(g)) S`, `S <- S + k (beta (v - S'k))'`, `o = S'q`.

    The log-decay g is `-exp(log_rates) softplus(a + step_bias)`, and beta is `sigmoid(b)`. q, k and a are [T, H, Dk], v
    is [T, H, Dv], b is [T, H], log_rates is [H] and step_bias [H, Dk]. q and k are raw: both are L2-normalised here,
    and q is scaled by Dk**-0.5. Returns [T, H, Dv]. The `fla` back end runs our Triton kernels.

    The weights' gradients are this rank's share: sum them over the group.
    """
    inputs = Inputs(q, k, v, a, b, log_rates, step_bias)
    _check(inputs, layout)
    if resolve_backend(backend, v.device) == "torch":
        wide = accumulator_dtype(v)
        g = -log_rates.to(wide).exp().unsqueeze(-1) * F.softplus(a.to(wide) + step_bias)
        gates = g.clamp(min=MIN_LOG_DECAY), b.to(wide).sigmoid()
        return ScanFunction.apply(TorchKimi, plan_spans(layout), layout, q, k, v, *gates)
    from slimecp.ops.delta_rule.triton_scan import plan_for_card
    from slimecp.ops.kimi_delta.triton_scan import TritonKimi

    return ScanFunction.apply(TritonKimi, plan_for_card(layout, inputs), layout, *inputs)


def _check(inputs: Inputs, layout: SequenceLayout) -> None:
    q, k, v, a, b, log_rates, step_bias = inputs
    per_token = q.ndim == v.ndim == 3 and q.shape == k.shape == a.shape and b.shape == q.shape[:2] == v.shape[:2]
    if not (per_token and log_rates.shape == q.shape[1:2] and step_bias.shape == q.shape[1:]):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs._asdict().items())
        raise ValueError(
            f"expected q, k and a [T, H, Dk], v [T, H, Dv], b [T, H], log_rates [H] and step_bias [H, Dk], got {shapes}"
        )
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must share a dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    layout.check_tokens(q=q, v=v)

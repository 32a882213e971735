"""What a back end of the delta rule provides. It sees tensors and spans, never a process group."""

from typing import NamedTuple

from torch import Tensor

from slimecp.ops.scan.driver import SpanScan


class Inputs(NamedTuple):
    """The op's arguments, or their gradients."""

    q: Tensor  # [T, Hk, Dk]
    k: Tensor  # [T, Hk, Dk]
    v: Tensor  # [T, Hv, Dv]
    g: Tensor  # [T, Hv]
    beta: Tensor  # [T, Hv]


class Scan(SpanScan[Inputs]):
    """The delta rule's transition M is a whole Dk x Dk matrix."""

    inputs_type = Inputs

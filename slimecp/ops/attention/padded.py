"""Keys and values of different widths, for kernels that take only one."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from slimecp.ops.attention.window import Gradients, Kernel, Window


class Padded:
    """Zeros change no score and no output. Each call pads its own part, so nothing padded is saved or sent."""

    def __init__(self, kernel: Kernel, size: int) -> None:
        self._kernel, self._size = kernel, size

    def forward(self, q: Tensor, k: Tensor, v: Tensor, window: Window) -> tuple[Tensor, Tensor]:
        window = replace(window, scale=window.scale_for(q))
        out, log_sum = self._kernel.forward(self._wide(q), self._wide(k), self._wide(v), window)
        return out[..., : v.shape[2]].contiguous(), log_sum

    def backward(
        self, d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, window: Window
    ) -> Gradients:
        window, wide = replace(window, scale=window.scale_for(q)), self._wide
        d_q, d_k, d_v = self._kernel.backward(wide(d_out), wide(q), wide(k), wide(v), wide(out), log_sum, window)
        return d_q[..., : q.shape[2]], d_k[..., : k.shape[2]], d_v[..., : v.shape[2]]

    def _wide(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, more)) if (more := self._size - x.shape[2]) else x

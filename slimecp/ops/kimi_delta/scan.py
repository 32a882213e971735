"""What KDA's back ends share. The scans and summaries are the delta rule's, and only a chunk's terms differ.

With G the running sum of the log-decays g in a chunk, tokens i > j meet through

    sum over channels c of x_ic k_jc exp(G_ic - G_jc)          x is q or k

That is a matrix product if the decay is split at some token r, as exp(G_i - G_r) exp(G_r - G_j). Unless r lies between
the two, one factor can overflow. So the chunk is halved again and again. Each *level* takes the pairs that its cuts
part, and splits their decay at the cut: one product a level, in which no factor exceeds 1.

Every exponent is a sum of g over a *window* of tokens, and never a difference of running sums. So it is the product of
a matrix of ones and zeros with g, and the transpose gives g's gradient. Neither cancels, however strong the decay.
"""

from typing import NamedTuple

from torch import Tensor


class Inputs(NamedTuple):
    """The op's arguments."""

    q: Tensor  # [T, H, Dk]
    k: Tensor  # [T, H, Dk]
    v: Tensor  # [T, H, Dv]
    a: Tensor  # [T, H, Dk]
    b: Tensor  # [T, H]
    log_rates: Tensor  # [H]
    step_bias: Tensor  # [H, Dk]

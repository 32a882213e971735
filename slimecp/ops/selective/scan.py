"""What the selective scan's back ends share.

In a chunk, let s be the steps, G the running sum of the log-decays g, L_ij = exp(G_i - G_j) for i >= j and else zero,
and w_j = exp(G_last - G_j). With S the state that enters and S' the one that leaves:

    o_i = exp(G_i) q_i S + sum over j of (q_i . k_j) L_ij s_j v_j + skip v_i
    S'  = exp(G_last) S + sum over j of w_j s_j k_j v_j'

The gradients of q, k and v are retention's. That of G_i is what token i reads, less what it writes:

    read_i    = exp(G_i) do_i . (q_i S)      + sum over j of P_ij         P_ij = (q_i . k_j) L_ij s_j (do_i . v_j)
    written_j = w_j s_j v_j . (k_j dS')      + sum over i of P_ij

and dg_t is <S, dS> less the sum of those differences before t, so it needs no further exchange. The sums nearly cancel
under a strong decay, and the rate then magnifies what is left. So both are taken from the same fp32 P, without its
diagonal, and never from the rounded o or dv.
"""

from typing import NamedTuple

from torch import Tensor

CHUNK = 64


class Inputs(NamedTuple):
    """The op's arguments, or their gradients."""

    q: Tensor  # [T, G, Dk]
    k: Tensor  # [T, G, Dk]
    v: Tensor  # [T, H, Dv]
    dt: Tensor  # [T, H]
    log_rates: Tensor  # [H]
    step_bias: Tensor  # [H]
    skips: Tensor  # [H]

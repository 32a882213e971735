"""Torch versions of the kernels of SGLang's speculative decoding, for drafts that are chains and not trees.

A request's `width` candidates are its newest token and then the draft's guesses. Signatures are SGLang's.
"""

from typing import Any

import torch
from torch import Tensor

from slimecp.cpu.sglang_kernels import causal_conv1d_update_cpu, fused_sigmoid_gating_delta_rule_update_cpu


def assign_req_to_token_pool_cpu(
    rows: Tensor, slot_table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _table_width: int
) -> None:
    cells = _cells(rows, starts, ends)
    slot_table[cells] = slots[: len(cells[0])].to(slot_table.dtype)


def assign_extend_cache_locs_cpu(
    rows: Tensor, slot_table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _table_width: int
) -> None:
    found = slot_table[_cells(rows, starts, ends)]
    slots[: len(found)] = found


def assign_draft_cache_locs_contiguous_cpu(
    rows: Tensor, slot_table: Tensor, lengths: Tensor, slots: Tensor, table_width: int, branches: int, steps: int
) -> None:
    assign_extend_cache_locs_cpu(rows, slot_table, lengths, lengths + branches * steps, slots, table_width)


def _cells(rows: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and columns of one span in each row, in order."""
    columns = starts.unsqueeze(1) + torch.arange(int((ends - starts).max()))
    inside = columns < ends.unsqueeze(1)
    return rows.unsqueeze(1).expand_as(columns)[inside], columns[inside]


def build_tree_kernel_efficient_cpu(
    _parents: Tensor,
    _best: Tensor,
    lengths: Tensor,
    _mask: Tensor,
    positions: Tensor,
    token_rows: Tensor,
    first_child: Tensor,
    _next_sibling: Tensor,
    *_sizes: int,
) -> None:
    """Attention over a chain is plainly causal, so nothing reads the mask."""
    requests, width = token_rows.shape
    offsets = torch.arange(width)
    positions.view(requests, width).copy_(lengths.unsqueeze(1) + offsets)
    token_rows.copy_(width * torch.arange(requests).unsqueeze(1) + offsets)
    first_child[:, :-1] = offsets[1:]


def verify_tree_greedy_cpu(
    *,
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    target_predict: Tensor,
    **_: Any,
) -> None:
    """Keeps the policy's own tokens, up to and including the first that the draft did not guess."""
    wrong = candidates[:, 1:] != target_predict[:, :-1]
    kept = torch.nn.functional.pad(wrong.cumsum(1), (1, 0)) == 0
    predicts.copy_(target_predict.flatten())
    accept_index.copy_(retrive_index.masked_fill(~kept, -1))
    accept_token_num.copy_(kept.sum(1) - 1)


def fill_bonus_tokens_cpu(accepted: Tensor, counts: Tensor, newest: Tensor, width: int) -> None:
    newest.copy_(accepted.flatten()[width * torch.arange(len(counts)) + counts - 1])


def convolve_candidates(
    x: Tensor,
    conv_states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    *,
    conv_state_indices: Tensor,
    intermediate_conv_window: Tensor,
    intermediate_state_indices: Tensor,
    **_: Any,
) -> Tensor:
    """x: [requests, C, width]. It leaves `conv_states` alone, and stores the window after each candidate."""
    windows, own_rows = conv_states[conv_state_indices], torch.arange(len(x))
    out = x.new_empty(x.mT.shape)
    for place, inputs in enumerate(x.unbind(-1)):
        out[:, place] = causal_conv1d_update_cpu(inputs, windows, weight, bias, activation, own_rows)
        intermediate_conv_window[intermediate_state_indices, place] = windows
    return out.mT


def delta_rule_over_candidates(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    ssm_states: Tensor,
    cache_indices: Tensor,
    intermediate_states_buffer: Tensor,
    intermediate_state_indices: Tensor,
    cache_steps: int,
    **_: Any,
) -> Tensor:
    """q, k, v: [1, requests * width, ...]. It leaves `ssm_states` alone, and stores the state after each candidate."""
    own_rows = torch.arange(len(a) // cache_steps)
    states, out = ssm_states[cache_indices[own_rows]], v.new_empty(v.shape)
    for place in range(cache_steps):
        rows = slice(place, None, cache_steps)
        inputs = {"q": q[:, rows], "k": k[:, rows], "v": v[:, rows], "a": a[rows], "b": b[rows]}
        out[:, rows] = fused_sigmoid_gating_delta_rule_update_cpu(
            A_log=A_log, dt_bias=dt_bias, initial_state_source=states, initial_state_indices=own_rows, **inputs
        )
        intermediate_states_buffer[intermediate_state_indices[own_rows], place] = states
    return out


def keep_accepted_states(caches: Any, slots: Tensor, last_accepted: Tensor, *_: Any, **__: Any) -> None:
    """Each cache is [layers, slots, ...], and what was stored for it [layers, requests, width, ...]."""
    stored = caches.intermediate_ssm, *caches.intermediate_conv_window
    for cache, by_candidate in zip((caches.temporal, *caches.conv), stored, strict=True):
        cache[:, slots] = by_candidate[:, torch.arange(len(slots)), last_accepted]


# The kernels that SGLang imports from `sgl_kernel`.
COMPILED_KERNELS = (
    assign_draft_cache_locs_contiguous_cpu,
    assign_extend_cache_locs_cpu,
    assign_req_to_token_pool_cpu,
    build_tree_kernel_efficient_cpu,
    fill_bonus_tokens_cpu,
    verify_tree_greedy_cpu,
)

"""Attention over SGLang's KV cache for many requests at once. Its own CPU back end takes them one by one."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# Requests are padded to the longest of their group. These bound the gathered keys and the mask of one group.
_MAX_KEYS = 1 << 15
_MAX_SCORES = 1 << 22


def cached_attention(
    query: Tensor,
    output: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_table: Tensor,
    table_rows: Tensor,
    key_lengths: Tensor,
    query_lengths: Tensor,
    scale: float,
) -> None:
    """Fills `output` with causal attention, where each request's queries are the last of its tokens.

    query, output: [packed tokens, H, D]; caches: [slots, Hkv, D]; slot_table: [rows, positions] of cache slots.
    """
    query_starts = query_lengths.cumsum(0) - query_lengths
    for requests, first, count in _groups(query_lengths.tolist(), key_lengths.tolist()):
        group = torch.tensor(requests)
        lengths = query_lengths[group].unsqueeze(1)
        # Padding repeats a request's last query and last key, so nothing unwritten is ever read.
        offsets = torch.arange(first, first + count).minimum(lengths - 1)
        positions = key_lengths[group].unsqueeze(1) - lengths + offsets
        key_positions = torch.arange(int(positions.max()) + 1)
        slots = slot_table[table_rows[group].unsqueeze(1), key_positions.minimum(positions[:, -1:])]
        rows = query_starts[group].unsqueeze(1) + offsets
        keys, values = (
            cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2).to(query.dtype)
            for cache in (key_cache, value_cache)
        )
        visible = (key_positions <= positions.unsqueeze(-1)).unsqueeze(1)
        output[rows] = F.scaled_dot_product_attention(
            query[rows].transpose(1, 2), keys, values, attn_mask=visible, scale=scale, enable_gqa=True
        ).transpose(1, 2)


def _groups(query_lengths: list[int], key_lengths: list[int]) -> Iterator[tuple[list[int], int, int]]:
    """Yields requests of similar length, with the first query and the number of queries to take from each."""
    pending = sorted(range(len(key_lengths)), key=key_lengths.__getitem__)
    while pending:
        group = [pending.pop()]
        keys, queries = key_lengths[group[0]], query_lengths[group[0]]
        while pending and 2 * key_lengths[pending[-1]] + 64 >= keys:
            widest = max(queries, query_lengths[pending[-1]])
            if (len(group) + 1) * keys > min(_MAX_KEYS, _MAX_SCORES // widest):
                break
            queries = widest
            group.append(pending.pop())
        step = max(1, _MAX_SCORES // keys)
        for first in range(0, queries, step):
            yield group, first, min(step, queries - first)

import pytest
import torch

from slimecp.cpu import sglang_attention


@pytest.mark.parametrize("max_scores", [1 << 22, 600], ids=["batched", "long-prompts-in-pieces"])
def test_matches_attention_computed_one_query_at_a_time(monkeypatch, max_scores):
    monkeypatch.setattr(sglang_attention, "_MAX_SCORES", max_scores)
    torch.manual_seed(0)
    key_lengths, query_lengths = [1, 5, 300, 7, 40, 41], [1, 5, 33, 1, 40, 2]
    table_rows = torch.randperm(6)
    slot_table = torch.randperm(6 * 300).view(6, 300).int()
    # Slots that no request owns hold NaN, which would spread if padding read them.
    keys, values = torch.full((2, 6 * 300, 2, 8), torch.nan)
    query, expected = torch.randn(sum(query_lengths), 4, 8), []
    for row, length, count in zip(table_rows, key_lengths, query_lengths, strict=True):
        slots = slot_table[row, :length]
        keys[slots], values[slots] = torch.randn(2, length, 2, 8)
        for position in range(length - count, length):
            k, v = (cache[slots[: position + 1]].double().repeat_interleave(2, 1) for cache in (keys, values))
            weights = (0.3 * torch.einsum("hd,thd->ht", query[len(expected)].double(), k)).softmax(-1)
            expected.append(torch.einsum("ht,thd->hd", weights, v))

    output = torch.empty_like(query)
    lengths = torch.tensor(key_lengths), torch.tensor(query_lengths)
    sglang_attention.cached_attention(query, output, keys, values, slot_table, table_rows, *lengths, scale=0.3)
    torch.testing.assert_close(output, torch.stack(expected).float())

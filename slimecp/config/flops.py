"""Model FLOPs by formula, for balancing work and for throughput figures. Backward costs twice the forward."""

from slimecp.config.architecture import Architecture


def forward_flops(model: Architecture, tokens: int, scored_tokens: int) -> int:
    """One forward pass over one sample, of which `scored_tokens` go through the output head."""
    attention_layers = model.layer_types.count("full_attention")
    gdn_layers = model.layers - attention_layers
    per_token = attention_layers * _attention_weights(model) + gdn_layers * _gdn_products(model)
    per_token += model.layers * _mlp_weights(model)
    # Each query meets the keys up to its own, once for the scores and once for the values.
    attention = attention_layers * model.heads * model.head_dim * tokens * (tokens + 1)
    head = scored_tokens * model.hidden_size * model.vocab_size
    return 2 * (tokens * per_token + attention + head)


def _attention_weights(model: Architecture) -> int:
    query_sized = 3 if model.attention_gate else 2  # the query, the output and perhaps a gate
    return model.hidden_size * model.head_dim * (query_sized * model.heads + 2 * model.kv_heads)


def _gdn_products(model: Architecture) -> int:
    if (gdn := model.gdn) is None:
        return 0
    keys, values = gdn.key_heads * gdn.key_dim, gdn.value_heads * gdn.value_dim
    projections = model.hidden_size * (2 * keys + 3 * values + 2 * gdn.value_heads)
    convolution = (2 * keys + values) * gdn.conv_width
    recurrence = 3 * values * gdn.key_dim  # the state is read by the key, written, and read by the query
    return projections + convolution + recurrence


def _mlp_weights(model: Architecture) -> int:
    if (moe := model.moe) is None:
        return 3 * model.hidden_size * (model.ffn_size or 0)
    return model.hidden_size * (3 * (moe.top_k * moe.expert_size + moe.shared_expert_size) + moe.experts + 1)

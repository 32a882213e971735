"""Model FLOPs by formula, for balancing work and for throughput figures. Backward costs twice the forward."""

from slimecp.blocks import Architecture


def forward_flops(model: Architecture, tokens: int, scored_tokens: int) -> int:
    """One forward pass over one sample, of which `scored_tokens` go through the output head."""
    head = 2 * scored_tokens * model.hidden_size * model.vocab_size
    return tokens * model.token_flops + causal_pairs(tokens) * model.pair_flops + head


def causal_pairs(tokens: int) -> int:
    """Each query meets the keys up to its own."""
    return tokens * (tokens + 1) // 2


def training_flops(products: float, attention: float, frozen: bool) -> float:
    """Forward and backward, from the two parts of a forward pass. Frozen weights need no gradient of their own."""
    return (2 if frozen else 3) * products + 3 * attention

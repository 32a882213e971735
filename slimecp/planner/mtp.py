"""What training the MTP head costs the last stage. It runs forward and backward at once, and recomputes nothing."""

from slimecp.blocks import Layer, Share
from slimecp.blocks.mtp import joining_flops
from slimecp.config import Config
from slimecp.planner.layers import head_cost
from slimecp.planner.shapes import RankShape


def trained_mtp_layer(config: Config) -> Layer | None:
    return config.architecture.mtp_layer if config.mtp.enable_mtp_training else None


def mtp_flops(config: Config, share: Share) -> tuple[float, float]:
    """Of a forward pass without the logits: its products, and its attention."""
    if (layer := trained_mtp_layer(config)) is None:
        return 0.0, 0.0
    joining = joining_flops(config.architecture) * share.own_tokens
    return share.flops(layer.token_flops) + joining, share.flops(0, layer.pair_flops)


def mtp_peak(rank: RankShape, layer: Layer) -> int:
    """Bytes beyond what the policy's layers have saved."""
    cost, stream = layer.memory(rank.share), rank.stream
    held = 5 * stream  # the final norm's input and output, that output a row later, and the two halves of the join
    scoring, joining = cost.saved + head_cost(rank).backward, 3 * stream + rank.weights(2 * rank.model.hidden_size)
    return held + max(scoring, cost.backward + stream, joining)

"""The activations of the head, in bytes."""

from slimecp.blocks import Cost
from slimecp.planner.shapes import RankShape


def head_cost(rank: RankShape, holds_logits: bool = False) -> Cost:
    """The final norm and the output head, with every token scored."""
    hidden = rank.gathered
    gathered = hidden if rank.stream < hidden else 0
    rows, columns = min(rank.head_tile[0], rank.tokens), min(rank.head_tile[1], rank.vocabulary)
    # The fused kernels work in the product itself. torch needs float32 logits, and their exponentials beside them.
    tile = rows * columns * (8 if rank.config.model.gdn_backend == "torch" else rank.width)
    if holds_logits:
        # The hook gets all the logits. Its own tensors are unknown: a log-softmax and two gradients are assumed.
        saved, logits = 2 * rank.stream + gathered, 4 * rank.tokens * rank.vocabulary
        return Cost(saved, saved + hidden + tile, saved + 4 * logits + rank.weights(rank.vocabulary))
    saved = 2 * rank.stream + gathered + hidden
    sums = 4 * rows * rank.model.hidden_size  # the rows' gradient, over the tiles
    gradients = hidden + max(tile + sums, gathered)
    return Cost(saved, saved - rank.stream + tile, saved - rank.stream - gathered + gradients)

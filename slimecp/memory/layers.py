"""The activations of one layer, in bytes. Each term is a tensor that the code in `models` and `ops` allocates."""

from dataclasses import dataclass

from slimecp.memory.shapes import ROUTING_IMBALANCE, RankShape

_CHUNK = 64  # tokens per chunk of the delta rule
_FACTORS = 6  # float32 values that it keeps per token and value head
_SPAN_STATES = 132  # it splits long blocks into about one state per multiprocessor


@dataclass(frozen=True)
class Cost:
    saved: int  # kept from forward until backward
    forward: int  # the peak of a pass without gradients
    backward: int  # the peak from forward to the end of backward, `saved` included


@dataclass(frozen=True)
class _Mixer:
    inputs: int  # width of the input projection
    outputs: int  # width that enters the output projection
    core: Cost  # of what lies between the two, its output included


def layer_cost(rank: RankShape, kind: str) -> Cost:
    """The layer's input is included; the gradient of its output is not."""
    stream = rank.stream
    mixer = _delta_net(rank) if kind == "linear_attention" else _attention(rank)
    mlp = _experts(rank) if rank.model.moe else _mlp(rank, rank.model.ffn_size or 0)
    projected, output = rank.columns(mixer.inputs), rank.columns(mixer.outputs)
    selective = rank.config.parallel.recompute_granularity == "selective"
    # Each half of the layer keeps its input and that input's norm.
    first_half = 2 * stream + projected + (output if selective else mixer.core.saved)
    in_projection = 2 * projected + rank.weights(mixer.inputs)  # the gradients of its parts, and those joined
    return Cost(
        saved=first_half + 2 * stream + mlp.saved,
        forward=2 * stream + max(projected + mixer.core.forward, stream + mlp.forward),
        backward=max(
            first_half + 2 * stream + mlp.backward,
            3 * stream + max(projected + mixer.core.backward, in_projection),
        ),
    )


def _mlp(rank: RankShape, size: int) -> Cost:
    inner = rank.columns(size // rank.tp)
    saved = 3 * inner  # gate, up and their product
    scattered = rank.stream if rank.stream < rank.gathered else 0
    return Cost(
        saved=saved,
        forward=saved + max(rank.gathered + scattered - inner, 0),
        backward=max(
            saved + inner + (rank.gathered if scattered else 0) + rank.weights(size // rank.tp),
            saved + 2 * inner,
            2 * inner + rank.gathered + scattered + rank.weights(2 * size // rank.tp),
        ),
    )


def _experts(rank: RankShape) -> Cost:
    moe = rank.model.moe
    assert moe is not None
    sent = rank.own_tokens * moe.top_k
    received = int(sent * ROUTING_IMBALANCE) if rank.ep > 1 else sent
    row = rank.width * rank.model.hidden_size
    tokens, inner = received * row, received * rank.width * moe.expert_size
    # Tokens are copied to be sorted by rank, to travel, and to be sorted by expert; results make the way back.
    copies = sent * row + tokens * ((rank.ep > 1) + 3)
    scores = 4 * rank.own_tokens * moe.experts
    shared = _mlp(rank, moe.shared_expert_size).saved + rank.stream
    saved = shared + 2 * scores + tokens + 3 * inner
    weight_gradient = rank.weights(moe.experts // rank.ep * moe.expert_size)
    return Cost(
        saved=saved,
        forward=rank.stream + scores + copies,
        backward=saved
        + max(
            rank.stream + scores + copies - tokens,
            tokens + inner + weight_gradient,
            tokens - inner + 2 * weight_gradient,
        ),
    )


def _delta_net(rank: RankShape) -> _Mixer:
    gdn = rank.model.gdn
    assert gdn is not None
    heads = gdn.value_heads // rank.tp
    value_size = heads * gdn.value_dim
    qkv_size = 2 * gdn.key_heads // rank.tp * gdn.key_dim + value_size
    qkv, values = rank.columns(qkv_size), rank.columns(value_size)
    summary = 4 * gdn.key_dim * (gdn.key_dim + gdn.value_dim)
    span_states = min(_SPAN_STATES, heads * rank.tokens // (8 * _CHUNK)) + heads * rank.blocks
    scan = 2 * rank.columns(heads * _CHUNK) + 4 * rank.tokens * heads * (_FACTORS + 3) + span_states * summary * 3 // 2
    gathered = rank.cp * rank.blocks * heads * summary
    chunk_states = rank.columns(value_size * gdn.key_dim // _CHUNK)
    core = Cost(
        saved=qkv + scan + 2 * values,
        forward=qkv + values + max(scan + gathered, values),
        # The gradients of the gate, of the output and of q, k and v; the errors; each chunk's state and its gradient.
        backward=2 * qkv + scan + gathered + 3 * values + 2 * chunk_states,
    )
    return _Mixer(qkv_size + value_size + 2 * heads, value_size, core)


def _attention(rank: RankShape) -> _Mixer:
    model = rank.model
    query_size, kv_heads = model.heads // rank.tp * model.head_dim, max(model.kv_heads // rank.tp, 1)
    kv_size = kv_heads * model.head_dim
    queries, keys = rank.columns(query_size), rank.columns(kv_size)
    gate = 2 * queries if model.attention_gate else 0  # its sigmoid and the gated output; in backward, two gradients
    inputs = queries + keys * (3 if rank.tp > model.kv_heads else 1)  # rotated; k and v of a head that ranks share
    whole_stream = 2 * keys * rank.cp if rank.cp > 1 else 0
    # FlashAttention sums dQ in float32, and under grouped queries holds dK and dV for every query head.
    visible = 2 * rank.width * rank.visible_keys * (kv_size + (query_size if query_size > kv_size else 0))
    kernel = visible + queries * (rank.width + 4) // (rank.width * rank.blocks)
    exchange = queries + whole_stream * (rank.width + 4) // rank.width if rank.cp > 1 else 0
    core = Cost(
        saved=inputs + queries + gate,
        forward=inputs + max(2 * whole_stream, whole_stream + 2 * queries, queries + gate),
        backward=inputs + queries + (gate or queries) + kernel + exchange,
    )
    projected = query_size * (2 if model.attention_gate else 1) + 2 * model.kv_heads * model.head_dim // rank.tp
    return _Mixer(projected, query_size, core)


def head_cost(rank: RankShape) -> Cost:
    """The final norm and the output head, with every token scored."""
    hidden = rank.gathered
    gathered = hidden if rank.stream < hidden else 0
    rows, columns = min(rank.head_tile[0], rank.tokens), min(rank.head_tile[1], rank.vocabulary)
    tile = 8 * rows * columns  # float32 logits, with their exponentials or their gradient's factor
    if rank.config.algorithm.loss_type == "custom_loss":
        # The hook gets all the logits. Its own tensors are unknown: a log-softmax and two gradients are assumed.
        saved, logits = 2 * rank.stream + gathered, 4 * rank.tokens * rank.vocabulary
        return Cost(saved, saved + hidden + tile, saved + 4 * logits + rank.weights(rank.vocabulary))
    saved = 2 * rank.stream + gathered + hidden
    sums = 4 * rows * rank.model.hidden_size  # the rows' gradient, over the tiles
    product = 0 if rank.width == 4 else rank.weights(max(rows, columns))  # before it is added to a float32 sum
    gradients = hidden + max(tile + sums + product, gathered)
    return Cost(saved, saved - rank.stream + tile, saved - rank.stream - gathered + gradients)

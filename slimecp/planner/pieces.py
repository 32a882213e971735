"""How much work is done at once where that bounds a temporary. The trainer and the planner both read these."""

from slimecp.config import Config

OPTIMIZER_PIECE = 1 << 24  # elements

# The head's logits are made in tiles of tokens x vocabulary: large enough to keep a GPU busy, or to fit a CPU's cache.
HEAD_TILES = {"cuda": (8192, 8192), "cpu": (512, 1024)}


def head_tile(config: Config) -> tuple[int, int]:
    """When the user asks for fewer tokens, the tile gets wider, so that it holds about as many logits."""
    tokens, columns = HEAD_TILES[config.device]
    chosen = config.parallel.log_probs_chunk_size
    return (chosen, columns * max(tokens // chosen, 1)) if chosen > 0 else (tokens, columns)


def token_multiple(config: Config) -> int:
    """What a rank's tokens are padded to. Sequence parallelism cuts them by TP; on a GPU, few sizes reuse memory."""
    return config.parallel.tensor_model_parallel_size * (128 if config.device == "cuda" else 1)

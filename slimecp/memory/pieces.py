"""How much work is done at once where that bounds a temporary. The trainer and the planner both read these."""

from slimecp.config import Config

OPTIMIZER_PIECE = 1 << 24  # elements

# Logits per chunk. A GPU needs about a thousand rows to stay busy; a CPU gains nothing past a few hundred.
_HEAD_LOGITS = {"cuda": 1 << 26, "cpu": 1 << 23}


def head_chunk_tokens(config: Config, local_vocab_size: int) -> int:
    chosen = config.parallel.log_probs_chunk_size
    return chosen if chosen > 0 else max(_HEAD_LOGITS[config.device] // local_vocab_size // 16 * 16, 16)


def token_multiple(config: Config) -> int:
    """What a rank's tokens are padded to. Sequence parallelism cuts them by TP; on a GPU, few sizes reuse memory."""
    return config.parallel.tensor_model_parallel_size * (128 if config.device == "cuda" else 1)

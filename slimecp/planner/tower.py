"""The vision tower's memory. It runs before and after a pass over the text, when no micro-batch holds any."""

from slimecp.blocks import Tower
from slimecp.config import Config

PHASE = "images"
CHUNK_TOKENS = 2048  # smaller images are run together, up to this many tokens
EXCHANGED_ROWS = 8192  # of features or their gradients, that a rank sends or receives at once
LARGEST_IMAGE = 16384  # tokens, the limit of the released processors
_LARGEST_KEPT = 4096  # tokens. Room for a larger image's activations would be more than most jobs' peak


def tower_peak(config: Config, context_len: int, learns: bool, spare: float) -> int:
    """The least that the largest image needs, or more of the `spare` bytes if that saves common ones a pass."""
    largest = max(min(context_len, LARGEST_IMAGE), CHUNK_TOKENS)
    if not learns:
        return _passing_bytes(config, largest) + _exchange_bytes(config, largest)
    least = _training_bytes(config, largest, _tower(config).depth)
    return max(least, int(min(spare, _training_bytes(config, min(largest, _LARGEST_KEPT), 0))))


def recomputed_blocks(config: Config, tokens: int, room: int) -> int:
    """The fewest that backward must run again, for images of that many tokens to fit."""
    depth = _tower(config).depth
    return next((count for count in range(depth) if _training_bytes(config, tokens, count) <= room), depth)


def tower_assumption(config: Config) -> str:
    tower, ranks = _tower(config), config.world_size // len(config.stage_layers)
    held = (config.dtype_bytes + 4) * tower.output_size
    return (
        f"An image has up to {LARGEST_IMAGE:,} tokens. Each distinct image token of a step takes about "
        f"{held / 1024:.0f} KiB of host memory, shared out over {ranks} rank(s). Times leave out the tower: "
        f"{4 * tower.flops(1024) / 1e12:.2g} TFLOP to train it on each distinct image of 1,024 tokens."
    )


def _training_bytes(config: Config, tokens: int, recomputed: int) -> int:
    tower, width = _tower(config), config.dtype_bytes
    block = 11 * tower.width + 2 * tower.mlp_size
    kept = recomputed * tower.width + max(tower.depth - recomputed, 1) * block
    ends = tower.patch_values + 4 * tower.width
    features = tokens * tower.output_size * 2 * width
    in_tower = tokens * tower.token_patches * width * (kept + ends) + _passing_bytes(config, tokens) + features
    return max(in_tower, _exchange_bytes(config, tokens))


def _passing_bytes(config: Config, tokens: int) -> int:
    """What a block needs while it works: the MLP's two results, or the rotation's in float32."""
    tower, width = _tower(config), config.dtype_bytes
    in_mlp, in_attention = width * (3 * tower.width + 2 * tower.mlp_size), (6 * width + 12) * tower.width
    return tokens * tower.token_patches * max(in_mlp, in_attention)


def _exchange_bytes(config: Config, tokens: int) -> int:
    return 4 * _tower(config).output_size * (tokens + 2 * EXCHANGED_ROWS)


def _tower(config: Config) -> Tower:
    assert config.architecture.tower is not None
    return config.architecture.tower

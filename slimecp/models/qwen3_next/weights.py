"""The weight table of a Qwen3-Next layer."""

from itertools import accumulate

from slimecp.config.architecture import Architecture, GdnShape
from slimecp.models.qwen3_5 import weights as qwen3_5
from slimecp.weights.table import Entry, HfTensor


def layer_entries(shape: Architecture, layer: int, prefix: str) -> list[Entry]:
    return qwen3_5.layer_entries(shape, layer, prefix, _input_parts)


def _input_parts(gdn: GdnShape, hidden_size: int, prefix: str) -> qwen3_5.Parts:
    """On disk, each key head's q, k, v and z are together, and so are its b and a."""

    def interleaved(name: str, *sizes: int) -> qwen3_5.Parts:
        tensor = HfTensor(f"{prefix}{name}.weight", (gdn.key_heads * sum(sizes), hidden_size))
        return tuple(
            tuple(tensor.rows(head * sum(sizes) + start, size) for head in range(gdn.key_heads))
            for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False)
        )

    group = gdn.value_heads // gdn.key_heads
    values = group * gdn.value_dim
    qkvz = interleaved("in_proj_qkvz", gdn.key_dim, gdn.key_dim, values, values)
    return *qkvz, *interleaved("in_proj_ba", group, group)

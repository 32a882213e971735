"""Block FP8, as released checkpoints and SGLang have it: a byte for each value, and a scale for each square block."""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from slimecp.blocks.table import Entry, Split

BLOCK = 128
SCALE_SUFFIX = "_scale_inv"  # after its matrix's name. Despite that, a scale multiplies

_QUANTISED = re.compile(
    r"(?!(.*\.)?visual\.)(.*\.)?"
    r"((q|k|v|o|out|gate|up|gate_up|down|q_a|q_b|kv_b)_proj\.weight|kv_a_proj_with_mqa\.weight"
    r"|in_proj_(qkv|z|qkvz)\.weight|experts\.(gate_up|down)_proj|experts\.\d+\.w[123]\.weight)"
)
# The other matrices, as SGLang finds them in a module's path.
UNQUANTISED_MODULES = (
    *("embed_tokens", "lm_head", "visual", "mtp.fc", "mlp.gate", "shared_expert_gate"),
    *("conv1d", "in_proj_a", "in_proj_b", "in_proj_ba"),
    *("b_proj", "f_a_proj", "f_b_proj", "g_a_proj", "g_b_proj"),
    *("mixer.in_proj", "mixer.gate", "fc1_latent_proj", "fc2_latent_proj", "backbone.embeddings"),
)


def is_usually_quantised(tensor: str) -> bool:
    """The large projections of every layer, a draft head's included. A checkpoint in FP8 makes its own choice."""
    return _QUANTISED.fullmatch(tensor) is not None


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


def scale_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], blocks_in(shape[-2]), blocks_in(shape[-1])


def runs_of(entry: Entry, quantises: Callable[[str], bool] = is_usually_quantised) -> list[tuple[Entry, bool]]:
    """The entry as consecutive ones that are quantised or not. A fused projection may have both kinds of part."""
    runs = groupby(entry.parts, lambda part: quantises(part[0].tensor.name))
    return [(replace(entry, parts=tuple(parts)), quantised) for quantised, parts in runs]


def is_cut_in_whole_blocks(entry: Entry, ranks: int) -> bool:
    """Whether each rank can quantise its cut of the entry alone."""
    sizes = [entry.local_shape(ranks)[1]]
    if entry.split is Split.NONE and entry.parts == ((entry.parts[0][0].tensor.rows(),),):
        return not sizes[0] % BLOCK  # a whole matrix may end within a block
    for part in entry.parts:
        sizes += [size for rows in part for size in (rows.start, rows.count, rows.tensor.shape[-2])]
        sizes.append(sum(rows.count for rows in part) // (1 if entry.split is Split.COLUMNS else ranks))
    return not any(size % BLOCK for size in sizes)


def quantization_config(unquantised: list[str]) -> dict[str, object]:
    """For `config.json`."""
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": unquantised,
    }


def is_block_fp8(declared: object) -> bool:
    """Of a `quantization_config`, in which only the method and the block size must be spelled out."""
    ours = quantization_config([])
    return isinstance(declared, dict) and all(
        declared.get(key, ours[key] if key in ("fmt", "activation_scheme") else None) == ours[key]
        for key in ("quant_method", "fmt", "activation_scheme", "weight_block_size")
    )

"""Finds a table's tensors inside one of slime's `torch_dist` checkpoints, which use the names of Megatron's GPTModel.

Values are stored as Hugging Face stores them, zero-centred norms included; only names and row orders differ.
`common.pt`, a pickle of slime's arguments, is never opened.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from slimecp.blocks.table import HfTensor
from slimecp.config.architecture import Architecture
from slimecp.weights.dcp_folder import ChunkedTensor, Tile, read_metadata
from slimecp.weights.hf_folder import EMBEDDING, OUTPUT, refuse_mismatches

_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)*optimizer\.|.*\._extra_state")
_UNTRAINED = re.compile(r"mtp\.|(model\.)?visual\.|vision_model\.")
_MOST_VOCABULARY_PADDING = 128 * 64  # Megatron pads to a multiple of 128 x TP
_OUTSIDE_LAYERS = {
    EMBEDDING: "embedding.word_embeddings.weight",
    OUTPUT: "output_layer.weight",
    "model.norm.weight": "decoder.final_layernorm.weight",
}
# Transformer Engine keeps a norm inside the projection that follows it; the other keys are for layers without one.
_RENAMED = {
    "input_layernorm.weight": ("self_attention.linear_qkv.layer_norm_weight", "self_attention.input_layernorm.weight"),
    "post_attention_layernorm.weight": ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
    "self_attn.o_proj.weight": ("self_attention.linear_proj.weight",),
    "self_attn.q_norm.weight": ("self_attention.q_layernorm.weight",),
    "self_attn.k_norm.weight": ("self_attention.k_layernorm.weight",),
    "mlp.gate.weight": ("mlp.router.weight",),
    "mlp.shared_expert_gate.weight": ("mlp.shared_experts.gate_weight",),
}
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_QKV = re.compile(r"self_attn\.([qkv])_proj\.(weight|bias)")
_MLP = re.compile(r"mlp\.(shared_expert\.|experts\.(\d+)\.)?(gate|up|down)_proj\.weight")


@dataclass(frozen=True)
class _Place:
    """One way in which a tensor may be stored."""

    key: str
    shape: tuple[int, ...]  # of the stored tensor
    starts: tuple[int, ...] = (0,)  # the tensor is cut into equal runs of rows, stored from these rows on
    leading: tuple[int, ...] = ()  # its index along the axes that stack layers and experts

    def stacked(self, index: int, count: int) -> "_Place":
        return replace(self, shape=(count, *self.shape), leading=(index, *self.leading))


def locate_slime_tensors(folder: Path, shape: Architecture, wanted: Mapping[str, HfTensor]) -> dict[str, list[Tile]]:
    """Refuses a checkpoint that does not hold exactly the wanted tensors."""
    stored = {key: tensor for key, tensor in _weights(folder).items() if not _UNTRAINED.match(key)}
    found, used, problems = {}, set(), []
    for name, tensor in wanted.items():
        places = list(_places(shape, tensor))
        place = next((place for place in places if place.key in stored), None)
        if place is None:
            problems.append(f"{places[0].key} is missing")
            continue
        used.add(place.key)
        source = stored[place.key]
        if mismatch := source.mismatch(_with_padding(place, source) if name in (EMBEDDING, OUTPUT) else place.shape):
            problems.append(f"{place.key} {mismatch}")
            continue
        count = tensor.shape[0] // len(place.starts)
        runs = (source.tiles(count, start, run * count, place.leading) for run, start in enumerate(place.starts))
        found[name] = [tile for run in runs for tile in run]
    refuse_mismatches(folder, problems, unknown=[key for key in stored if key not in used])
    return found


def untrained_keys(folder: Path) -> list[str]:
    """The checkpoint's draft head and vision tower, which are not taken from it."""
    return [key for key in _weights(folder) if _UNTRAINED.match(key)]


def _weights(folder: Path) -> dict[str, ChunkedTensor]:
    tensors = read_metadata(folder).items()
    return {key.removeprefix("language_model."): tensor for key, tensor in tensors if not _NOT_WEIGHTS.match(key)}


def _with_padding(place: _Place, stored: ChunkedTensor) -> tuple[int, ...]:
    is_padded = len(stored.shape) == 2 and 0 < stored.shape[0] - place.shape[0] < _MOST_VOCABULARY_PADDING
    return (stored.shape[0], place.shape[1]) if is_padded else place.shape


def _places(shape: Architecture, tensor: HfTensor) -> Iterator[_Place]:
    in_layer = _LAYER.fullmatch(tensor.name)
    if not in_layer:
        yield _Place(_OUTSIDE_LAYERS.get(tensor.name, tensor.name), tensor.shape)
        return
    layer = int(in_layer[1])
    for place in _places_in_layer(shape, in_layer[2], tensor.shape):
        yield replace(place, key=f"decoder.layers.{layer}.{place.key}")
        # Layers that are all alike share one key.
        yield replace(place, key=f"decoder.layers.{place.key}").stacked(layer, shape.layers)


def _places_in_layer(shape: Architecture, name: str, size: tuple[int, ...]) -> Iterator[_Place]:
    for key in _RENAMED.get(name, ()):
        yield _Place(key, size)
    if qkv := _QKV.fullmatch(name):
        yield _qkv_place(shape, qkv[1], qkv[2], size)
    if mlp := _MLP.fullmatch(name):
        yield _mlp_place(shape, mlp, size)
    else:  # slime runs GDN layers, and once ran Qwen3-Next's attention, as Hugging Face modules inside a wrapper
        yield _Place(f"self_attention.{name}", size)


def _qkv_place(shape: Architecture, projection: str, kind: str, size: tuple[int, ...]) -> _Place:
    """Each KV group holds its queries, their gates, k and v. Hugging Face puts each gate right after its query."""
    queries, kinds = shape.heads // shape.kv_heads, 2 if shape.attention_gate else 1
    group_heads = queries * kinds + 2
    heads = {
        "q": [gate * queries + query for query in range(queries) for gate in range(kinds)],
        "k": [group_heads - 2],
        "v": [group_heads - 1],
    }[projection]
    starts = tuple((group * group_heads + head) * shape.head_dim for group in range(shape.kv_heads) for head in heads)
    rows = shape.kv_heads * group_heads * shape.head_dim
    return _Place(f"self_attention.linear_qkv.{kind}", (rows, *size[1:]), starts)


def _mlp_place(shape: Architecture, name: re.Match[str], size: tuple[int, ...]) -> _Place:
    """All gate rows come before all up rows, whatever the TP that wrote them."""
    owner, expert, projection = name.groups()
    module = "mlp.experts.experts" if expert else "mlp.shared_experts" if owner else "mlp"
    if projection == "down":
        place = _Place(f"{module}.linear_fc2.weight", size)
    else:
        place = _Place(f"{module}.linear_fc1.weight", (2 * size[0], size[1]), (size[0] if projection == "up" else 0,))
    return place.stacked(int(expert), shape.moe.experts) if expert and shape.moe else place

"""The weight table of a whole model: its family's layers, between the embedding and the head."""

from dataclasses import replace

from slimecp.config.architecture import Architecture
from slimecp.models.llama import weights as llama
from slimecp.models.qwen3_5 import weights as qwen3_5
from slimecp.models.qwen3_next import weights as qwen3_next
from slimecp.weights.hf_folder import EMBEDDING, OUTPUT
from slimecp.weights.table import Entry, HfTensor, Split

EMBEDDING_PARAMETER = "embedding.word_embeddings.weight"
OUTPUT_PARAMETER = "output_layer.weight"

_FAMILIES = {"llama": llama, "qwen2": llama, "qwen3": llama, "qwen3_5": qwen3_5, "qwen3_next": qwen3_next}


def padded_vocab_size(shape: Architecture, tensor_parallel_size: int) -> int:
    """Each rank's rows are a multiple of 128, which keeps the head's matrix products on the fast path."""
    return shape.vocab_size + -shape.vocab_size % (128 * tensor_parallel_size)


def weight_table(shape: Architecture, tensor_parallel_size: int = 1) -> list[Entry]:
    def vocabulary(parameter: str, name: str) -> Entry:
        tensor = HfTensor(name, (shape.vocab_size, shape.hidden_size))
        return Entry(parameter, Split.ROWS, ((tensor.rows(0, padded_vocab_size(shape, tensor_parallel_size)),),))

    table = [vocabulary(EMBEDDING_PARAMETER, EMBEDDING)]
    for layer in range(shape.layers):
        prefix = f"model.layers.{layer}."
        norms = ("input_layernorm.weight", "post_attention_layernorm.weight")
        entries = [llama.same_name(prefix, norm, Split.NONE, shape.hidden_size) for norm in norms]
        entries += _FAMILIES[shape.family].layer_entries(shape, layer, prefix)
        table += [replace(entry, layer=layer) for entry in entries]
    final_norm = HfTensor("model.norm.weight", (shape.hidden_size,))
    table.append(Entry.stacking("decoder.final_norm.weight", Split.NONE, final_norm))
    if not shape.tied_embeddings:
        table.append(vocabulary(OUTPUT_PARAMETER, OUTPUT))
    return table

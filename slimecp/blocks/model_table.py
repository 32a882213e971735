"""The weight table of a whole model: its blocks' entries, between the embedding and the head."""

from dataclasses import replace

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.table import Entry, HfTensor, Split

EMBEDDING_PARAMETER = "embedding.word_embeddings.weight"
OUTPUT_PARAMETER = "output_layer.weight"


def padded_vocab_size(shape: Architecture, tensor_parallel_size: int) -> int:
    """Each rank's rows are a multiple of 128, which keeps the head's matrix products on the fast path."""
    return shape.vocab_size + -shape.vocab_size % (128 * tensor_parallel_size)


def weight_table(shape: Architecture, tensor_parallel_size: int = 1) -> list[Entry]:
    def vocabulary(parameter: str, name: str) -> Entry:
        tensor = HfTensor(name, (shape.vocab_size, shape.hidden_size))
        return Entry(parameter, Split.ROWS, ((tensor.rows(0, padded_vocab_size(shape, tensor_parallel_size)),),))

    def norm(parameter: str, name: str) -> Entry:
        return Entry.stacking(parameter, Split.NONE, HfTensor(name, (shape.hidden_size,)))

    names = shape.names
    table = [vocabulary(EMBEDDING_PARAMETER, names.embedding)]
    for number, layer in enumerate(shape.stack):
        prefix = names.layer.format(number)
        entries = [
            norm("input_layernorm.weight", prefix + names.mixer_norm),
            norm("post_attention_layernorm.weight", prefix + names.feed_forward_norm),
            *layer.entries(prefix),
        ]
        table += [replace(entry, layer=number) for entry in entries]
    table.append(norm("decoder.final_norm.weight", names.final_norm))
    if not shape.tied_embeddings:
        table.append(vocabulary(OUTPUT_PARAMETER, names.output))
    return table

"""The weight table of a whole model: its blocks' entries, between the embedding and the head."""

from dataclasses import replace

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.megatron_names import MegatronName
from slimecp.blocks.table import Entry, HfTensor, Part, Split

EMBEDDING_PARAMETER = "embedding.word_embeddings.weight"
OUTPUT_PARAMETER = "output_layer.weight"
_FINAL_NORM_PARAMETER = "decoder.final_norm.weight"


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
    table = [replace(vocabulary(EMBEDDING_PARAMETER, names.embedding), part=Part.EMBEDDING)]
    for number, layer in enumerate(shape.stack):
        prefix = names.layer.format(number)
        norms = [norm(f"{module}.weight", prefix + names.norms[place]) for place, module in enumerate(layer.norms)]
        table += [replace(entry, layer=number) for entry in (*norms, *layer.entries(prefix))]
    head = [norm(_FINAL_NORM_PARAMETER, names.final_norm)]
    if not shape.tied_embeddings:
        head.append(vocabulary(OUTPUT_PARAMETER, names.output))
    table += [replace(entry, part=Part.HEAD) for entry in head]
    table += [replace(entry, part=addition.part) for addition in shape.additions for entry in addition.entries]
    return sorted(table, key=lambda entry: not entry.part.precedes_layers)  # each stage's entries stay together


def policy_table(shape: Architecture, tensor_parallel_size: int = 1) -> list[Entry]:
    """Without the draft, which is loaded and trained apart."""
    return [entry for entry in weight_table(shape, tensor_parallel_size) if entry.part is not Part.DRAFT]


def draft_table(shape: Architecture) -> list[Entry]:
    drafts = (addition for addition in shape.additions if addition.part is Part.DRAFT)
    return [replace(entry, part=Part.DRAFT) for addition in drafts for entry in addition.entries]


def constant_parameters(shape: Architecture) -> frozenset[tuple[int | None, str]]:
    """The layer and the parameter of each constant entry, without the cost of the whole table."""
    named = {layer: [each.parameter for each in layer.entries("") if each.constant] for layer in set(shape.stack)}
    added = [(None, each.parameter) for addition in shape.additions for each in addition.entries if each.constant]
    return frozenset([*((number, name) for number, layer in enumerate(shape.stack) for name in named[layer]), *added])


def megatron_name(shape: Architecture, entry: Entry) -> MegatronName:
    """Relative to `decoder.layers.N.`, if the entry has a layer."""
    if entry.layer is not None:
        return shape.stack[entry.layer].megatron_names[entry.parameter]
    if entry.parameter != _FINAL_NORM_PARAMETER:
        return MegatronName(entry.parameter)
    names = "decoder.final_layernorm.weight", _FINAL_NORM_PARAMETER  # in Megatron's GPT model, and in its hybrid one
    return MegatronName(names[0], names)

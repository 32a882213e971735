"""What slime's Megatron model calls a parameter. Freezing, LoRA's targets and slime's checkpoints all go by this."""

from collections.abc import Iterable
from dataclasses import dataclass

from slimecp.blocks.table import Entry

NORM = "norm"  # among a block's parameters, it stands for the weight of the norm before the block
WRAPPER = "self_attention."


@dataclass(frozen=True)
class MegatronName:
    """Relative to the layer. The parameter stacks its entry's whole tensors in order, unless a field says otherwise."""

    name: str
    # Keys under which checkpoints hold it, if not just its name. Transformer Engine keeps a norm inside the projection
    # that follows it, if that is one of its own.
    keys: tuple[str, ...] = ()
    # slime runs the block as a Hugging Face module inside `WRAPPER`, where each tensor keeps its own name. Only LoRA
    # then goes by `name`.
    wrapped: bool = False
    experts: int = 0  # each has a parameter of its own, with its number after the name. A checkpoint stacks them
    row_starts: tuple[tuple[int, ...], ...] = ()  # for each tensor, where the equal runs of its rows lie
    pieces: tuple[str, ...] = ()  # a checkpoint cuts its rows into these, each under the key with that ending


def wrapped_names(entries: Iterable[Entry]) -> dict[str, MegatronName]:
    """Of a mixer that Megatron does not have."""
    names = {entry.parameter: MegatronName(entry.parameter, wrapped=True) for entry in entries}
    return names | {NORM: MegatronName(f"{WRAPPER}input_layernorm.weight")}

"""The head for multi-token prediction (MTP), which engines use as their draft: its weights and its FLOPs."""

from dataclasses import replace

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.table import Entry, HfTensor, Split

_LAYER = "mtp.layers.0."


def with_mtp(model: Architecture) -> Architecture:
    """The model with its head among the trainer's weights. It must have an `mtp_layer`."""
    layer, form, hidden = model.mtp_layer, model.mtp_form, model.hidden_size
    assert layer is not None

    def weight(module: str, stored_as: str, *inputs: int) -> Entry:
        return Entry.stacking(f"{module}.weight", Split.NONE, HfTensor(f"{stored_as}.weight", (hidden, *inputs)))

    entries = [
        weight("mtp.pre_fc_norm_embedding", form.embedding_norm),
        weight("mtp.pre_fc_norm_hidden", form.hidden_norm),
        weight("mtp.fc", form.joining, 2 * hidden),
        *(weight(_LAYER + module, form.layer + module) for module in layer.norms),
        *(replace(entry, parameter=_LAYER + entry.parameter) for entry in layer.entries(form.layer)),
        weight("mtp.norm", form.final_norm),
    ]
    return model.with_draft(entries)


def joining_flops(model: Architecture) -> int:
    """Per token, of the product that joins an embedding and a hidden state."""
    return 4 * model.hidden_size**2

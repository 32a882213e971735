"""The head for multi-token prediction (MTP), which engines use as their draft: its weights and its FLOPs."""

from dataclasses import replace

from slimecp.blocks.architecture import Architecture
from slimecp.blocks.table import Entry, Split, same_name

_LAYER = "mtp.layers.0."


def with_mtp(model: Architecture) -> Architecture:
    """The model with its head among the trainer's weights. It must have an `mtp_layer`."""
    layer, hidden = model.mtp_layer, model.hidden_size
    assert layer is not None

    def norm(module: str) -> Entry:
        return same_name("", f"{module}.weight", Split.NONE, hidden)

    entries = [
        norm("mtp.pre_fc_norm_embedding"),
        norm("mtp.pre_fc_norm_hidden"),
        same_name("", "mtp.fc.weight", Split.NONE, hidden, 2 * hidden),
        *(norm(_LAYER + module) for module in layer.norms),
        *(replace(entry, parameter=_LAYER + entry.parameter) for entry in layer.entries(_LAYER)),
        norm("mtp.norm"),
    ]
    return model.with_draft(entries)


def joining_flops(model: Architecture) -> int:
    """Per token, of the product that joins an embedding and a hidden state."""
    return 4 * model.hidden_size**2

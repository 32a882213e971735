"""Model folders whose weights are holes in a file: the real loaders read them, and they take no room on the disk."""

import json
import os

from slimecp.blocks.model_table import weight_table
from slimecp.blocks.mtp import with_mtp
from slimecp.blocks.table import table_tensors
from slimecp.config.architecture import read_architecture
from slimecp.weights.hf_folder import stored_size


def add_hollow_weights(folder):
    """To a folder that has only config.json. As in a released model, an MTP head is among them."""
    header, end, model = {}, 0, read_architecture(folder)
    if (folder / "preprocessor_config.json").exists():  # else exports would copy a tower that no job reads
        model = model.with_tower()
    for name, tensor in table_tensors(weight_table(with_mtp(model) if model.mtp_layer else model)).items():
        start, end = end, end + stored_size("BF16", tensor.shape)
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path = folder / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    return folder

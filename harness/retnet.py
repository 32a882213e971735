"""RetNet as Microsoft's torchscale runs it, behind as much of transformers' interface as the oracle uses."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from slimecp.cli.quickstart.model import byte_tokenizer

SHAPE = {
    "decoder_embed_dim": 32,
    "decoder_value_embed_dim": 56,
    "decoder_ffn_embed_dim": 48,
    "decoder_retention_heads": 4,
    "decoder_layers": 2,
}
# torchscale imports these for sharding and for stochastic depth, and pins versions that the stack cannot have.
_UNUSED = ("fairscale.nn", "timm.models.layers")


def write_config(folder, **overrides):
    """A folder for `slimecp init`."""
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(folder)
    config = {"model_type": "retnet", "vocab_size": len(tokenizer)} | SHAPE | overrides
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_checkpoint(folder, model_type, shapes, seed, prepare):
    torch.manual_seed(seed)
    state = prepare(_build(write_config(folder, **shapes))).state_dict()
    save_file({name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors")


def load_retnet(folder, dtype=torch.float32):
    model = _build(folder)
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("mtp.")}  # as transformers does
    model.load_state_dict({"output_projection.weight": tensors["embed_tokens.weight"]} | tensors)
    decode = model.forward
    model.forward = lambda input_ids, **_: SimpleNamespace(logits=decode(input_ids)[0])
    return model.to(dtype)


def _build(folder):
    stand_ins = {name: mock.Mock() for name in _UNUSED if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        from torchscale.architecture.config import RetNetConfig
        from torchscale.architecture.retnet import RetNetDecoder
    finally:
        for name in stand_ins:
            del sys.modules[name]
    config = RetNetConfig(**json.loads((folder / "config.json").read_text()))
    return RetNetDecoder(config, torch.nn.Embedding(config.vocab_size, config.decoder_embed_dim))

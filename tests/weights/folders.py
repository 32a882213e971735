"""Hugging Face folders as released ones are, read and written by the safetensors library alone."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"


def read_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def rewritten(source, folder, change=lambda tensors: tensors, shards=1):
    """A copy of `source` whose tensors went through `change`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", INDEX))
    tensors = {name: tensor.contiguous().clone() for name, tensor in change(read_tensors(source)).items()}
    if shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder
    files = {name: f"model-{i % shards + 1:05d}-of-{shards:05d}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file, {"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def as_released(tensors):
    """bf16 but for the GDN's A_log and norm, and with a draft head, whose experts are never fused."""
    draft = {"mtp.fc.weight": torch.randn(32, 64), "mtp.layers.0.mlp.experts.0.up_proj.weight": torch.randn(3, 5)}
    wide = ("A_log", "linear_attn.norm.weight")
    return {name: tensor if name.endswith(wide) else tensor.bfloat16() for name, tensor in (tensors | draft).items()}


def with_separate_experts(tensors):
    result = {}
    for name, tensor in tensors.items():
        prefix, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(last)
        if parts is None:
            result[name] = tensor
            continue
        for index, expert in enumerate(tensor):
            result |= {f"{prefix}.{index}.{p}.weight": t for p, t in zip(parts, expert.chunk(len(parts)), strict=True)}
    return result


def with_fused_experts(tensors):
    result = with_separate_experts(tensors)
    for prefix in {name.partition(".experts.")[0] + ".experts" for name in result if ".experts." in name}:
        count = sum(name.startswith(prefix) for name in result) // 3
        gate, up, down = (
            torch.stack([result.pop(f"{prefix}.{index}.{kind}_proj.weight") for index in range(count)])
            for kind in ("gate", "up", "down")
        )
        result |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return result


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(found[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name

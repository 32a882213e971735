"""Writes and reads adapters as PEFT stores them."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from slimecp.blocks import Architecture
from slimecp.blocks.lora import A_SUFFIX, B_SUFFIX, EVERY_PROJECTION, Adapter, Lora, plan_adapters
from slimecp.blocks.table import HfTensor, Split
from slimecp.blocks.tower import PREFIX
from slimecp.errors import UsageError
from slimecp.weights.hf_folder import read_headers, refuse_mismatches

FOLDER = "adapter"  # inside an exported model
CONFIG_FILE, TENSORS_FILE = "adapter_config.json", "adapter_model.safetensors"
_FORMAT_VERSION = "1"  # of our own keys in the tensor file's metadata
_WRAPPER, _MULTIMODAL = "base_model.model.", "model.language_model."
# Paths on disk and in a family's own code, and those under which transformers loads them.
_LOADED_AS = {
    r"(^)backbone\.": "model.",
    r"(^|\.)block_sparse_moe\.": "mlp.",
    r"(self_attn\.)(?=f_[ab]_proj)": "forget_gate.",
}
_NOT_RUN = re.compile(r"(^|\.)(visual|mtp)\.")
_VARIANTS = (
    *("use_rslora", "use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern", "modules_to_save"),
    *("lora_bias", "alora_invocation_tokens", "layer_replication", "trainable_token_indices", "arrow_config"),
    *("kasa_config", "monteclora_config"),
)
# With the others, such as PiSSA and OLoRA, PEFT changes the base's own weights as it loads the adapter.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def write_peft(
    model_folder: Path, tensors: Mapping[str, Tensor], shape: Architecture, origin: Path, record: Mapping[str, Any]
) -> None:
    """Into the `adapter` folder of an exported model. `origin` is the base's folder, and `record` the manifest's.

    transformers loads a base that has a vision tower as either of two classes, whose modules have different paths.
    PEFT only warns if the keys are the other's, and leaves the model unadapted, so such an adapter has both.
    """
    lora, fingerprint = Lora(**record["settings"]), record["base_fingerprint"]
    adapters = plan_adapters(shape, lora)
    prefixes = ["model.", *[_MULTIMODAL] * any(name.startswith(_MULTIMODAL) for name in read_headers(origin))]
    stored = {
        _WRAPPER + key.replace("model.", prefix, 1): _as_stored(tensor, tensors[tensor.name].view(tensor.shape))
        for key, tensor in _keys(adapters)
        for prefix in (prefixes[:1] if key.startswith(PREFIX) else prefixes)
    }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": record.get("base_name", str(origin)),
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": _targets(shape, adapters, experts=False),
        "target_parameters": _targets(shape, adapters, experts=True) or None,
    }
    staging = model_folder / f".{FOLDER}.partial"
    staging.mkdir(exist_ok=True)
    metadata = {"format": "pt", "slimecp_format_version": _FORMAT_VERSION, "base_fingerprint": fingerprint}
    (staging / TENSORS_FILE).write_bytes(save(stored, metadata))  # `save_file`'s is readable by its owner alone
    (staging / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    shutil.rmtree(model_folder / FOLDER, ignore_errors=True)
    staging.rename(model_folder / FOLDER)


class PeftFolder:
    """Checked against the job's adapters when it is opened. Tensors are read as they are asked for, by our names."""

    def __init__(self, folder: Path, lora: Lora, adapters: Sequence[Adapter]) -> None:
        self.folder = folder = folder / FOLDER if (folder / FOLDER / CONFIG_FILE).exists() else folder
        try:
            config = dict(json.loads((folder / CONFIG_FILE).read_bytes()))
            self._file = safe_open(folder / TENSORS_FILE, framework="pt")
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise UsageError(
                f"--lora-adapter-path {folder} must hold PEFT's {CONFIG_FILE} and {TENSORS_FILE}: {error}"
            ) from None
        _check_settings(folder, config, lora)
        self.fingerprint: str | None = (self._file.metadata() or {}).get("base_fingerprint")
        stored = {_plain_key(key): key for key in self._file.keys()}  # noqa: SIM118
        self._sources: dict[str, tuple[HfTensor, str]] = {}
        problems = []
        for key, tensor in _keys(adapters):
            wanted = list(_as_stored(tensor, torch.empty(tensor.shape, device="meta")).shape)
            if (name := stored.pop(key, None)) is None:
                problems.append(f"{key} is missing, although --target-modules names it")
            elif (found := self._file.get_slice(name).get_shape()) != wanted:
                problems.append(f"{key} has shape {found}, not {wanted}: it was made for another base model")
            elif (first := self._sources.setdefault(tensor.name, (tensor, name))[1]) != name and not torch.equal(
                self._file.get_tensor(first), self._file.get_tensor(name)
            ):
                problems.append(f"{key} differs from {tensor.name}, and --lora-type lora gives them one value")
        self.unused = [key for key in stored if _NOT_RUN.search(key)]
        problems += [
            f"{key} is not among the projections that --target-modules names in this model"
            for key in stored
            if not _NOT_RUN.search(key)
        ]
        refuse_mismatches(folder, problems, unknown=[])

    def read(self, name: str) -> Tensor:
        tensor, key = self._sources[name]
        values = self._file.get_tensor(key).float()
        if len(tensor.shape) == 3 and name.endswith(B_SUFFIX):
            return values.unflatten(1, (-1, tensor.shape[0])).permute(2, 0, 1)
        return values


def _plain_key(key: str) -> str:
    return _as_loaded(key.removeprefix(_WRAPPER).replace(_MULTIMODAL, "model.", 1))


def _as_loaded(path: str) -> str:
    for pattern, loaded in _LOADED_AS.items():
        path = re.sub(pattern, rf"\g<1>{loaded}", path)
    return path


def _check_settings(folder: Path, config: dict[str, Any], lora: Lora) -> None:
    variants = [key for key in _VARIANTS if config.get(key)]
    if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise UsageError(
            f"--lora-adapter-path {folder} sets init_lora_weights to {start!r}, so it belongs to a changed base. Merge "
            "it with PEFT, or save it as plain LoRA with PEFT's `path_initial_model_for_weight_conversion`"
        )
    if config.get("peft_type") != "LORA" or variants:
        what = ", ".join(variants) or f"peft_type {config.get('peft_type')}"
        raise UsageError(f"--lora-adapter-path {folder} is not plain LoRA: its {CONFIG_FILE} sets {what}")
    if (config.get("r"), config.get("lora_alpha")) != (lora.rank, lora.alpha):
        raise UsageError(
            f"--lora-adapter-path {folder} needs --lora-rank {config.get('r')} --lora-alpha "
            f"{config.get('lora_alpha')}, not {lora.rank} and {lora.alpha:g}"
        )


def _keys(adapters: Sequence[Adapter]) -> Iterator[tuple[str, HfTensor]]:
    """PEFT's key for each factor. It wraps the experts' module once for each adapted parameter, the first innermost."""
    wraps = Counter(each.base.layer for each in adapters if each.base.split is Split.EXPERTS)
    for adapter in adapters:
        for module, a_tensor, b_tensor in adapter.pairs:
            if adapter.base.split is Split.EXPERTS:
                wraps[adapter.base.layer] -= 1
                module = module.rpartition(".")[0] + ".base_layer" * wraps[adapter.base.layer]
            module = _as_loaded(module)
            yield module + A_SUFFIX, a_tensor
            yield module + B_SUFFIX, b_tensor


def _as_stored(tensor: HfTensor, values: Tensor) -> Tensor:
    """Experts' A is [experts x rank, inputs], and their B is [outputs, rank x experts]."""
    if values.ndim == 3:
        values = values.flatten(0, 1) if tensor.name.endswith(A_SUFFIX) else values.permute(1, 2, 0).flatten(1)
    return values.clone(memory_format=torch.contiguous_format)  # safetensors refuses an A that modules share


def _targets(shape: Architecture, adapters: Sequence[Adapter], experts: bool) -> list[str]:
    """Ends of module paths: without the layer, where every layer that has the module adapts it."""

    def by_ending(some: Sequence[Adapter]) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for each in some:
            for module in each.modules if (each.base.split is Split.EXPERTS) == experts else ():
                ending = _as_loaded(module.removeprefix(shape.names.layer.format(each.base.layer)))
                paths.setdefault(ending, []).append(_as_loaded(module).removeprefix("model."))
        return paths

    possible = by_ending(plan_adapters(shape, Lora(1, 1, [EVERY_PROJECTION])))
    return [name for end, paths in by_ending(adapters).items() for name in ([end] if paths == possible[end] else paths)]

"""Writes a small, randomly initialised checkpoint in the layout of a released one, without any download."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from slimecp.blocks.model_table import draft_table
from slimecp.blocks.mtp import with_mtp
from slimecp.blocks.table import table_tensors
from slimecp.config.architecture import read_architecture
from slimecp.cpu.transformers import use_torch_kernels

_END_OF_TURN, _PADDING = "<|im_end|>", "<|endoftext|>"
_VISION_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_RELEASED_LAYOUTS = ("qwen3_5", "qwen3_5_moe")  # a text model beside a vision tower


def write_checkpoint(
    folder: Path,
    model_type: str,
    shapes: dict[str, Any],
    seed: int = 0,
    prepare: Callable[[Any], Any] = lambda model: model,
) -> None:
    """`shapes` are keys of the text model's config. `prepare` may change the model before it is saved."""
    use_torch_kernels()
    transformers.utils.logging.disable_progress_bar()
    tokenizer = byte_tokenizer()
    text = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    if "linear_num_key_heads" in shapes:
        text |= _hybrid_keys(model_type, shapes)
    text |= shapes
    torch.manual_seed(seed)
    if model_type in _RELEASED_LAYOUTS:
        model = _with_vision_tower(model_type, text, tokenizer)
        _write_processor(folder, tokenizer)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **text))
    # SGLang derives the layer kinds from this key, which transformers consumes without writing it.
    if "full_attention_interval" in text:
        model.config.get_text_config().full_attention_interval = text["full_attention_interval"]
    prepare(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def add_mtp_head(folder: Path, seed: int = 0) -> None:
    """An untrained one, which transformers cannot write."""
    path, generator = folder / "model.safetensors", torch.Generator().manual_seed(seed)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    dtype = next(tensor.dtype for name, tensor in tensors.items() if "embed_tokens" in name)
    model = with_mtp(read_architecture(folder))
    for name, tensor in table_tensors(draft_table(model)).items():
        deviation = tensor.shape[1] ** -0.5 if len(tensor.shape) > 1 else 0.1
        mean = name.endswith("norm.weight") and not model.zero_centered_norm
        tensors[name] = (mean + deviation * torch.randn(tensor.shape, generator=generator)).to(dtype)
    save_file(tensors, path, {"format": "pt"})


def byte_tokenizer() -> Any:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([_PADDING, "<|im_start|>", _END_OF_TURN, *_VISION_TOKENS.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=_END_OF_TURN, pad_token=_PADDING, chat_template=_CHAT_TEMPLATE
    )


def _hybrid_keys(model_type: str, shapes: dict[str, Any]) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    if model_type != "qwen3_next":
        frequencies = shapes["head_dim"] // 8
        sections = [(frequencies + 2 - axis) // 3 for axis in range(3)]
        rope |= {"mrope_section": sections, "mrope_interleaved": True}
    return {"rope_parameters": rope, "full_attention_interval": 4}


def _with_vision_tower(model_type: str, text: dict[str, Any], tokenizer: Any) -> Any:
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "num_position_embeddings": 16}
    vision |= text.pop("vision_config", {})
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=dict(text),
        vision_config=vision | {"out_hidden_size": text["hidden_size"]},
        tie_word_embeddings=text.get("tie_word_embeddings", False),
        **{key: tokenizer.convert_tokens_to_ids(token) for key, token in _VISION_TOKENS.items()},
    )
    config.vision_config.deepstack_visual_indexes = []  # else SGLang builds weights that the model lacks
    return transformers.AutoModelForImageTextToText.from_config(config)


def _write_processor(folder: Path, tokenizer: Any) -> None:
    """SGLang loads a processor for every model with a vision tower, even to serve text."""
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(patch_size=16),
        video_processor=transformers.Qwen3VLVideoProcessor(),
        tokenizer=tokenizer,
        chat_template=_CHAT_TEMPLATE,
    ).save_pretrained(folder)

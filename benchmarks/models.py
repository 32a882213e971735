"""The models of the whole-step and trainer benchmarks."""

from pathlib import Path

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from slimecp.cli.quickstart.model import write_checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HYBRID = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 16384,
    "tie_word_embeddings": False,
}


def smollm2() -> Path:
    return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def small_hybrid(folder: Path) -> Path:
    """A random Qwen3.5 of three GDN layers and one attention layer, with SmolLM2's 49k vocabulary."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    vocabulary = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    write_checkpoint(folder, "qwen3_5_text", _HYBRID | vocabulary)
    tokenizer.save_pretrained(folder)
    return folder

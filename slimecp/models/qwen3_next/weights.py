"""A Qwen3-Next layer's weight entries, by function."""

from slimecp.models.llama.weights import layer_entries

__all__ = ["layer_entries"]

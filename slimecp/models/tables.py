"""The weight table of a whole model, which `slimecp.blocks` makes."""

from slimecp.blocks.model_table import EMBEDDING_PARAMETER, OUTPUT_PARAMETER, padded_vocab_size, weight_table

__all__ = ["EMBEDDING_PARAMETER", "OUTPUT_PARAMETER", "padded_vocab_size", "weight_table"]

"""The vocabulary of weight tables, which `slimecp.blocks.table` defines."""

from slimecp.blocks.table import Block, Entry, HfTensor, Rows, Split, matrix_shape, table_tensors

__all__ = ["Block", "Entry", "HfTensor", "Rows", "Split", "matrix_shape", "table_tensors"]

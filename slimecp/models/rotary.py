"""Rotary embeddings at the layout's own positions."""

import torch
from torch import Tensor

from slimecp.blocks import Architecture
from slimecp.ops import SequenceLayout


class Rotary:
    def __init__(self, shape: Architecture, head_dim: int, device: torch.device) -> None:
        frequencies, self._scale = _frequencies(shape, head_dim)
        self._frequencies, self._key = frequencies.to(device), (Rotary, head_dim, repr(shape.rope))
        self._axes = _axes(shape, len(frequencies)).to(device) if shape.tower else None

    def angles(self, layout: SequenceLayout) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [T, 1, rotary dim / 2], in float32. Layers that rotate alike share them.

        Among images a token has three positions, and each frequency takes one of them.
        """

        def tables() -> tuple[Tensor, Tensor]:
            grid = layout.grid_positions
            positions = layout.positions(self._frequencies.device)[:, None] if grid is None else grid[:, self._axes]
            angles = positions.float()[:, None] * self._frequencies
            return angles.cos() * self._scale, angles.sin() * self._scale

        return layout.cached(self._key, tables)


def _axes(shape: Architecture, count: int) -> Tensor:
    """The frequencies take time, row and column in turn. Those past the end of their section take time."""
    sections = shape.rope.get("mrope_section", (11, 11, 10))
    return torch.tensor([number % 3 if number // 3 < sections[number % 3] else 0 for number in range(count)])


def _frequencies(shape: Architecture, head_dim: int) -> tuple[Tensor, float]:
    rope = shape.rope
    if rope["rope_type"] == "default":
        size = int(head_dim * rope["partial_rotary_factor"])
        return 1 / rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float32) / size), 1.0
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # The scaling rules read nothing but these fields, whatever the family.
    config = LlamaConfig(head_dim=head_dim, max_position_embeddings=shape.max_positions, rope_parameters=dict(rope))
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)

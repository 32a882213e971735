"""The vision tower. A rank runs all of it on whole images, so it exchanges nothing."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from slimecp import blocks
from slimecp.config.tower import PixelScale
from slimecp.models.common import marked
from slimecp.ops.local_blocks import upload

_NORM_EPS = 1e-6
# cuDNN's would plan again for every size of image, and the plain one holds patches x patches scores.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Tower(nn.Module):
    def __init__(self, spec: blocks.Tower, scale: PixelScale, dtype: torch.dtype, device: Any) -> None:
        """Its parameters are uninitialised until weights are loaded."""
        super().__init__()
        self.spec, width, joined = spec, spec.width, spec.width * spec.token_patches
        with torch.device("meta"):
            patch = spec.frames, spec.patch_size, spec.patch_size
            self.patch_embed = nn.ModuleDict({"proj": nn.Conv3d(3, width, patch)})
            self.pos_embed = nn.ParameterDict({"weight": torch.empty(spec.table_side**2, width)})
            self.blocks = nn.ModuleList(_Block(spec) for _ in range(spec.depth))
            merger = {"linear_fc1": nn.Linear(joined, joined), "linear_fc2": nn.Linear(joined, spec.output_size)}
            self.merger = nn.ModuleDict({"norm": nn.LayerNorm(width, _NORM_EPS), **merger})
        self.to(dtype).to_empty(device=device)
        for parameter in self.parameters():  # each TP rank has the gradient of its own images
            marked(parameter, is_summed_in_place=True)
        self._offset, self._divisor = (torch.tensor(each).to(device) for each in (scale.offset, scale.divisor))
        half = width // spec.heads // 2
        self._frequencies = (1 / spec.rope_theta ** (torch.arange(0, half, 2, dtype=torch.float32) / half)).to(device)

    def forward(self, images: Sequence[NDArray[np.uint8]], recomputed: int = 0) -> Tensor:
        """[tokens, output size], image after image. Backward runs the first `recomputed` blocks again.

        Neighbours of one size share their attention calls.
        """
        groups = [np.stack(list(group)) for _, group in groupby(images, lambda pixels: pixels.shape)]
        hidden, angles = (torch.cat(parts) for parts in zip(*map(self._embedded, groups), strict=True))
        sizes = [(len(group), group[0].size // 3 // self.spec.patch_size**2) for group in groups]
        arguments = angles.cos()[:, None], angles.sin()[:, None], sizes
        for number, block in enumerate(self.blocks):
            if number < recomputed:
                hidden = checkpoint(block, hidden, *arguments, use_reentrant=False, preserve_rng_state=False)
            else:
                hidden = block(hidden, *arguments)
        joined = self.merger["norm"](hidden).view(-1, self.spec.token_patches * self.spec.width)
        return self.merger["linear_fc2"](F.gelu(self.merger["linear_fc1"](joined)))

    def _embedded(self, images: NDArray[np.uint8]) -> tuple[Tensor, Tensor]:
        """For images of one size: their patches' embeddings, and the angles that rotate each patch."""
        spec, device, projection = self.spec, self._offset.device, self.patch_embed["proj"]
        weight, bias = projection.get_parameter("weight"), projection.get_parameter("bias")
        count, side = len(images), spec.patch_size
        rows, columns = images.shape[1] // side, images.shape[2] // side

        pixels = upload(images, device).float().sub_(self._offset).div_(self._divisor).to(weight.dtype)
        patches = self._by_token(pixels.view(count, rows, side, columns, side, 3).permute(0, 1, 3, 5, 2, 4))
        frames = patches[:, :, :, None].expand(-1, -1, -1, spec.frames, -1, -1).flatten(2)
        embedded = F.linear(frames, weight.flatten(1), bias)  # the convolution's stride is its size

        # Products, since the backward of `F.interpolate` is not deterministic on a GPU.
        table = self.pos_embed["weight"].float().view(spec.table_side, -1)
        by_row = (self._stretching(rows) @ table).view(rows, spec.table_side, -1)
        learned = self._by_token((self._stretching(columns) @ by_row)[None]).to(weight.dtype)

        places = torch.meshgrid(*(torch.arange(size, device=device) for size in (rows, columns)), indexing="ij")
        angles = (self._by_token(torch.stack(places, -1)[None])[0, ..., None] * self._frequencies).flatten(1)
        return (embedded + learned).flatten(0, 1), angles.repeat(count, 1)

    def _by_token(self, grid: Tensor) -> Tensor:
        """[images, rows, columns, ...] -> [images, patches, ...], with the patches of a token next to each other."""
        merge = self.spec.merge_size
        return grid.unflatten(2, (-1, merge)).unflatten(1, (-1, merge)).transpose(2, 3).flatten(1, 4)

    def _stretching(self, size: int) -> Tensor:
        """[size, the table's side]: linear interpolation, with the ends aligned."""
        side, device = self.spec.table_side, self._offset.device
        distances = torch.linspace(0, side - 1, size, device=device)[:, None] - torch.arange(side, device=device)
        return (1 - distances.abs()).clamp_(min=0)


class _Block(nn.Module):
    def __init__(self, spec: blocks.Tower) -> None:
        super().__init__()
        self._heads, width, inner = spec.heads, spec.width, spec.mlp_size
        self.norm1, self.norm2 = nn.LayerNorm(width, _NORM_EPS), nn.LayerNorm(width, _NORM_EPS)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"linear_fc1": nn.Linear(width, inner), "linear_fc2": nn.Linear(inner, width)})

    def forward(self, hidden: Tensor, cos: Tensor, sin: Tensor, sizes: Sequence[tuple[int, int]]) -> Tensor:
        """`sizes` has, for each run of equal images, their number and the patches of each."""
        hidden = hidden + self.attn["proj"](self._attend(self.attn["qkv"](self.norm1(hidden)), cos, sin, sizes))
        return hidden + self.mlp["linear_fc2"](F.gelu(self.mlp["linear_fc1"](self.norm2(hidden)), approximate="tanh"))

    def _attend(self, projected: Tensor, cos: Tensor, sin: Tensor, sizes: Sequence[tuple[int, int]]) -> Tensor:
        """Every patch sees its whole image."""
        q, k, v = projected.unflatten(1, (3, self._heads, -1)).unbind(1)
        lengths = [count * patches for count, patches in sizes]
        runs = (each.split(lengths) for each in (_rotated(q, cos, sin), _rotated(k, cos, sin), v))
        outputs = []
        for size, *operands in zip(sizes, *runs, strict=True):
            with sdpa_kernel(_ATTENTION_KERNELS):
                mixed = F.scaled_dot_product_attention(*(each.unflatten(0, size).transpose(1, 2) for each in operands))
            outputs.append(mixed.transpose(1, 2).flatten(0, 1).flatten(1))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.float().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

"""The vision tower, which turns an image into the embeddings of its tokens: its weights, FLOPs and memory."""

from dataclasses import dataclass, replace

from slimecp.blocks.table import Entry, Part, Split, same_name

PREFIX = "model.visual."  # of its parameters: here, on disk and in slime
_CHANNELS = 3


@dataclass(frozen=True, kw_only=True)
class Tower:
    """Qwen3.5's. It is small, so every rank of the first stage holds all of it, and they share out the images."""

    depth: int
    width: int
    mlp_size: int
    heads: int
    patch_size: int
    merge_size: int  # a token is made of this many patches each way
    frames: int  # of a patch. A still image is repeated
    table_side: int  # of the square of learned positions, which is stretched over each image
    rope_theta: float
    output_size: int
    image_token: int
    problem: str | None = None  # why it cannot be run

    @property
    def token_side(self) -> int:
        """In pixels. An image's height and width are multiples of it."""
        return self.patch_size * self.merge_size

    @property
    def token_patches(self) -> int:
        return self.merge_size**2

    @property
    def patch_values(self) -> int:
        return _CHANNELS * self.frames * self.patch_size**2

    def entries(self) -> list[Entry]:
        width, joined = self.width, self.width * self.token_patches
        modules: dict[str, tuple[int, ...]] = {
            "patch_embed.proj": (width, _CHANNELS, self.frames, self.patch_size, self.patch_size)
        }
        block = {
            "norm1": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "norm2": (width,),
            "mlp.linear_fc1": (self.mlp_size, width),
            "mlp.linear_fc2": (width, self.mlp_size),
        }
        modules |= {f"blocks.{number}.{name}": shape for number in range(self.depth) for name, shape in block.items()}
        modules["merger.norm"] = (width,)
        modules |= {"merger.linear_fc1": (joined, joined), "merger.linear_fc2": (self.output_size, joined)}
        shapes: dict[str, tuple[int, ...]] = {"pos_embed.weight": (self.table_side**2, width)}
        for module, shape in modules.items():
            shapes |= {f"{module}.weight": shape, f"{module}.bias": shape[:1]}
        entries = (same_name("", PREFIX + name, Split.NONE, *shape) for name, shape in shapes.items())
        projections = {f"{PREFIX}{module}.weight" for module, shape in modules.items() if len(shape) == 2}
        return [replace(entry, part=Part.TOWER, adaptable=entry.parameter in projections) for entry in entries]

    def flops(self, tokens: int) -> int:
        """Of a forward pass over one image."""
        width, patches, joined = self.width, tokens * self.token_patches, self.width * self.token_patches
        block = 2 * width * (4 * width + 2 * self.mlp_size) + 4 * patches * width
        merger = 2 * joined * (joined + self.output_size)
        return patches * (2 * self.patch_values * width + self.depth * block) + tokens * merger
